"""RMSNorm, the attention residual and SiTU against their float64 definitions."""

import re

import pytest
import torch
import torch.nn.functional as F

from tests.support.ops.row_case import assert_registered, assert_rounded, dtypes, normalised, view
from vllm_ascend_k3 import ops

pytestmark = pytest.mark.usefixtures("seeded")


@dtypes
@pytest.mark.parametrize("shape", [(3, 7168), (131, 3, 128), (2, 3, 2, 40), (5,), (0, 8)], ids=str)
def test_a_plain_norm(portable_backend, dtype, shape):
    x, weight = view(*shape, dtype=dtype, scale=0.003), view(shape[-1], dtype=dtype)
    out, total = ops.npu_rms_norm(x, weight, 1e-5)
    assert (out.shape, out.dtype, total) == (shape, dtype, None)
    if x.numel():
        assert_rounded(out, normalised(x, weight, 1e-5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("activation", "function"), [("sigmoid", torch.sigmoid), ("silu", F.silu)])
def test_a_gate_from_a_packed_projection(portable_backend, dtype, activation, function):
    x, weight = view(3, 37, 128, dtype=dtype).transpose(0, 1), torch.randn(128)
    gate = view(37, 5 * 128, dtype=dtype, scale=3)[:, 128:512].unflatten(1, (3, 128))
    gate[0, 0, :2] = torch.tensor([-200, 200])
    out, _ = ops.npu_rms_norm(x, weight, 1e-5, gate=gate, activation=activation)
    assert_rounded(out, normalised(x, weight, 1e-5) * function(gate.double()))


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("gated", [False, True])
def test_a_residual_and_its_sum(portable_backend, wide, gated):
    x, residual, gate = view(9, 300), view(300, 9).T, view(9, 300) if gated else None
    before = x.clone(), residual.clone()
    out, total = ops.npu_rms_norm(
        x, None, 1e-6, gate=gate, residual=residual, prenorm=True, residual_in_fp32=wide
    )
    want = x.double() + residual
    assert torch.equal(total, want.to(torch.float32 if wide else torch.bfloat16))
    assert_rounded(out, normalised(want, None, 1e-6) * (gate.double().sigmoid() if gated else 1))
    assert torch.equal(x, before[0]) and torch.equal(residual, before[1])


def test_nan_stays_in_its_row(portable_backend):
    x = view(4, 64)
    x[2, 5] = torch.nan
    for out in (ops.npu_rms_norm(x, None, 1e-5)[0], ops.npu_situ_and_mul(x), ops.npu_situ_and_mul(x.flip(1))):
        assert out.isnan().any(1).tolist() == [False, False, True, False]


def mixed(entries, query, epsilon):
    scores = normalised(entries, None, epsilon) @ query.double()
    return (scores.softmax(1)[..., None] * entries.double()).sum(1)


@dtypes
@pytest.mark.parametrize(("blocks", "width"), [(0, 40), (1, 192), (8, 7168)])
def test_the_whole_residual_step(portable_backend, dtype, blocks, width):
    total, delta, bank = (
        view(3, width, dtype=dtype),
        view(3, width, dtype=dtype),
        view(3, 10, width, dtype=dtype),
    )
    bank[:, blocks:] = torch.nan
    norm_weight, out_weight = view(2, width, dtype=dtype)
    proj_weight = view(width, dtype=dtype, scale=width**-0.5)
    want_total, want_bank = total + delta, bank.clone()
    want_bank[:, blocks] = want_total
    out = ops.npu_attn_residual(
        total, bank, blocks, norm_weight, proj_weight, 0.1,
        delta=delta, write_index=blocks, out_weight=out_weight, out_epsilon=0.2,
    )  # fmt: skip
    want = mixed(want_bank[:, : blocks + 1], norm_weight.double() * proj_weight, 0.1)
    assert_rounded(out, normalised(want, out_weight, 0.2))
    torch.testing.assert_close((total, bank), (want_total, want_bank), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("blocks", [0, 3])
def test_the_mix_alone_with_scores_past_the_range_of_exp(portable_backend, blocks):
    total, bank, query = view(6, 64), view(6, blocks, 64), 100 * torch.randn(64)
    want = mixed(torch.cat([bank, total[:, None]], 1), query, 1e-5)
    assert_rounded(ops.npu_attn_residual(total, bank, blocks, None, query, 1e-5), want)


def situ(x, beta, linear_beta):
    gate, up = x.double().chunk(2, -1)
    up = linear_beta * (up / linear_beta).tanh() if linear_beta else up
    return beta * (gate / beta).tanh() * gate.sigmoid() * up


@dtypes
@pytest.mark.parametrize(
    ("shape", "betas"), [((19, 6144), (4, 25)), ((2, 70, 768), (4, 25)), ((3, 42), (1, 0))], ids=str
)
def test_situ(portable_backend, dtype, shape, betas):
    x = view(*shape, dtype=dtype, scale=5)
    assert_rounded(ops.npu_situ_and_mul(x, *betas), situ(x, *betas))


def test_situ_keeps_its_digits_from_tiny_inputs_to_infinity(portable_backend):
    sizes = torch.cat([torch.logspace(-8, 4, 60), torch.tensor([0, 1e30, torch.inf])])
    values = torch.cat([sizes, -sizes])
    x = torch.cat(torch.meshgrid(values, values, indexing="ij"), 1)
    torch.testing.assert_close(ops.npu_situ_and_mul(x).double(), situ(x, 4, 25), rtol=1e-4, atol=1e-18)


X, BANK, WEIGHT = torch.ones(2, 8), torch.ones(2, 3, 8), torch.ones(8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.npu_rms_norm(X, WEIGHT[:4], 1e-5), "weight: got shape [4], expected [8]"),
        (lambda: ops.npu_rms_norm(X.int(), None, 1e-5), "x: got dtype torch.int32"),
        (lambda: ops.npu_rms_norm(X, None, torch.nan), "epsilon: got nan"),
        (lambda: ops.npu_rms_norm(X, None, 1e-5, gate=X[:1]), "gate: got shape [1, 8], expected [2, 8]"),
        (lambda: ops.npu_rms_norm(X, None, 1e-5, gate=X, activation="relu"), "activation: got 'relu'"),
        (lambda: ops.npu_attn_residual(X, BANK, 4, None, WEIGHT, 1e-5), "blocks: got 4"),
        (lambda: ops.npu_attn_residual(X, BANK[:1], 1, None, WEIGHT, 1e-5), "bank: got shape [1, 3, 8]"),
        (
            lambda: ops.npu_attn_residual(X, BANK, 2, None, WEIGHT, 0, delta=X, write_index=1),
            "write_index: got 1",
        ),
        (
            lambda: ops.npu_attn_residual(X[:1].expand(2, 8), BANK, 2, None, WEIGHT, 0, delta=X),
            "entries overlap",
        ),
        (lambda: ops.npu_situ_and_mul(X[:, :7]), "x: got shape [2, 7]"),
        (lambda: ops.npu_situ_and_mul(X, 0.0), "beta: got 0.0"),
        (lambda: ops.npu_situ_and_mul(X, 1e38), "beta: got 1e+38"),
        (lambda: ops.npu_situ_and_mul(X, 4.0, 1e38), "linear_beta: got 1e+38"),
        (lambda: ops.npu_rms_norm(X, None, 1e39), "epsilon: got 1e+39"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call()
    assert X.eq(1).all()


def test_opcheck():
    x, other = torch.randn(2, 2, 8)
    assert_registered("npu_rms_norm", x, WEIGHT, 1e-5, gate=other, residual=other, prenorm=True)
    assert_registered(
        "npu_attn_residual", x.clone(), BANK, 2, WEIGHT, WEIGHT, 1e-5, delta=other, write_index=2
    )
    assert_registered("npu_situ_and_mul", x)
