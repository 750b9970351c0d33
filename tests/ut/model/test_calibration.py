"""The kernels that the model is compared by must compute what the profiled operators do."""

import statistics

import pytest
import torch

from benchmarks.calibration import compare, operators, stand_ins


def bfloat16(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def test_add():
    x, y = bfloat16(2, 7, 4112)
    assert torch.equal(stand_ins.add(x, y, blocks=3), x + y)


def test_rms_norm():
    x, gamma = bfloat16(7, 1536), bfloat16(1536)
    expected = torch.nn.functional.rms_norm(x.double(), (1536,), gamma.double(), stand_ins.EPSILON)
    torch.testing.assert_close(stand_ins.rms_norm(x, gamma, blocks=3).double(), expected, rtol=2**-8, atol=0)


def test_mat_mul():
    a, b = bfloat16(256, 512), bfloat16(512, 512)
    expected = a.double() @ b.double().T
    torch.testing.assert_close(stand_ins.mat_mul(a, b, blocks=3).double(), expected, rtol=2**-8, atol=1e-3)


@pytest.mark.long
def test_gdn_gating():
    a_log, dt_bias = bfloat16(2, 16).float()
    a, b = bfloat16(2, 1000, 16)
    g, beta = operators.gdn_gating(a_log, a, b, dt_bias)
    expected = -a_log.double().exp() * torch.nn.functional.softplus(a.double() + dt_bias)
    torch.testing.assert_close(g[0].double(), expected, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(beta[0].double(), b.double().sigmoid(), rtol=2**-8, atol=0)


@pytest.mark.long
def test_the_model_is_near_the_timings_that_are_held_out():
    rows = [row for row in compare.timings() if row.use == "held out" and row.kernel in operators.OPERATORS]
    assert len(rows) >= 8
    assert statistics.median(abs(row.error) for row in rows) < 0.15
