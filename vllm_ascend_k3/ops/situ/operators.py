"""SiTU, plain or with the quantisation of its result for the next matmul."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch
from vllm_ascend_k3.ops.library import has_values, operator

# The values that share an MX scale, and the element types by their aclDataType.
MX_BLOCK = 32
MX_DTYPES = {35: torch.float8_e5m2, 36: torch.float8_e4m3fn}
# SiTU divides by its bounds, and larger ones would make ordinary inputs underflow.
_LARGEST_BOUND = 1e12


class Situ(NamedTuple):
    beta: float
    linear_beta: float  # 0 leaves up unclipped
    gate_first: bool


class Dequantization(NamedTuple):
    weight_scale: Tensor  # [groups, 2 * width]
    activation_scale: Tensor  # [rows]
    bias: Tensor | None  # [groups, 2 * width]


def _situ(x: Tensor, beta: float, linear_beta: float, activate_left: bool) -> Situ:
    if x.dim() == 0 or x.shape[-1] == 0 or x.shape[-1] % 2:
        raise checks.invalid("x", f"shape {list(x.shape)}", "a last axis of two halves, neither empty")
    return checked_situ(beta, linear_beta, activate_left)


def checked_situ(beta: float, linear_beta: float, activate_left: bool = True) -> Situ:
    checks.finite("beta", beta)
    checks.finite("linear_beta", linear_beta)
    if not 0 < beta <= _LARGEST_BOUND:
        raise checks.invalid("beta", beta, f"a positive number up to {_LARGEST_BOUND:g}")
    if linear_beta > _LARGEST_BOUND:
        raise checks.invalid(
            "linear_beta", linear_beta, f"a number up to {_LARGEST_BOUND:g}, or 0 for no clip"
        )
    return Situ(beta, max(linear_beta, 0.0), activate_left)


def _dequantization(
    x: Tensor, groups: int, weight_scale: Tensor | None, activation_scale: Tensor | None, bias: Tensor | None
) -> Dequantization | None:
    if x.dtype != torch.int32:
        reason = "with a bfloat16 x, which is already dequantised"
        checks.absent(reason, weight_scale=weight_scale, activation_scale=activation_scale, bias=bias)
        return None
    if weight_scale is None or activation_scale is None:
        name = "weight_scale" if weight_scale is None else "activation_scale"
        raise checks.invalid(name, None, "a float32 tensor, since x is int32")
    rows, columns = x.shape
    shapes = [(1, columns), (columns,)] if groups == 1 else [(groups, columns)]
    checks.tensor("weight_scale", weight_scale, checks.FLOAT32, x.device, *shapes)
    checks.tensor("activation_scale", activation_scale, checks.FLOAT32, x.device, (rows,), (rows, 1))
    if bias is not None:
        checks.tensor("bias", bias, checks.FLOAT32, x.device, *shapes)
        bias = bias.reshape(groups, columns)
    return Dequantization(weight_scale.reshape(groups, columns), activation_scale.reshape(rows), bias)


@operator(backends=("ascendc",))
def npu_dequant_situ_quant(
    x: Tensor,
    *,
    weight_scale: Tensor | None = None,
    activation_scale: Tensor | None = None,
    bias: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    group_index: Tensor | None = None,
    beta: float = 4.0,
    linear_beta: float = 25.0,
    activate_left: bool = True,
    quant_mode: str = "dynamic",
) -> tuple[Tensor, Tensor]:
    """SiTU, quantised to int8 with a scale for each row.

    An int32 `x` stands for `x * weight_scale[group] * activation_scale[row] + bias[group]`. Rows of zeros,
    and rows past the last group, give zeros and the scale 1.

    Args:
        x: int32 or bfloat16 [rows, 2 * width].
        weight_scale: float32 [groups, 2 * width], or [2 * width] for one group. Only for an int32 `x`.
        activation_scale: float32 [rows] or [rows, 1]. Only for an int32 `x`.
        bias: float32, in the shapes of `weight_scale`. Optional, and only for an int32 `x`.
        quant_scale: Must be None.
        quant_offset: Must be None.
        group_index: int64 or int32 [groups], each group's number of rows.
        beta: The bound of the gate's tanh, above 0.
        linear_beta: The bound of the other half's tanh. At 0 or below, that half is not clipped.
        activate_left: Whether the gate is the first half.
        quant_mode: Must be "dynamic".

    Returns:
        The int8 values, [rows, width], and their float32 scales, [rows].
    """
    if quant_mode != "dynamic":
        raise checks.invalid("quant_mode", repr(quant_mode), "'dynamic'")
    reason = "since each row's scale comes from its maximum alone"
    checks.absent(reason, quant_scale=quant_scale, quant_offset=quant_offset)
    checks.tensor("x", x, (torch.int32, torch.bfloat16), x.device)
    if x.dim() != 2:
        raise checks.invalid("x", f"shape {list(x.shape)}", "[rows, 2 * width]")
    situ = _situ(x, beta, linear_beta, activate_left)
    groups = 1
    if group_index is not None:
        checks.tensor("group_index", group_index, checks.INDICES, x.device)
        if group_index.dim() != 1 or group_index.shape[0] == 0:
            raise checks.invalid(
                "group_index", f"shape {list(group_index.shape)}", "[groups] with groups > 0"
            )
        groups = group_index.shape[0]
    dequantization = _dequantization(x, groups, weight_scale, activation_scale, bias)

    y = x.new_empty((x.shape[0], x.shape[1] // 2), dtype=torch.int8)
    scale = x.new_empty(x.shape[0], dtype=torch.float32)
    if has_values(y):
        spec = {"beta": situ.beta, "linear_beta": situ.linear_beta}
        dispatch.launch("dequant_situ_quant", x.device, spec, x, dequantization, group_index, situ, y, scale)
    return y, scale


@operator(backends=("ascendc",))
def npu_situ_mx_quant(
    x: Tensor, beta: float = 1.0, linear_beta: float = 0.0, activate_left: bool = False, dst_type: int = 36
) -> tuple[Tensor, Tensor]:
    """SiTU, quantised to MXFP8 with a scale for each 32 values.

    The defaults are vllm-ascend's. For K3, pass `beta=4.0, linear_beta=25.0, activate_left=True`.

    Args:
        x: bfloat16 [..., 2 * width].
        beta: The bound of the gate's tanh, above 0.
        linear_beta: The bound of the other half's tanh. At 0 or below, that half is not clipped.
        activate_left: Whether the gate is the first half.
        dst_type: 36 for float8_e4m3fn, or 35 for float8_e5m2.

    Returns:
        The fp8 values, [..., width], and their float8_e8m0fnu scales, [..., ceil(width / 64), 2].
    """
    checks.tensor("x", x, (torch.bfloat16,), x.device)
    situ = _situ(x, beta, linear_beta, activate_left)
    if dst_type not in MX_DTYPES:
        raise checks.invalid("dst_type", dst_type, "36 (float8_e4m3fn) or 35 (float8_e5m2)")

    width = x.shape[-1] // 2
    pairs = (width + 2 * MX_BLOCK - 1) // (2 * MX_BLOCK)
    y = x.new_empty((*x.shape[:-1], width), dtype=MX_DTYPES[dst_type])
    mxscale = x.new_empty((*x.shape[:-1], pairs, 2), dtype=torch.float8_e8m0fnu)
    if has_values(y):
        spec = {"beta": situ.beta, "linear_beta": situ.linear_beta}
        operands = (x.reshape(-1, 2 * width), situ, y.view(-1, width), mxscale.view(-1, pairs, 2))
        dispatch.launch("situ_mx_quant", x.device, spec, *operands)
    return y, mxscale


@operator(backends=("ascendc", "triton"))
def npu_situ_and_mul(x: Tensor, beta: float = 4.0, linear_beta: float = 25.0) -> Tensor:
    """SiTU, `β·tanh(g/β)·sigmoid(g) · λ·tanh(u/λ)`, of the halves g and u of the last axis.

    Args:
        x: bfloat16, float16 or float32 [..., 2 * width].
        beta: β, above 0.
        linear_beta: λ. At 0 or below, u is not clipped.

    Returns:
        [..., width], in the dtype of `x`.
    """
    checks.tensor("x", x, checks.FLOATS, x.device)
    situ = _situ(x, beta, linear_beta, True)
    width = x.shape[-1] // 2
    out = x.new_empty((*x.shape[:-1], width))
    if has_values(out):
        spec = {"dtype": x.dtype, "beta": situ.beta, "linear_beta": situ.linear_beta}
        dispatch.launch("situ_and_mul", x.device, spec, x.reshape(-1, 2 * width), situ, out.view(-1, width))
    return out
