"""What the tests of the operators on rows share."""

import pytest
import torch

from tests.support.ops.kda_case import relative_error

dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bfloat16", "float32"])
# Rounding the result alone costs 0.17% in bfloat16, and 0.02% in float16.
TOLERANCES = {torch.bfloat16: 2.5e-3, torch.float16: 4e-4, torch.float32: 5e-6}


def view(*shape, dtype=torch.bfloat16, scale=1.0):
    """Random values with an offset, and NaN between their rows."""
    padded = torch.full((*shape[:-1], shape[-1] + 5), torch.nan, dtype=dtype)
    return padded[..., 3:-2].normal_(0, scale)


def normalised(x, weight, epsilon):
    x = x.double()
    return (
        x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt() * (1 if weight is None else weight.double())
    )


def assert_rounded(got, want):
    assert got.shape == want.shape
    assert relative_error(got, want) < TOLERANCES[got.dtype]


def assert_registered(operator, *arguments, **options):
    results = torch.library.opcheck(getattr(torch.ops.vllm_ascend_k3, operator), arguments, options)
    assert set(results.values()) == {"SUCCESS"}
