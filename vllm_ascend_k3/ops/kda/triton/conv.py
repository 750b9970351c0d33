"""The causal convolution. A program is one chunk of a sequence, for a block of channels.

The program of a sequence's first chunk is the only one that reads its conv state, so it replaces that too.
"""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from vllm_ascend_k3.ops.kda.operands import StatePool
from vllm_ascend_k3.ops.kda.triton.recurrences import pool_arguments
from vllm_ascend_k3.ops.triton.launch import dense, padded, run, strided
from vllm_ascend_k3.ops.triton.numbers import rounded, sigmoid
from vllm_ascend_k3.ops.triton.sequences import bounds, first_chunk, holds, owner, zero_unused
from vllm_ascend_k3.ops.triton.settings import settings_for


@triton.jit
def load_inputs(
    x: tensor, x_token: tensor, length: tensor, conv_state: tensor, conv_row: tensor, resumes: tensor,
    first: tensor, ROWS: tl.constexpr, REACH: tl.constexpr,
) -> tensor:  # fmt: skip
    """ROWS inputs from token `first` of a sequence. `x` and `conv_state` point at a row of its channels.

    The REACH tokens before token 0 come from the conv state, and those past the end are zeros.
    """
    token = first + tl.arange(0, ROWS)[:, None]
    inputs = tl.load(x + token.to(tl.int64) * x_token, (token >= 0) & (token < length), other=0.0)
    inputs = inputs.to(tl.float32)
    if conv_state is not None:
        row = token + REACH
        earlier = tl.load(conv_state + row.to(tl.int64) * conv_row, row < resumes * REACH, other=0.0)
        inputs = tl.where(token < 0, earlier.to(tl.float32), inputs)
    return inputs


@triton.jit
def convolve(
    x: tensor, x_token: tensor, length: tensor, conv_state: tensor, conv_row: tensor, resumes: tensor,
    weight: tensor, first: tensor, ROWS: tl.constexpr, TAPS: tl.constexpr, CHANNELS: tl.constexpr,
) -> tensor:  # fmt: skip
    """SiLU of the convolution for ROWS tokens from `first`."""
    total = 0.0
    for tap in tl.static_range(TAPS):
        inputs = load_inputs(
            x, x_token, length, conv_state, conv_row, resumes, first + tap - (TAPS - 1), ROWS, TAPS - 1
        )
        total += inputs * tl.load(weight + tap * CHANNELS)[None, :]
    return total * sigmoid(total)


@triton.jit(
    do_not_specialize=["pool_slots", "slots", "resumes", "marks", "copies", "offsets", "sequences", "tokens"]
)
def convolve_chunks(
    x: tensor, x_token: tensor, weight: tensor, out: tensor,
    pool: tensor, pool_slot: tensor, pool_row: tensor, pool_channel: tensor, pool_slots: tensor,
    null_slot: tensor, slots: tensor, resumes: tensor, marks: tensor, copies: tensor,
    offsets: tensor, sequences: tensor, tokens: tensor,
    TAPS: tl.constexpr, CHANNELS: tl.constexpr, OFFSETS: tl.constexpr, KEPT: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    REACH: tl.constexpr = TAPS - 1
    chunk = tl.program_id(0) // (CHANNELS // BLOCK)
    columns = tl.program_id(0) % (CHANNELS // BLOCK) * BLOCK + tl.arange(0, BLOCK)
    channels = columns[None, :]
    sequence = owner(offsets, chunk, sequences, tokens, CHUNK, OFFSETS)
    start, end = bounds(offsets, sequence, tokens, OFFSETS)
    slot = tl.load(slots + sequence, sequence >= 0, other=-1).to(tl.int64)
    live = holds(slot, pool_slots, null_slot)
    first, length = (chunk - first_chunk(sequence, start, CHUNK)) * CHUNK, end - start

    if live & (first < length):
        inputs = x + start.to(tl.int64) * x_token + channels
        if first > 0:
            y = convolve(inputs, x_token, length, None, 0, 0, weight + columns, first, CHUNK, TAPS, CHANNELS)
        else:
            conv_pool = pool + channels.to(tl.int64) * pool_channel
            conv_state = conv_pool + slot * pool_slot
            resumed = 1 if resumes is None else (tl.load(resumes + sequence) != 0).to(tl.int32)
            y = convolve(
                inputs,
                x_token,
                length,
                conv_state,
                pool_row,
                resumed,
                weight + columns,
                0,
                CHUNK,
                TAPS,
                CHANNELS,
            )
            rows = tl.arange(0, KEPT)[:, None]
            if marks is not None:
                mark, copy = tl.load(marks + sequence), tl.load(copies + sequence).to(tl.int64)
                if holds(copy, pool_slots, null_slot) & (mark > 0) & (mark <= length):
                    since = mark.to(tl.int32) - REACH
                    marked = load_inputs(
                        inputs, x_token, length, conv_state, pool_row, resumed, since, KEPT, REACH
                    )
                    spare = conv_pool + copy * pool_slot + rows.to(tl.int64) * pool_row
                    tl.store(spare, rounded(marked, pool.dtype.element_ty), rows < REACH)
            kept = load_inputs(
                inputs, x_token, length, conv_state, pool_row, resumed, length - REACH, KEPT, REACH
            )
            tl.debug_barrier()  # Every thread has read the old conv state.
            tl.store(
                conv_state + rows.to(tl.int64) * pool_row, rounded(kept, pool.dtype.element_ty), rows < REACH
            )
        token = first + tl.arange(0, CHUNK)[:, None]
        results = out + (start + token).to(tl.int64) * CHANNELS + channels
        tl.store(results, rounded(y, out.dtype.element_ty), token < length)
    if (first == 0) & (sequence >= 0):
        zero_unused(out + columns, sequence, sequences, start, end, tokens, live, CHANNELS)


def causal_conv1d_unsupported_reason(taps: int, channels: int, **_: object) -> str | None:
    if taps > 8 or channels % 64:
        return f"there are {taps} taps and {channels} channels, and it takes up to 8 and a multiple of 64"
    return None


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    cu_seqlens: Tensor,
    pool: StatePool,
    has_initial_state: Tensor | None,
    out: Tensor,
) -> None:
    (tokens, channels), taps, sequences = x.shape, weight.shape[0], cu_seqlens.shape[0] - 1
    tuning = settings_for(x.device).conv
    tuning = tuning | {"BLOCK": math.gcd(channels, tuning["BLOCK"])}
    programs = (tokens // tuning["CHUNK"] + sequences) * (channels // tuning["BLOCK"])
    per_sequence = pool.slots, has_initial_state, *(pool.checkpoints or (None, None)), cu_seqlens
    run(
        convolve_chunks, (programs,), x.device, *strided(x, 1), dense(weight), out, *pool_arguments(pool),
        *map(dense, per_sequence), sequences, tokens,
        TAPS=taps, CHANNELS=channels, OFFSETS=padded(sequences), KEPT=triton.next_power_of_2(taps - 1),
        **tuning,
    )  # fmt: skip
