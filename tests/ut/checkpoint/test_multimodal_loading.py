import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.engine.arg_utils import EngineArgs

from tests.support.random_k3 import write_checkpoint
from vllm_ascend_k3.checkpoint.folder import Checkpoint
from vllm_ascend_k3.checkpoint.quantize import quantize
from vllm_ascend_k3.fixtures import MODEL
from vllm_ascend_k3.fixtures.multimodal import write_multimodal_checkpoint

QKV = "vision_tower.encoder.blocks.1.wqkv.weight"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    text = write_checkpoint(tmp_path_factory.mktemp("text"), mxfp4=True)
    return write_multimodal_checkpoint(tmp_path_factory.mktemp("multimodal"), text)


def test_vision_and_text_tensors_may_come_in_any_order(build_from, folder):
    model, tensors = build_from(folder, trust_remote_code=True)
    model.load_weights(random.Random(0).sample(list(tensors.items()), len(tensors)))
    assert torch.equal(model.vision_tower.encoder.blocks[1].wqkv.weight, tensors[QKV])
    assert torch.equal(model.mm_projector.linear_2.weight, tensors["mm_projector.proj.2.weight"])
    assert torch.equal(model.language_model.lm_head.weight[:300], tensors["language_model.lm_head.weight"])


def test_a_missing_vision_tensor_is_named_before_any_weight_is_read(host_platform, tmp_path):
    path = write_multimodal_checkpoint(tmp_path) / "model.safetensors"
    save_file({name: x.clone() for name, x in load_file(path).items() if name != QKV}, path)
    with pytest.raises(ValueError, match=QKV):
        EngineArgs(str(tmp_path), trust_remote_code=True).create_engine_config()


def test_the_load_names_a_vision_tensor_that_is_missing_misshapen_or_unknown(build_from, folder):
    model, tensors = build_from(folder, trust_remote_code=True)
    for name, tensor, complaint in [
        ("mm_projector.proj.0.weight", None, "lacks"),
        (QKV, tensors[QKV].repeat(2, 1), "shape"),  # vLLM would cut it without a word.
        ("mm_projector.proj.0.bias", torch.zeros(128), "does not imply"),
    ]:
        with pytest.raises(ValueError, match=complaint) as error:
            model.load_weights(item for item in (tensors | {name: tensor}).items() if item[1] is not None)
        assert name in str(error.value)


def test_a_rotated_checkpoint_loads_without_its_tower(build_from, tmp_path):
    source = Checkpoint(write_multimodal_checkpoint(tmp_path / "plain"))
    quantize(source, tmp_path / "rotated", "bf16", True, lambda *progress: None)
    model, tensors = build_from(tmp_path / "rotated", trust_remote_code=True, language_model_only=True)
    loaded = model.load_weights(tensors.items())
    assert {name.partition(".")[0] for name in loaded} == {"language_model"}


def test_the_stand_in_overwrites_nothing_and_refuses_what_it_cannot_wrap(folder, tmp_path):
    with pytest.raises(FileExistsError, match="not empty"):
        write_multimodal_checkpoint(folder)
    with pytest.raises(ValueError, match="has a vision tower"):
        write_multimodal_checkpoint(tmp_path / "out", folder)
    config = json.loads((MODEL / "config.json").read_text())
    for fields, complaint in ({"vocab_size": 256}, "256 tokens, and chat needs 267"), ({}, "no .safetensors"):
        (tmp_path / "config.json").write_text(json.dumps(config | fields))
        with pytest.raises(ValueError, match=complaint):
            write_multimodal_checkpoint(tmp_path / "out", tmp_path)
    assert not (tmp_path / "out").exists()
