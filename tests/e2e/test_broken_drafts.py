"""A draft that lacks a tensor would only never be right, so it must not start."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.serving import running
from tests.support.speculation import MTP, speculate
from tests.support.speculators import speculators_draft
from vllm_ascend_k3.errors import CommandError
from vllm_ascend_k3.fixtures import MODEL, drafts


def drop(folder, name):
    tensors = load_file(folder / "model.safetensors")
    del tensors[name]
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("source", "tensor", "parameter"),
    [
        (drafts.DSPARK_GQA, "layers.1.self_attn.k_proj.weight", "layers.1.self_attn.qkv_proj"),
        (drafts.DSPARK_MLA, "layers.0.mlp.up_proj.weight", "layers.0.mlp.gate_up_proj"),
    ],
    ids=["gqa", "mla"],
)
def test_dspark(tmp_path, source, tensor, parameter):
    folder = drop(shutil.copytree(source, tmp_path / "draft"), tensor)
    with (
        pytest.raises(CommandError, match=parameter),
        running(MODEL, speculate("dspark", 3, model=str(folder))),
    ):
        pass


@pytest.mark.long
def test_a_smaller_vocabulary_without_its_head_and_its_map(tmp_path):
    config = speculators_draft(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"draft_vocab_size": 128}))
    with (
        pytest.raises(CommandError, match=r"lacks lm_head\.weight and d2t"),
        running(MODEL, speculate("dspark", 8, model=str(tmp_path))),
    ):
        pass


@pytest.mark.long
def test_more_drafts_than_the_named_backend_takes():
    draft = speculate("ngram", 16, prompt_lookup_max=2)
    with (
        pytest.raises(CommandError, match=r"(?s)while starting.*up to 16 steps"),
        running(MODEL, draft, VLLM_ASCEND_K3_BACKEND="ascendc"),
    ):
        pass


def test_mtp(tmp_path):
    tensor = "model.layers.4.block_sparse_moe.experts.5.w3.weight_scale"
    with (
        pytest.raises(CommandError, match=tensor),
        running(drop(drafts.with_mtp(MODEL, tmp_path), tensor), MTP),
    ):
        pass
