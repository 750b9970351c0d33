"""The MoE's AscendC kernels: their limits and their launches."""

import torch

from vllm_ascend_k3.ops.ascendc import aclnn, weights
from vllm_ascend_k3.ops.moe.front import FrontInputs, FrontResults, FrontSizes


def moe_front_unsupported_reason(dtype: torch.dtype, sizes: FrontSizes) -> str | None:
    if dtype != torch.bfloat16:
        return f"the tokens are {dtype}, and its kernel takes torch.bfloat16"
    for name, size, unit, most in (
        ("the hidden width", sizes.hidden, 128, 7168),
        ("the latent width", sizes.latent, 32, 3584),
        ("the number of experts", sizes.experts, 1, 3584),
        ("top_k", sizes.top_k, 1, 64),
        ("the number of the bank's entries", sizes.bank_entries, 1, 15),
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
