"""The routed experts' two matmuls in W4A8, with SiTU between them."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch
from vllm_ascend_k3.ops.experts.int4 import BLOCK_BYTES, BLOCK_INPUTS
from vllm_ascend_k3.ops.library import has_values, operator
from vllm_ascend_k3.ops.situ.operators import checked_situ


class Int4Weights(NamedTuple):
    values: Tensor  # [experts, K / 64, N, 32]
    scale: Tensor  # [experts, N]
    scale_bias: Tensor  # [experts, N]


def _check_weights(name: str, weights: Int4Weights, x: Tensor, experts: int, depth: int, width: int) -> None:
    shape = (experts, depth // BLOCK_INPUTS, width, BLOCK_BYTES)
    checks.tensor(name, weights.values, (torch.int8,), x.device, shape)
    if not weights.values.is_contiguous():  # A copy of all experts would not fit.
        raise checks.invalid(name, f"strides {list(weights.values.stride())}", "a contiguous tensor")
    checks.tensor(f"{name}_scale", weights.scale, checks.FLOAT32, x.device, (experts, width))
    checks.tensor(f"{name}_scale_bias", weights.scale_bias, checks.FLOAT32, x.device, (experts, width))


@operator(backends=("ascendc",))
def npu_expert_ffn(
    x: Tensor,
    x_scale: Tensor,
    group_list: Tensor,
    w13: Tensor,
    w13_scale: Tensor,
    w13_scale_bias: Tensor,
    w2: Tensor,
    w2_scale: Tensor,
    w2_scale_bias: Tensor,
    *,
    beta: float = 4.0,
    linear_beta: float = 25.0,
    out: Tensor | None = None,
) -> Tensor:
    """The routed experts of one rank in W4A8: a matmul, SiTU, quantisation to int8, and another matmul.

    Each matmul gives `row_scale * ((rows - 8) @ weight.T * scale + scale_bias)`, as vllm-ascend's does.

    Args:
        x: int8 [T, H], the tokens in the order of their experts. H is a multiple of 64.
        x_scale: float32 [T].
        group_list: int64 or int32 [E], each expert's number of tokens. It is read on the device.
        w13: int8 [E, H / 64, 2 * I, 32], from `pack_int4`. The gate is the first half of its outputs.
        w13_scale: float32 [E, 2 * I].
        w13_scale_bias: float32 [E, 2 * I], which is 8 times the sum of an output's scaled weights.
        w2: int8 [E, I / 64, H, 32], from `pack_int4`.
        w2_scale: float32 [E, H].
        w2_scale_bias: float32 [E, H].
        beta: The bound of the gate's tanh, above 0.
        linear_beta: The bound of the other half's tanh. At 0 or below, that half is not clipped.
        out: bfloat16 [T, H], a buffer for the result.

    Returns:
        bfloat16 [T, H]. The rows after the last expert's are not written.
    """
    checks.tensor("x", x, (torch.int8,), x.device)
    if x.dim() != 2 or x.shape[1] == 0 or x.shape[1] % BLOCK_INPUTS:
        raise checks.invalid("x", f"shape {list(x.shape)}", f"[T, H] with H a multiple of {BLOCK_INPUTS}")
    tokens, hidden = x.shape
    checks.tensor("x_scale", x_scale, checks.FLOAT32, x.device, (tokens,))
    checks.tensor("group_list", group_list, checks.INDICES, x.device)
    if group_list.dim() != 1 or group_list.shape[0] == 0:
        raise checks.invalid("group_list", f"shape {list(group_list.shape)}", "[E] with E > 0")
    if w2.dim() != 4 or w2.shape[1] == 0:
        raise checks.invalid("w2", f"shape {list(w2.shape)}", "pack_int4's [E, I / 64, H, 32] with I > 0")
    experts, intermediate = group_list.shape[0], w2.shape[1] * BLOCK_INPUTS
    gate_up, down = Int4Weights(w13, w13_scale, w13_scale_bias), Int4Weights(w2, w2_scale, w2_scale_bias)
    _check_weights("w13", gate_up, x, experts, hidden, 2 * intermediate)
    _check_weights("w2", down, x, experts, intermediate, hidden)
    situ = checked_situ(beta, linear_beta)

    y = checks.output(out, x, (tokens, hidden), torch.bfloat16)
    if has_values(y):
        spec = {"hidden": hidden, "intermediate": intermediate, "beta": beta, "linear_beta": situ.linear_beta}
        dispatch.launch("expert_ffn", x.device, spec, x, x_scale, group_list, gate_up, down, situ, y)
    return y
