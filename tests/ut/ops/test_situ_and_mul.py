"""The AscendC kernel. test_norms.py has the other backends."""

from functools import partial

import pytest
import torch

from tests.support.ops.situ_case import FLOOR, TOLERANCE, activations, every_bfloat16, situ
from vllm_ascend_k3 import ops

MUTATION_CASES = [
    lambda: partial(ops.npu_situ_and_mul, activations(3, 40)),
    lambda: partial(ops.npu_situ_and_mul, activations(1, 20000)),  # enough tiles to reuse each buffer
]


def assert_rounded_once(got, want):
    assert got.dtype == torch.bfloat16
    torch.testing.assert_close(got.double(), want, rtol=2**-8 + TOLERANCE, atol=FLOOR, equal_nan=True)


@pytest.mark.parametrize("shape", [(1, 1), (70, 33), (300, 100), (16, 768), (130, 3072), (2, 20000)], ids=str)
def test_it_matches_the_definition(twin_backend, shape):
    x = activations(*shape)
    assert_rounded_once(ops.npu_situ_and_mul(x), situ(x, 4.0, 25.0, True))


def test_other_bounds_on_a_strided_input(twin_backend):
    x = activations(6, 96).view(2, 3, -1)[..., ::2]
    assert_rounded_once(ops.npu_situ_and_mul(x, 1.0, 0.0), situ(x, 1.0, 0.0, True))


def test_every_bfloat16_in_either_half_and_a_nan(twin_backend):
    values = torch.cat([every_bfloat16(), torch.tensor([torch.nan]).bfloat16()])
    other = torch.full_like(values, 1.5)
    x = torch.stack([torch.cat([values, other]), torch.cat([other, values])])
    assert_rounded_once(ops.npu_situ_and_mul(x), situ(x, 4.0, 25.0, True))


def test_it_takes_only_bfloat16(twin_backend):
    with pytest.raises(ValueError, match="its kernel takes bfloat16"):
        ops.npu_situ_and_mul(torch.ones(2, 8))
