"""The released checkpoint's names, through the real loader into the whole model."""

import gzip
import json
import shutil
from functools import cache

import torch

from vllm_ascend_k3.checkpoint.formats import RELEASED
from vllm_ascend_k3.checkpoint.manifest import tensor_manifest


def test_each_released_tensor_has_a_parameter_and_each_parameter_a_tensor(
    shared, model_of, tmp_path, monkeypatch
):
    with gzip.open(shared / "released" / "model.safetensors.index.json.gz") as file:
        index = json.load(file)
    config = json.loads((shared / "released" / "config.json").read_text())
    fields = tensor_manifest(config, RELEASED).fields
    assert fields.keys() == index["weight_map"].keys()

    shutil.copy(shared / "released" / "config.json", tmp_path)
    # vLLM moves the vision tower to this device.
    monkeypatch.setattr("vllm.platforms.current_platform.current_device", lambda: "meta")
    model = model_of(tmp_path, "meta", skip_tokenizer_init=True, max_model_len=1024)
    empty = cache(
        lambda field: torch.empty(field.shape, dtype=getattr(torch, field.dtypes[0]), device="meta")
    )
    loaded = model.load_weights((name, empty(fields[name])) for name in index["weight_map"])

    assert len(model.language_model.model.layers) == 93
    assert loaded == dict(model.named_parameters()).keys()
    # The router is held in float32, and a few small tensors ship in it.
    held = sum(parameter.nbytes for parameter in model.parameters())
    assert abs(held / index["metadata"]["total_size"] - 1) < 1e-3
