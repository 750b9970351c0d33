"""The layout in which the cube reads a weight of int4, as a plain tensor."""

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks

BLOCK_BYTES = 32
BLOCK_INPUTS = 2 * BLOCK_BYTES


def pack_int4(weight: Tensor) -> Tensor:
    """Packs a ModelSlim W4A8 weight into the layout in which `npu_expert_ffn` reads it.

    Args:
        weight: int8 [..., N / 2, K], with N outputs and K inputs, as the checkpoint has it: a byte holds two
            neighbouring outputs, the even one in its low four bits. K is a multiple of 64.

    Returns:
        A copy, int8 [..., K / 64, N, 32]. The byte `[b, n, i]` holds two weights of output `n`: that of input
        `32 * b + i` in its low four bits, and that of the input K / 2 further on in its high four bits.
    """
    checks.tensor("weight", weight, (torch.int8,), weight.device)
    if weight.dim() < 2 or weight.shape[-1] % BLOCK_INPUTS:
        accepted = f"[..., N / 2, K] with K a multiple of {BLOCK_INPUTS}"
        raise checks.invalid("weight", f"shape {list(weight.shape)}", accepted)
    left, right = weight.view(torch.uint8).chunk(2, dim=-1)
    even = (left & 0x0F) | ((right & 0x0F) * 16)
    odd = (left // 16) | (right & 0xF0)
    outputs = torch.stack([even, odd], dim=-2).flatten(-3, -2)
    return outputs.unflatten(-1, (-1, BLOCK_BYTES)).transpose(-3, -2).contiguous().view(torch.int8)


def as_matrix(packed: Tensor) -> Tensor:
    """int8 [N, K], from one expert's packed weight."""
    pairs = packed.transpose(0, 1).flatten(1)
    return torch.cat([pairs << 4 >> 4, pairs >> 4], dim=1)
