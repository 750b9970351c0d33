"""The MoE's AscendC kernels: their limits and their launches."""

import torch
from torch import Tensor

from vllm_ascend_k3.ops.ascendc import aclnn, weights
from vllm_ascend_k3.ops.moe.front import FrontInputs, FrontResults, FrontSizes
from vllm_ascend_k3.ops.norm.ascendc import attn_res_fwd_unsupported_reason
from vllm_ascend_k3.ops.norm.operators import Norm


def moe_front_unsupported_reason(dtype: torch.dtype, sizes: FrontSizes) -> str | None:
    if reason := attn_res_fwd_unsupported_reason(dtype, sizes.hidden, sizes.bank_entries):
        return reason
    for name, size, unit, most in (
        ("the latent width", sizes.latent, 32, 3584),
        ("the number of experts", sizes.experts, 1, 3584),
        ("top_k", sizes.top_k, 1, 64),
    ):
        if size % unit or not 0 < size <= most:
            accepted = f"multiples of {unit} up to {most}" if unit > 1 else f"1 to {most}"
            return f"{name} is {size}, and the kernel takes {accepted}"
    return None


def moe_front(x: FrontInputs, out: FrontResults) -> None:
    gate, (down, layout) = weights.by_rows(x.gate_weight), weights.with_layout(x.down_weight)
    tokens, entries, width = x.bank.shape
    before = x.running_sum, x.bank, x.norm.weight, x.proj_weight, x.out_norm.weight
    aclnn.call(
        "MoeFrontK3",
        down.device,
        *map(aclnn.dense, (*before, gate, x.routing.bias, down, x.delta, x.down_scales)),
        (tokens, width, entries, *(result.shape[1] for result in (out.logits, out.latent, out.experts))),
        x.blocks,
        layout,
        x.norm.epsilon,
        x.out_norm.epsilon,
        x.routing.renormalize,
        x.routing.scale,
        *out,
    )


def moe_tail_unsupported_reason(dtype: torch.dtype, latent: int, hidden: int) -> str | None:
    if dtype != torch.bfloat16:
        return f"x is {dtype}, and its kernel takes torch.bfloat16"
    for name, width, most in (("latent", latent, 4096), ("hidden", hidden, 65504)):
        if width % 32 or not 0 < width <= most:
            return f"the {name} width is {width}, and its kernel takes multiples of 32 up to {most}"
    return None


def moe_tail(x: Tensor, norm: Norm, weight: Tensor, weight_scale: Tensor | None, y: Tensor) -> None:
    stored, layout = weights.with_layout(weight)
    inputs = map(aclnn.dense, (x, norm.weight, stored, weight_scale))
    aclnn.call("MoeTailK3", x.device, *inputs, y.shape[1], layout, norm.epsilon, y)
