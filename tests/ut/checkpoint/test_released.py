"""The released checkpoint's names, through the real loader into the whole model."""

import hashlib
import re
from collections import Counter
from functools import cache

import pytest
import torch

from tests.support.released import RELEASED_K3, write_config
from vllm_ascend_k3.checkpoint.formats import RELEASED
from vllm_ascend_k3.checkpoint.manifest import tensor_manifest


@pytest.fixture(scope="module")
def fields():
    return tensor_manifest(RELEASED_K3["config"], RELEASED).fields


def test_the_manifest_has_the_released_names(fields):
    numbers = re.compile(r"\b(layers|experts|blocks)\.\d+")
    assert Counter(numbers.sub(r"\1.*", name) for name in fields) == RELEASED_K3["tensors"]
    assert hashlib.sha256("\n".join(sorted(fields)).encode()).hexdigest() == RELEASED_K3["names_sha256"]


def test_each_released_tensor_has_a_parameter_and_each_parameter_a_tensor(
    fields, model_of, tmp_path, monkeypatch
):
    write_config(tmp_path)
    # vLLM moves the vision tower to this device.
    monkeypatch.setattr("vllm.platforms.current_platform.current_device", lambda: "meta")
    model = model_of(tmp_path, "meta", skip_tokenizer_init=True, max_model_len=1024)
    empty = cache(
        lambda field: torch.empty(field.shape, dtype=getattr(torch, field.dtypes[0]), device="meta")
    )
    loaded = model.load_weights((name, empty(fields[name])) for name in sorted(fields))

    assert len(model.language_model.model.layers) == 93
    assert loaded == dict(model.named_parameters()).keys()
    # The router is held in float32, and a few small tensors ship in it.
    held = sum(parameter.nbytes for parameter in model.parameters())
    assert abs(held / RELEASED_K3["total_size"] - 1) < 1e-3
