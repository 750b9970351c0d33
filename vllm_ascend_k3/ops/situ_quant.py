"""SiTU, and the quantisation of its result for the next matmul."""

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch, library
from vllm_ascend_k3.ops.operands import MX_BLOCK, MX_DTYPES, Dequantization, SituNeeds


def _dequantization(
    x: Tensor, groups: int, weight_scale: Tensor | None, activation_scale: Tensor | None, bias: Tensor | None
) -> Dequantization | None:
    if x.dtype != torch.int32:
        reason = "with a bfloat16 x, which is already dequantised"
        checks.absent(reason, weight_scale=weight_scale, activation_scale=activation_scale, bias=bias)
        return None
    if weight_scale is None or activation_scale is None:
        name = "weight_scale" if weight_scale is None else "activation_scale"
        raise checks.refuse(name, None, "a float32 tensor, since x is int32")
    rows, columns = x.shape
    shapes = [(1, columns), (columns,)] if groups == 1 else [(groups, columns)]
    checks.tensor("weight_scale", weight_scale, checks.FLOAT32, x.device, *shapes)
    checks.tensor("activation_scale", activation_scale, checks.FLOAT32, x.device, (rows,), (rows, 1))
    if bias is not None:
        checks.tensor("bias", bias, checks.FLOAT32, x.device, *shapes)
        bias = bias.reshape(groups, columns)
    return Dequantization(weight_scale.reshape(groups, columns), activation_scale.reshape(rows), bias)


def _int8_body(
    run: bool,
    x: Tensor,
    weight_scale: Tensor | None = None,
    activation_scale: Tensor | None = None,
    bias: Tensor | None = None,
    group_index: Tensor | None = None,
    beta: float = 4.0,
    linear_beta: float = 25.0,
    activate_left: bool = True,
) -> tuple[Tensor, Tensor]:
    checks.tensor("x", x, (torch.int32, torch.bfloat16), x.device)
    if x.dim() != 2:
        raise checks.refuse("x", f"shape {list(x.shape)}", "[rows, 2 * width]")
    situ = checks.situ(x, beta, linear_beta, activate_left)
    groups = 1
    if group_index is not None:
        checks.tensor("group_index", group_index, checks.INDICES, x.device)
        if group_index.dim() != 1 or group_index.shape[0] == 0:
            raise checks.refuse("group_index", f"shape {list(group_index.shape)}", "[groups] with groups > 0")
        groups = group_index.shape[0]
    dequantization = _dequantization(x, groups, weight_scale, activation_scale, bias)

    y = x.new_empty((x.shape[0], x.shape[1] // 2), dtype=torch.int8)
    scale = x.new_empty(x.shape[0], dtype=torch.float32)
    if run and y.numel():
        needs = SituNeeds(situ.beta, situ.linear_beta, mx=False)
        dispatch.launch("dequant_situ_quant", x.device, needs, x, dequantization, group_index, situ, y, scale)
    return y, scale


def _mx_body(
    run: bool,
    x: Tensor,
    beta: float = 1.0,
    linear_beta: float = 0.0,
    activate_left: bool = False,
    dst_type: int = 36,
) -> tuple[Tensor, Tensor]:
    checks.tensor("x", x, (torch.bfloat16,), x.device)
    situ = checks.situ(x, beta, linear_beta, activate_left)
    if dst_type not in MX_DTYPES:
        raise checks.refuse("dst_type", dst_type, "36 (float8_e4m3fn) or 35 (float8_e5m2)")

    width = x.shape[-1] // 2
    pairs = (width + 2 * MX_BLOCK - 1) // (2 * MX_BLOCK)
    y = x.new_empty((*x.shape[:-1], width), dtype=MX_DTYPES[dst_type])
    mxscale = x.new_empty((*x.shape[:-1], pairs, 2), dtype=torch.float8_e8m0fnu)
    if run and y.numel():
        needs = SituNeeds(situ.beta, situ.linear_beta, mx=True)
        operands = (x.reshape(-1, 2 * width), situ, y.view(-1, width), mxscale.view(-1, pairs, 2))
        dispatch.launch("situ_mx_quant", x.device, needs, *operands)
    return y, mxscale


_int8_operator = library.define(
    "npu_dequant_situ_quant(Tensor x, Tensor? weight_scale=None, Tensor? activation_scale=None,"
    " Tensor? bias=None, Tensor? group_index=None, float beta=4.0, float linear_beta=25.0,"
    " bool activate_left=True) -> (Tensor, Tensor)",
    _int8_body,
)
_mx_operator = library.define(
    "npu_situ_mx_quant(Tensor x, float beta=1.0, float linear_beta=0.0, bool activate_left=False,"
    " int dst_type=36) -> (Tensor, Tensor)",
    _mx_body,
)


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
    """SiTU of `x`, [rows, 2 * width], as int8 and a float32 scale for each row.

    An int32 `x` stands for `x * weight_scale[group] * activation_scale[row] + bias[group]`. `group_index`
    counts each group's rows. Rows of zeros, and rows past the last group, give zeros and the scale 1.
    """
    if quant_mode != "dynamic":
        raise checks.refuse("quant_mode", repr(quant_mode), "'dynamic'")
    for name, value in {"quant_scale": quant_scale, "quant_offset": quant_offset}.items():
        if value is not None:
            raise checks.refuse(name, "a tensor", "None, since each row's scale comes from its maximum alone")
    return _int8_operator(
        x, weight_scale, activation_scale, bias, group_index, beta, linear_beta, activate_left
    )


def npu_situ_mx_quant(
    x: Tensor, beta: float = 1.0, linear_beta: float = 0.0, activate_left: bool = False, dst_type: int = 36
) -> tuple[Tensor, Tensor]:
    """SiTU of `x`, [..., 2 * width], as fp8 and an E8M0 scale for each 32 values, [..., ceil(width / 64), 2].

    The defaults are vllm-ascend's. K3 needs `beta=4.0, linear_beta=25.0, activate_left=True`.
    """
    return _mx_operator(x, beta, linear_beta, activate_left, dst_type)
