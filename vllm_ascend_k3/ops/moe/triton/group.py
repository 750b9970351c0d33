"""Sorts the (token, expert) pairs by expert, without atomics, so that the order never varies.

A pair's row is the number of pairs that come before it. Within a block of pairs a program counts those by
comparing all with all, and a decode step is one block and one launch. With more blocks, `count` first gives
each expert's pairs in each block, and their running sum says where those begin.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from vllm_ascend_k3.ops.triton.launch import padded, run
from vllm_ascend_k3.ops.triton.numbers import dot
from vllm_ascend_k3.ops.triton.settings import settings_for

_BLOCK = 512
# The side of the square of groups that a program of `count` takes.
_SIDE = 32


@triton.jit
def _groups(experts: tensor, pair: tensor, pairs: tensor, first: tensor, GROUPS: tl.constexpr) -> tensor:
    """Other ranks' experts form one more group, and what lies past the pairs another."""
    group = tl.load(experts + pair, pair < pairs, other=0) - first
    group = tl.where((group >= 0) & (group < GROUPS), group, GROUPS).to(tl.int32)
    return tl.where(pair < pairs, group, GROUPS + 1)


@triton.jit
def _sizes(groups: tensor, wanted: tensor) -> tensor:
    return tl.sum((groups[None, :] == wanted[:, None]).to(tl.int32), 1)


@triton.jit(do_not_specialize=["pairs", "first", "blocks"])
def count(
    experts: tensor, pairs: tensor, first: tensor, sizes: tensor, blocks: tensor,
    GROUPS: tl.constexpr, BLOCK: tl.constexpr, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Counts SIDE² groups with one product: a pair matches one quotient and one remainder."""
    block, digits = tl.program_id(0), tl.arange(0, SIDE)
    quotients = tl.program_id(1) * SIDE + digits[:, None]
    groups = _groups(experts, block * BLOCK + tl.arange(0, BLOCK), pairs, first, GROUPS)
    high = tl.where(groups[None, :] // SIDE == quotients, 1.0, 0.0).to(tl.float16)
    low = tl.where(groups[:, None] % SIDE == digits[None, :], 1.0, 0.0).to(tl.float16)
    wanted = quotients * SIDE + digits[None, :]
    tl.store(sizes + wanted * blocks + block, dot(high, low).to(tl.int32), wanted <= GROUPS)


@triton.jit(do_not_specialize=["pairs", "first", "blocks"])
def place(
    experts: tensor, pairs: tensor, first: tensor, ends: tensor, blocks: tensor,
    counts: tensor, tokens: tensor, rows: tensor,
    TOP_K: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    pair = tl.program_id(0) * TILE + tl.arange(0, TILE)
    block = 0 if ends is None else tl.program_id(0) * TILE // BLOCK
    others = block * BLOCK + tl.arange(0, BLOCK)
    own, groups = _groups(experts, pair, pairs, first, GROUPS), _groups(experts, others, pairs, first, GROUPS)
    same, earlier = groups[None, :] == own[:, None], others[None, :] < pair[:, None]
    if ends is None:
        row = tl.sum(tl.where(same, earlier, groups[None, :] < own[:, None]).to(tl.int32), 1)
        tl.store(counts + pair, _sizes(groups, pair), pair < GROUPS)
    else:
        end = tl.load(ends + tl.minimum(own, GROUPS) * blocks + block)
        row = end - tl.sum((same & ~earlier).to(tl.int32), 1)
    tl.store(tokens + row, pair // TOP_K, pair < pairs)
    tl.store(rows + pair, tl.where(own < GROUPS, row, -1), pair < pairs)


def moe_group(experts: Tensor, first: int, counts: Tensor, tokens: Tensor, rows: Tensor) -> None:
    device, pairs, groups = experts.device, experts.numel(), counts.shape[0]
    settings, inputs = settings_for(device), (experts.contiguous(), pairs, first)
    if pairs <= _BLOCK:
        tuning = dict(settings.group, BLOCK=padded(pairs))
        blocks, ends, places = 1, None, max(pairs, groups)
    else:
        tuning = settings.group_blocks
        blocks, places = triton.cdiv(pairs, tuning["BLOCK"]), pairs
        sizes = counts.new_empty(groups + 1, blocks)
        run(
            count, (blocks, triton.cdiv(groups + 1, _SIDE**2)), device, *inputs, sizes, blocks,
            GROUPS=groups, BLOCK=tuning["BLOCK"], SIDE=_SIDE,
        )  # fmt: skip
        torch.sum(sizes[:-1], 1, dtype=torch.int32, out=counts)
        ends = sizes.flatten().cumsum(0, dtype=torch.int32)
    run(
        place, (triton.cdiv(places, tuning["TILE"]),), device, *inputs, ends, blocks, counts, tokens, rows,
        TOP_K=experts.shape[1], GROUPS=groups, **tuning,
    )  # fmt: skip
