import pytest
import torch
from safetensors.torch import load_file

from tests.support.reference_formats import unpack_mxfp4
from vllm_ascend_k3.checkpoint.schemes.mxfp4 import dequantize
from vllm_ascend_k3.fixtures import MODEL


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_byte_is_exact_under_every_usable_scale(dtype):
    exponents = torch.arange(2, 253, dtype=torch.uint8)
    packed = torch.arange(256).to(torch.uint8).repeat(len(exponents), 1)
    scale = exponents[:, None].repeat(1, 16)
    scale[:, 1::2] = 127
    assert torch.equal(dequantize(packed, scale, dtype).double(), unpack_mxfp4(packed, scale))


def test_the_demo_model_holds_the_plain_checkpoint_s_values(shared):
    plain = load_file(shared / "checkpoints" / "tiny-k3" / "model.safetensors")
    tensors = load_file(MODEL / "model.safetensors")
    names = [name.removesuffix("_packed") for name in tensors if name.endswith("_packed")]
    assert len(names) == 72
    for name in names:
        weight = dequantize(tensors[f"{name}_packed"], tensors[f"{name}_scale"], torch.bfloat16)
        assert torch.equal(weight, plain[name])
