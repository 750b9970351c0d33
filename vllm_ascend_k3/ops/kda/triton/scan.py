"""Prefill, after `prepare`: a program carries ROWS rows of one head's state from chunk to chunk.

All is transposed from the equations there. That makes the state and R the left factor of every product,
which a GPU takes straight from the registers that the product before left it in.

Few heads would leave most of a GPU idle, so a long sequence is cut into segments that run side by side.
A segment maps the state S to S M + B. `summarise` finds B by running it from zeros, and M by running it
from the identity without values. Each program of `scan` then applies the summaries before its own segment.

The host knows no lengths. It only divides the batch's tokens into `spans` equal spans. A sequence as long as
three spans or more has a segment for each, and takes the programs of the spans that end inside it. The other
sequences follow whole, the longest first, so that no long one is left to run alone at the end:

    tokens     |  a |                b                 |    c    |d|
    spans      |    0    |    1    |    2    |    3    |    4      |
    programs     b, 1/3    b, 2/3    b, 3/3     idle      idle       (b)  c  a  d
"""

import triton
import triton.language as tl
from triton.language import tensor

from vllm_ascend_k3.ops.triton.numbers import dot, rounded, split
from vllm_ascend_k3.ops.triton.sequences import bounds, first_chunk, holder, holds, zero_unused
from vllm_ascend_k3.ops.triton.warpgroup import after_prefetch

# These change from step to step, in value or in alignment, and must not cause a new compilation.
_BATCH = ["chunks", "spans", "pool_slots", "slots", "resumes", "offsets", "sequences", "tokens"]
# A checkpoint inside a sequence follows a multiple of so many tokens, on every backend.
_MARK_STEP = tl.constexpr(64)
# With two, the second segment would wait for the first as long as it does without a cut.
FEWEST_SEGMENTS = tl.constexpr(3)


@triton.jit
def _segment_of(
    span: tensor, spans: tensor, offsets: tensor, sequences: tensor, tokens: tensor, OFFSETS: tl.constexpr
) -> tuple:
    """The sequence that a span ends in, its bounds, the span's segment, and how many it has if it is cut."""
    width = tokens // spans
    sequence = holder(offsets, (span + 1) * width - 1, sequences, tokens, OFFSETS)
    start, end = bounds(offsets, sequence, tokens, OFFSETS)
    return sequence, start, end, span - start // width, _segments(start, end, tokens, spans)


@triton.jit
def _segments(start: tensor, end: tensor, tokens: tensor, spans: tensor) -> tensor:
    segments = tl.minimum((end - start) // (tokens // spans), spans - start // (tokens // spans))
    return tl.where(segments < FEWEST_SEGMENTS, 0, segments)


@triton.jit
def _chunks_of(segment: tensor, segments: tensor, length: tensor, CHUNK: tl.constexpr) -> tuple:
    """Its first chunk and the one after its last, counted from the start of the sequence."""
    chunks = tl.cdiv(length, CHUNK)
    return chunks * segment // segments, chunks * (segment + 1) // segments


@triton.jit
def _home(
    pool: tensor, slot: tensor, pool_slot: tensor, pool_row: tensor, rows: tensor, K: tl.constexpr
) -> tensor:
    return pool + slot * pool_slot + rows.to(tl.int64)[:, None] * pool_row + tl.arange(0, K)[None, :]


@triton.jit
def _initial_state(home: tensor, resumes: tensor, sequence: tensor) -> tensor:
    state = tl.load(home) if resumes is None else tl.load(home, tl.load(resumes + sequence) != 0, other=0.0)
    return state.to(tl.float32)


@triton.jit
def _advance(
    state: tensor, operands: tensor, mixes: tensor, decays: tensor, item: tensor, begin: tensor, stop: tensor,
    v: tensor, v_token: tensor, out: tensor, length: tensor, rows: tensor,
    OUT_TOKEN: tl.constexpr, K: tl.constexpr, CHUNK: tl.constexpr, STAGES: tl.constexpr,
) -> tensor:  # fmt: skip
    """Runs the chunks from `begin` to `stop` of the sequence that starts at `item`, `v` and `out`."""
    PART: tl.constexpr = K * CHUNK
    channels, steps = tl.arange(0, K), tl.arange(0, CHUNK)
    tall = channels[:, None] * CHUNK + steps[None, :]
    square = steps[:, None] * CHUNK + steps[None, :]
    values = steps.to(tl.int64)[:, None] * v_token + rows[None, :]
    identity = rounded(tl.where(steps[:, None] == steps[None, :], 1.0, 0.0), tl.bfloat16)
    for chunk in tl.range(begin, stop, num_stages=STAGES):
        first = chunk * CHUNK
        real = steps[:, None] < length - first
        pack = operands + (item + chunk) * (4 * PART) + tall
        value = tl.trans(tl.load(v + tl.cast(first, tl.int64) * v_token + values, real, other=0.0))
        key, decay = tl.load(pack), tl.load(decays + (item + chunk) * K + channels)
        z_high, z_low = tl.trans(tl.load(pack + 2 * PART)), tl.trans(tl.load(pack + 3 * PART))
        if out is not None:
            query = tl.load(pack + PART)
            mix = tl.trans(tl.load(mixes + (item + chunk) * (CHUNK * CHUNK) + square))
        if after_prefetch(first, STAGES):
            before = rounded(state, tl.bfloat16)
            # A product is the cheapest way to transpose the values.
            r = rounded(dot(before, key, dot(value, identity)), tl.bfloat16)
            if out is not None:
                result = dot(r, mix, dot(before, query))
            state = dot(r, z_low, dot(r, z_high, state * decay[None, :]))
            if out is not None:
                tl.store(
                    out + tl.cast(first, tl.int64) * OUT_TOKEN + (steps[:, None] * OUT_TOKEN + rows[None, :]),
                    tl.trans(rounded(result, tl.bfloat16)),
                    real,
                )
    return state


@triton.jit(do_not_specialize=_BATCH)
def summarise(
    operands: tensor, mixes: tensor, decays: tensor, chunks: tensor,
    sums: tensor, maps: tensor, spans: tensor, v: tensor, v_token: tensor, v_head: tensor,
    pool: tensor, pool_slot: tensor, pool_head: tensor, pool_row: tensor, pool_slots: tensor,
    null_slot: tensor, slots: tensor, resumes: tensor,
    offsets: tensor, sequences: tensor, tokens: tensor,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, OFFSETS: tl.constexpr,
    CHUNK: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Leaves B in `sums`, and M in two parts in `maps`, at the span after the segment's own.

    The first segment starts from the true state and needs no M. It leaves that state at its own span, since
    `scan` may overwrite the slot before all programs have started.
    """
    head, span, first_row = tl.program_id(1).to(tl.int64), tl.program_id(2), tl.program_id(0) * ROWS
    rows, channels = first_row + tl.arange(0, ROWS), tl.arange(0, K)
    sequence, start, end, segment, segments = _segment_of(span, spans, offsets, sequences, tokens, OFFSETS)
    if (segment + 1 < segments) & ((segment > 0) | (first_row < V)):
        slot = (sequence if slots is None else tl.load(slots + sequence)).to(tl.int64)
        if holds(slot, pool_slots, null_slot):
            at, block = head * spans + span, rows[:, None] * K + channels[None, :]
            if segment == 0:
                home = _home(pool + head * pool_head, slot, pool_slot, pool_row, rows, K)
                state = _initial_state(home, resumes, sequence)
                tl.store(sums + at * (V * K) + block, state)
            else:
                state = tl.where(rows[:, None] - V == channels[None, :], 1.0, 0.0)
            begin, stop = _chunks_of(segment, segments, end - start, CHUNK)
            state = _advance(
                state, operands, mixes, decays, head * chunks + first_chunk(sequence, start, CHUNK), begin,
                stop, v + head * v_head + start.to(tl.int64) * v_token, v_token, None,
                tl.where(first_row < V, end - start, 0), rows, 0, K, CHUNK, STAGES,
            )  # fmt: skip
            if first_row < V:
                tl.store(sums + (at + 1) * (V * K) + block, state)
            else:
                high, low = split(state, tl.bfloat16)
                parts = maps + (at + 1) * (2 * K * K) + (block - V * K)
                tl.store(parts, high)
                tl.store(parts + K * K, low)


@triton.jit
def _state_before(
    segment: tensor, sums: tensor, maps: tensor, at: tensor, rows: tensor, K: tl.constexpr, V: tl.constexpr,
    STAGES: tl.constexpr,
) -> tensor:  # fmt: skip
    """`at` is where the summaries of the sequence begin."""
    channels = tl.arange(0, K)
    block, square = rows[:, None] * K + channels[None, :], channels[:, None] * K + channels[None, :]
    state = tl.load(sums + (at + tl.minimum(segment, 1)) * (V * K) + block)
    for earlier in tl.range(2, segment + 1, num_stages=2 if STAGES > 2 else 1):
        parts = maps + (at + earlier) * (2 * K * K) + square
        m_high, m_low = tl.load(parts), tl.load(parts + K * K)
        high, low = split(state, tl.bfloat16)
        state = tl.load(sums + (at + earlier) * (V * K) + block)
        state = dot(high, m_high, dot(high, m_low, dot(low, m_high, state)))
    return state


@triton.jit(do_not_specialize=[*_BATCH, "marks", "copies"])
def scan(
    operands: tensor, mixes: tensor, decays: tensor, chunks: tensor,
    sums: tensor, maps: tensor, spans: tensor, v: tensor, v_token: tensor, v_head: tensor,
    pool: tensor, pool_slot: tensor, pool_head: tensor, pool_row: tensor, pool_slots: tensor,
    null_slot: tensor, slots: tensor, resumes: tensor,
    offsets: tensor, sequences: tensor, tokens: tensor,
    order: tensor, marks: tensor, copies: tensor, out: tensor,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, OFFSETS: tl.constexpr,
    CHUNK: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = V // ROWS
    turn, head = tl.program_id(0) // (HEADS * BLOCKS), (tl.program_id(0) // BLOCKS % HEADS).to(tl.int64)
    rows = tl.program_id(0) % BLOCKS * ROWS + tl.arange(0, ROWS)
    if False if sums is None else turn < spans:
        sequence, start, end, segment, segments = _segment_of(
            turn, spans, offsets, sequences, tokens, OFFSETS
        )
    else:
        sequence = tl.load(order + turn - spans)
        start, end = bounds(offsets, sequence, tokens, OFFSETS)
        segment, segments = tl.full((), 0, tl.int32), tl.full((), 1, tl.int32)
        if sums is not None:
            segments = tl.where(_segments(start, end, tokens, spans) > 0, 0, 1)
    if segment < segments:
        slot = (sequence if slots is None else tl.load(slots + sequence)).to(tl.int64)
        live = holds(slot, pool_slots, null_slot)
        if live & (start < end):
            home = _home(pool + head * pool_head, slot, pool_slot, pool_row, rows, K)
            if False if sums is None else segments > 1:
                state = _state_before(segment, sums, maps, head * spans + turn - segment, rows, K, V, STAGES)
            else:
                state = _initial_state(home, resumes, sequence)
            begin, stop = _chunks_of(segment, segments, end - start, CHUNK)
            item = head * chunks + first_chunk(sequence, start, CHUNK)
            values = v + head * v_head + start.to(tl.int64) * v_token
            results = out + head * V + start.to(tl.int64) * (HEADS * V)
            if marks is not None:
                # The segment in which the checkpoint lies pauses there.
                mark, copy = tl.load(marks + sequence), tl.load(copies + sequence).to(tl.int64)
                fits = (mark == end - start) | ((mark < end - start) & (mark % _MARK_STEP == 0))
                pause = tl.where(fits & (mark > 0), tl.cdiv(mark, CHUNK), 0).to(tl.int32)
                if holds(copy, pool_slots, null_slot) & (begin < pause) & (pause <= stop):
                    state = _advance(
                        state, operands, mixes, decays, item, begin, pause, values, v_token, results,
                        end - start, rows, HEADS * V, K, CHUNK, STAGES,
                    )  # fmt: skip
                    spare = _home(pool + head * pool_head, copy, pool_slot, pool_row, rows, K)
                    tl.store(spare, rounded(state, pool.dtype.element_ty))
                    begin = pause
            state = _advance(
                state, operands, mixes, decays, item, begin, stop, values, v_token, results, end - start,
                rows, HEADS * V, K, CHUNK, STAGES,
            )  # fmt: skip
            if segment == segments - 1:
                tl.store(home, rounded(state, pool.dtype.element_ty))
        if segment == 0:
            zero_unused(out + head * V + rows, sequence, sequences, start, end, tokens, live, HEADS * V)
