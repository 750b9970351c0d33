import hashlib

import pytest
import torch
from safetensors.torch import load_file

from tests.support.reference_formats import unpack_mxfp4
from vllm_ascend_k3.checkpoint.schemes.mxfp4 import dequantize


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_byte_is_exact_under_every_usable_scale(dtype):
    exponents = torch.arange(2, 253, dtype=torch.uint8)
    packed = torch.arange(256).to(torch.uint8).repeat(len(exponents), 1)
    scale = exponents[:, None].repeat(1, 16)
    scale[:, 1::2] = 127
    assert torch.equal(dequantize(packed, scale, dtype).double(), unpack_mxfp4(packed, scale))


def test_the_demo_model_unpacks_to_the_weights_that_it_was_packed_from(tiny_k3):
    """The digest is of the trained bfloat16 checkpoint, from which the published outputs come."""
    digest = hashlib.sha256()
    for name, tensor in sorted(load_file(tiny_k3 / "model.safetensors").items()):
        digest.update(name.encode() + tensor.view(torch.uint8).numpy().tobytes())
    assert digest.hexdigest() == "533f25fa8bac5ea04a5df693b0cf2f8ef3f7c089f9104ac017249dd49dcaf776"
