import pytest
import torch

from tests.support.ops.situ_case import (
    FLOOR,
    K3,
    TOLERANCE,
    accumulators,
    activations,
    assert_int8,
    every_bfloat16,
    situ,
)
from vllm_ascend_k3 import ops

# Rows and width. Enough rows that a core reuses its buffers; widths around a block, a repeat and both tiles,
# and K3's: the shared MLP and the dense FFN at TP16, an expert, and the whole dense FFN.
SHAPES = [
    (1, 1), (10000, 3), (70, 33), (300, 64), (200, 100), (2400, 384), (130, 2112), (330, 3072),
    (3, 3073), (2, 6144), (70, 6145), (2, 33792),
]  # fmt: skip


def dequantized(x, counts, weight_scale, activation_scale, bias=None):
    """Zeros past the last group."""
    out, start = torch.zeros(x.shape, dtype=torch.float64), 0
    for group, count in enumerate(counts):
        rows = slice(start, start + count)
        out[rows] = x[rows].double() * weight_scale[group] * activation_scale[rows, None]
        out[rows] += 0 if bias is None else bias[group]
        start += count
    return out


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_bfloat16(backend, shape):
    x = activations(*shape)
    assert_int8(ops.npu_dequant_situ_quant(x), situ(x, **K3))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_int32(backend, shape):
    x, factors = accumulators(*shape)
    del factors["bias"]
    want = situ(dequantized(x, [len(x)], **factors), **K3)
    # The shapes in which vllm-ascend's shared expert passes them.
    weights, tokens = factors["weight_scale"][0], factors["activation_scale"][:, None]
    assert_int8(ops.npu_dequant_situ_quant(x, weight_scale=weights, activation_scale=tokens), want)


@pytest.mark.parametrize(
    ("width", "counts"),
    [
        (40, [0, 1, 0, 0, 700, 2, 97, 0]),
        (192, [0, 1, 2] * 200),
        (3072, [5, 0, 120, 3]),
        (3100, [1, 0, 70]),
    ],
    ids=["ragged", "many", "expert", "wide"],
)
def test_each_group_has_its_own_scales_and_bias(backend, width, counts):
    x, factors = accumulators(sum(counts), width, len(counts))
    result = ops.npu_dequant_situ_quant(x, **factors, group_index=torch.tensor(counts))
    assert_int8(result, situ(dequantized(x, counts, **factors), **K3))


@pytest.mark.parametrize(
    ("given", "taken"),
    [
        ([3, 0, 4], [3, 0, 4]),
        ([0, 0, 0], [0, 0, 0]),
        ([-5, 7, -(2**63)], [0, 7, 0]),
        ([90, 90, 90], [90, 10, 0]),
        ([2, 2**63 - 1, 2**63 - 1], [2, 98, 0]),
        ([2**32 + 1, 1, 1], [100, 0, 0]),
    ],
    ids=str,
)
def test_counts_stay_inside_the_tensor_and_the_other_rows_are_cleared(backend, given, taken):
    x, factors = accumulators(100, 50, 3)
    factors["activation_scale"][sum(taken) :] = torch.nan
    result = ops.npu_dequant_situ_quant(x, **factors, group_index=torch.tensor(given))
    assert_int8(result, situ(dequantized(x, taken, **factors), **K3))


@pytest.mark.parametrize("width", [70, 3072, 6200])
def test_counts_bound_the_rows_of_bfloat16_too(backend, width):
    x = activations(200, width)
    x[75:] = 0
    want = situ(x, **K3)
    x[75:] = torch.nan
    assert_int8(ops.npu_dequant_situ_quant(x, group_index=torch.tensor([70, 5], dtype=torch.int32)), want)


@pytest.mark.parametrize(
    ("beta", "linear_beta", "activate_left"),
    [
        (4.0, 0.0, True),
        (1.0, -1.0, False),
        (1 / 16, 256.0, False),
        (256.0, 1 / 16, True),
        (256.0, 256.0, True),
    ],
)
def test_other_activations(backend, beta, linear_beta, activate_left):
    x, options = activations(20, 200), dict(beta=beta, linear_beta=linear_beta, activate_left=activate_left)
    assert_int8(ops.npu_dequant_situ_quant(x, **options), situ(x, **options))


@pytest.mark.parametrize("half", [0, 1], ids=["gate", "up"])
def test_every_input_from_near_zero_to_infinity(backend, half):
    """A row of one value shows it, through the scale, to float32's precision."""
    values = every_bfloat16()
    x = torch.full((len(values), 2), 1.5, dtype=torch.bfloat16)
    x[:, half] = values
    y, scale = ops.npu_dequant_situ_quant(x)
    torch.testing.assert_close(y * scale[:, None].double(), situ(x, **K3), rtol=TOLERANCE, atol=FLOOR)


def test_both_halves_may_be_huge(backend):
    x = torch.tensor([[3e38, 3e38], [torch.inf, -torch.inf], [1e20, -1e30]], dtype=torch.bfloat16)
    assert_int8(ops.npu_dequant_situ_quant(x), situ(x, **K3))


@pytest.mark.parametrize("width", [5, 128, 6200])
def test_rows_of_zeros_and_of_nan_leave_the_others_alone(backend, width):
    x = activations(150, width)
    x[1], x[2, :width], x[3, width:], x[4, :width] = 0, 0, 0, -1000
    want = situ(x, **K3)
    x[5, 0], x[7, -1] = torch.nan, -torch.nan
    y, scale = ops.npu_dequant_situ_quant(x)
    clean = ~x.isnan().any(-1)
    assert scale[~clean].isnan().all()
    assert not y[~clean].any()
    assert_int8((y[clean], scale[clean]), want[clean])


def test_strided_inputs(backend):
    x, factors = accumulators(12, 40, 2)
    x, factors = x.T.contiguous().T, {name: torch.stack([v, v], -1)[..., 0] for name, v in factors.items()}
    result = ops.npu_dequant_situ_quant(x, **factors, group_index=torch.tensor([5, 0, 7, 0])[::2])
    assert_int8(result, situ(dequantized(x, [5, 7], **factors), **K3))


def test_no_rows(backend):
    y, scale = ops.npu_dequant_situ_quant(activations(0, 8))
    assert (y.shape, scale.shape) == ((0, 8), (0,))


def test_a_bound_beyond_the_kernels_range_is_served_by_torch(twin_backend, monkeypatch):
    x = activations(3, 8)
    with pytest.raises(ValueError, match=r"linear_beta is 1000\.0"):
        ops.npu_dequant_situ_quant(x, linear_beta=1000.0)
    monkeypatch.delenv("VLLM_ASCEND_K3_BACKEND")
    assert_int8(ops.npu_dequant_situ_quant(x, linear_beta=1000.0), situ(x, 4.0, 1000.0, True))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("x", dict(x=torch.ones(4, 16, dtype=torch.int8))),
        ("x", dict(x=torch.ones(4, 15, dtype=torch.int32))),
        ("x", dict(x=torch.ones(4, 0, dtype=torch.int32))),
        ("x", dict(x=torch.ones(1, 4, 16, dtype=torch.int32))),
        ("weight_scale", dict(x=torch.ones(4, 16, dtype=torch.bfloat16))),
        ("weight_scale", dict(weight_scale=None)),
        ("weight_scale", dict(weight_scale=torch.ones(16))),
        ("weight_scale", dict(weight_scale=torch.ones(2, 16, dtype=torch.bfloat16))),
        ("weight_scale", dict(group_index=None)),
        ("activation_scale", dict(activation_scale=None)),
        ("activation_scale", dict(activation_scale=torch.ones(3))),
        ("bias", dict(bias=torch.ones(2, 8))),
        ("group_index", dict(group_index=torch.ones(2))),
        ("group_index", dict(group_index=torch.ones(0, dtype=torch.int64))),
        ("group_index", dict(group_index=torch.ones(2, 2, dtype=torch.int64))),
        ("quant_scale", dict(quant_scale=torch.ones(8))),
        ("quant_offset", dict(quant_offset=torch.ones(8))),
        ("quant_mode", dict(quant_mode="static")),
        ("beta", dict(beta=0.0)),
        ("beta", dict(beta=torch.inf)),
        ("linear_beta", dict(linear_beta=torch.nan)),
    ],
)
def test_a_bad_argument_is_named(name, changes):
    x, factors = accumulators(4, 8, 2)
    with pytest.raises(ValueError, match=f"^{name}: got"):
        ops.npu_dequant_situ_quant(**dict(factors, x=x, group_index=torch.tensor([1, 3])) | changes)


@pytest.mark.parametrize("backend", ["ascendc-a3", "torch"], indirect=True)
def test_opcheck(backend):
    x, factors = accumulators(4, 8, 2)
    options = dict(factors, group_index=torch.tensor([1, 3]))
    results = torch.library.opcheck(torch.ops.vllm_ascend_k3.npu_dequant_situ_quant, (x,), options)
    assert set(results.values()) == {"SUCCESS"}
