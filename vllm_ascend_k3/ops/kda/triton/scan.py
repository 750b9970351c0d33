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
from vllm_ascend_k3.ops.triton.states import as_loaded, as_stored, entries_of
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
def pause_of(
    marks: tensor, copies: tensor, sequence: tensor, length: tensor, pool_slots: tensor, null_slot: tensor,
    CHUNK: tl.constexpr,
) -> tuple:  # fmt: skip
    """After how many chunks the sequence leaves a checkpoint, or 0, and in which slot."""
    mark, copy = tl.load(marks + sequence), tl.load(copies + sequence).to(tl.int64)
    fits = (mark == length) | ((mark < length) & (mark % _MARK_STEP == 0))
    wanted = fits & (mark > 0) & holds(copy, pool_slots, null_slot)
    return tl.where(wanted, tl.cdiv(mark, CHUNK), 0).to(tl.int32), copy


@triton.jit
def _load_state(entries: tensor, wanted: tensor, WARPGROUP: tl.constexpr) -> tensor:
    state = tl.load(entries) if wanted is None else tl.load(entries, wanted, other=0.0)
    return as_loaded(state.to(tl.float32), WARPGROUP)


@triton.jit
def _store_state(entries: tensor, state: tensor, WARPGROUP: tl.constexpr) -> None:
    tl.store(entries, rounded(as_stored(state, WARPGROUP), entries.dtype.element_ty))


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
    offsets: tensor, sequences: tensor, tokens: tensor, taken: tensor,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, OFFSETS: tl.constexpr,
    CHUNK: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr, WARPGROUP: tl.constexpr,
) -> None:  # fmt: skip
    """Leaves B in `sums`, and M in two parts in `maps`, at the span after the segment's own.

    The first segment starts from the true state and needs no M. It leaves that state at its own span, since
    `scan` may overwrite the slot before all programs have started.
    """
    if False if taken is None else tl.load(taken):
        return
    head, span, first_row = tl.program_id(1).to(tl.int64), tl.program_id(2), tl.program_id(0) * ROWS
    rows, channels = first_row + tl.arange(0, ROWS), tl.arange(0, K)
    sequence, start, end, segment, segments = _segment_of(span, spans, offsets, sequences, tokens, OFFSETS)
    if (segment + 1 < segments) & ((segment > 0) | (first_row < V)):
        slot = (sequence if slots is None else tl.load(slots + sequence)).to(tl.int64)
        if holds(slot, pool_slots, null_slot):
            at = head * spans + span
            own_sums = sums + (at * V + first_row) * K + entries_of(K, ROWS, K, WARPGROUP)
            if segment == 0:
                pool += slot * pool_slot + head * pool_head + first_row.to(tl.int64) * pool_row
                home = pool + entries_of(pool_row, ROWS, K, WARPGROUP)
                resumed = None if resumes is None else tl.load(resumes + sequence) != 0
                state = _load_state(home, resumed, WARPGROUP)
                _store_state(own_sums, state, WARPGROUP)
            else:
                state = tl.where(rows[:, None] - V == channels[None, :], 1.0, 0.0)
            begin, stop = _chunks_of(segment, segments, end - start, CHUNK)
            state = _advance(
                state, operands, mixes, decays, head * chunks + first_chunk(sequence, start, CHUNK), begin,
                stop, v + head * v_head + start.to(tl.int64) * v_token, v_token, None,
                tl.where(first_row < V, end - start, 0), rows, 0, K, CHUNK, STAGES,
            )  # fmt: skip
            if first_row < V:
                _store_state(own_sums + V * K, state, WARPGROUP)
            else:
                high, low = split(state, tl.bfloat16)
                parts = maps + (at + 1) * (2 * K * K) + ((rows[:, None] - V) * K + channels[None, :])
                tl.store(parts, high)
                tl.store(parts + K * K, low)


@triton.jit
def _state_before(
    segment: tensor, sums: tensor, maps: tensor, at: tensor, K: tl.constexpr, V: tl.constexpr,
    ROWS: tl.constexpr, STAGES: tl.constexpr, WARPGROUP: tl.constexpr,
) -> tensor:  # fmt: skip
    """`sums` points at the program's first row, and `at` is where the summaries of the sequence begin."""
    channels = tl.arange(0, K)
    block, square = entries_of(K, ROWS, K, WARPGROUP), channels[:, None] * K + channels[None, :]
    state = _load_state(sums + (at + tl.minimum(segment, 1)) * (V * K) + block, None, WARPGROUP)
    for earlier in tl.range(2, segment + 1, num_stages=2 if STAGES > 2 else 1):
        parts = maps + (at + earlier) * (2 * K * K) + square
        m_high, m_low = tl.load(parts), tl.load(parts + K * K)
        high, low = split(state, tl.bfloat16)
        state = _load_state(sums + (at + earlier) * (V * K) + block, None, WARPGROUP)
        state = dot(high, m_high, dot(high, m_low, dot(low, m_high, state)))
    return state


@triton.jit(do_not_specialize=[*_BATCH, "marks", "copies"])
def scan(
    operands: tensor, mixes: tensor, decays: tensor, chunks: tensor,
    sums: tensor, maps: tensor, spans: tensor, v: tensor, v_token: tensor, v_head: tensor,
    pool: tensor, pool_slot: tensor, pool_head: tensor, pool_row: tensor, pool_slots: tensor,
    null_slot: tensor, slots: tensor, resumes: tensor,
    offsets: tensor, sequences: tensor, tokens: tensor, taken: tensor,
    order: tensor, marks: tensor, copies: tensor, out: tensor,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, OFFSETS: tl.constexpr,
    CHUNK: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr, WARPGROUP: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = V // ROWS
    if False if taken is None else tl.load(taken):
        return
    turn, head = tl.program_id(0) // (HEADS * BLOCKS), (tl.program_id(0) // BLOCKS % HEADS).to(tl.int64)
    first_row = tl.program_id(0) % BLOCKS * ROWS
    rows = first_row + tl.arange(0, ROWS)
    if False if sums is None else turn < spans:
        sequence, start, end, segment, segments = _segment_of(
            turn, spans, offsets, sequences, tokens, OFFSETS
        )
    else:
        entry = order + 3 * (turn - spans)
        sequence, start, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        segment, segments = tl.full((), 0, tl.int32), tl.full((), 1, tl.int32)
        if sums is not None:
            segments = tl.where(_segments(start, end, tokens, spans) > 0, 0, 1)
    if segment < segments:
        slot = (sequence if slots is None else tl.load(slots + sequence)).to(tl.int64)
        live = holds(slot, pool_slots, null_slot)
        if live & (start < end):
            pool += head * pool_head + first_row.to(tl.int64) * pool_row
            entries = entries_of(pool_row, ROWS, K, WARPGROUP)
            home = pool + slot * pool_slot + entries
            resumed = None if resumes is None else tl.load(resumes + sequence) != 0
            if sums is None:
                state = _load_state(home, resumed, WARPGROUP)
            else:
                state = tl.zeros((ROWS, K), tl.float32)
                if segments > 1:
                    at, own_sums = head * spans + turn - segment, sums + first_row * K
                    state = _state_before(segment, own_sums, maps, at, K, V, ROWS, STAGES, WARPGROUP)
                # In an `else`, this load would have to end before any of the first chunk's starts.
                wanted = segments == 1 if resumes is None else resumed & (segments == 1)
                state += _load_state(home, wanted, WARPGROUP)
            begin, stop = _chunks_of(segment, segments, end - start, CHUNK)
            item = head * chunks + first_chunk(sequence, start, CHUNK)
            values = v + head * v_head + start.to(tl.int64) * v_token
            results = out + head * V + start.to(tl.int64) * (HEADS * V)
            if marks is not None:
                # The segment in which the checkpoint lies pauses there.
                pause, copy = pause_of(marks, copies, sequence, end - start, pool_slots, null_slot, CHUNK)
                if (begin < pause) & (pause <= stop):
                    state = _advance(
                        state, operands, mixes, decays, item, begin, pause, values, v_token, results,
                        end - start, rows, HEADS * V, K, CHUNK, STAGES,
                    )  # fmt: skip
                    _store_state(pool + copy * pool_slot + entries, state, WARPGROUP)
                    begin = pause
            state = _advance(
                state, operands, mixes, decays, item, begin, stop, values, v_token, results, end - start,
                rows, HEADS * V, K, CHUNK, STAGES,
            )  # fmt: skip
            if segment == segments - 1:
                _store_state(home, state, WARPGROUP)
        if segment == 0:
            zero_unused(out + head * V + rows, sequence, sequences, start, end, tokens, live, HEADS * V)
