"""Reads a batch's offsets and slots on the device.

An offset counts as no less than any before it and no more than the token count. So sequences never overlap
or leave the tensor, whatever a replayed graph left behind the live rows.
"""

import triton
import triton.language as tl
from triton.language import tensor

_ZERO_ROWS = tl.constexpr(8)


@triton.jit
def _offsets(offsets: tensor, index: tensor, mask: tensor, tokens: tensor) -> tensor:
    return tl.minimum(tl.maximum(tl.load(offsets + index, mask, other=0), 0), tokens).to(tl.int32)


@triton.jit
def bounds(offsets: tensor, sequence: tensor, tokens: tensor, OFFSETS: tl.constexpr) -> tuple:
    """The first token of `sequence`, and the one after its last."""
    return bounds_among(offsets, sequence, tokens, tl.arange(0, OFFSETS))


@triton.jit
def bounds_among(offsets: tensor, sequence: tensor, tokens: tensor, index: tensor) -> tuple:
    """The same, for a caller that numbers the sequences itself, as one in Gluon must."""
    end = _offsets(offsets, sequence + 1, sequence >= 0, tokens)
    start = tl.max(_offsets(offsets, index, index <= sequence, tokens), 0)
    return start, tl.maximum(start, end)


@triton.jit
def _larger(a: tensor, b: tensor) -> tensor:
    return tl.maximum(a, b)


@triton.jit
def all_bounds(offsets: tensor, sequences: tensor, tokens: tensor, OFFSETS: tl.constexpr) -> tuple:
    """The `bounds` of every sequence. Those past the last are empty."""
    index = tl.arange(0, OFFSETS)
    ends = _offsets(offsets, index + 1, index < sequences, tokens)
    starts = tl.associative_scan(_offsets(offsets, index, index < sequences, tokens), 0, _larger)
    return starts, tl.maximum(starts, ends)


@triton.jit
def first_chunk(sequence: tensor, start: tensor, CHUNK: tl.constexpr) -> tensor:
    """Numbers the chunks of a batch without a running sum, at the price of one unused number a sequence."""
    return start // CHUNK + sequence


@triton.jit
def owner(
    offsets: tensor,
    chunk: tensor,
    sequences: tensor,
    tokens: tensor,
    CHUNK: tl.constexpr,
    OFFSETS: tl.constexpr,
) -> tensor:
    """The last sequence whose first chunk is not after `chunk`, or -1."""
    index = tl.arange(0, OFFSETS)
    starts = _offsets(offsets, index, index < sequences, tokens)
    # Each offset rules out those sequences, from its own on, that it pushes past the chunk.
    ruled_out = tl.maximum(index, chunk - starts // CHUNK + 1)
    return tl.minimum(tl.min(ruled_out, 0), sequences) - 1


@triton.jit
def holder(
    offsets: tensor, token: tensor, sequences: tensor, tokens: tensor, OFFSETS: tl.constexpr
) -> tensor:
    """The last sequence that starts no later than `token`, or -1."""
    index = tl.arange(0, OFFSETS)
    later = _offsets(offsets, index, index < sequences, tokens) > token
    return tl.min(tl.where(later, index, sequences), 0) - 1


@triton.jit
def rank_by_length(
    offsets: tensor, sequence: tensor, sequences: tensor, tokens: tensor, OFFSETS: tl.constexpr
) -> tensor:
    """Its place among the sequences, the longest first. No two share one, whatever the offsets."""
    index = tl.arange(0, OFFSETS)
    real = index < sequences
    lengths = _offsets(offsets, index + 1, real, tokens) - _offsets(offsets, index, real, tokens)
    own = tl.sum(tl.where(index == sequence, lengths, 0), 0)
    return tl.sum((real & ((lengths > own) | ((lengths == own) & (index < sequence)))).to(tl.int32), 0)


@triton.jit
def holds(slot: tensor, pool_slots: tensor, null_slot: tensor) -> tensor:
    return (slot >= 0) & (slot < pool_slots) & (slot != null_slot)


@triton.jit
def _zero(columns: tensor, start: tensor, end: tensor, ROW: tl.constexpr) -> None:
    for first in range(start, end, _ZERO_ROWS):
        token = (first + tl.arange(0, _ZERO_ROWS)).to(tl.int64)[:, None]
        tl.store(columns[None, :] + token * ROW, 0.0, token < end)


@triton.jit
def zero_unused(
    columns: tensor,
    sequence: tensor,
    sequences: tensor,
    start: tensor,
    end: tensor,
    tokens: tensor,
    live: tensor,
    ROW: tl.constexpr,
) -> None:
    """Zeroes the output before the first sequence and after the last, and that of a padding sequence."""
    _zero(columns, 0, tl.where(sequence == 0, start, 0), ROW)
    _zero(columns, tl.where(live, end, start), tl.where(sequence == sequences - 1, tokens, end), ROW)
