"""The fused decode step. A program is one head of one sequence, since the norm needs all of a head's output.

1. It convolves and activates all the sequence's tokens at once.
2. It streams the state through, ROWS rows at a time. Each block takes the accepted records, if there are any,
   and then the tokens, while the next block is on its way.
3. It normalises the outputs.

The stages hand over through the program's own scratch memory, [PARTS, STEPS, D]. Any row of it can be
loaded in any shape, which a tile in registers does not allow. A lone token's key, query and decay have the
shape that stage 2 needs, and stay in registers.

Hopper runs the replay form with the kernel in `replay` instead, unless the gate is unbounded.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from vllm_ascend_k3.ops.kda.commit import layer_by_layer
from vllm_ascend_k3.ops.kda.operands import DecodeStep, GateForm, StatePool
from vllm_ascend_k3.ops.kda.triton.activations import L2_NORM_EPSILON, gate_weights, log2_decay
from vllm_ascend_k3.ops.kda.triton.conv import causal_conv1d_unsupported_reason, convolve, load_inputs
from vllm_ascend_k3.ops.kda.triton.recurrences import pool_arguments
from vllm_ascend_k3.ops.triton.launch import dense, describable, padded, run, strided
from vllm_ascend_k3.ops.triton.numbers import inverse_root, rounded, sigmoid
from vllm_ascend_k3.ops.triton.sequences import bounds, holds, zero_unused
from vllm_ascend_k3.ops.triton.settings import settings_for

# The parts of a record, and of the scratch memory. In replay form, that ends with the accepted records.
_RECORD_KEY, _RECORD_UPDATE, _RECORD_DECAY = (tl.constexpr(part) for part in range(3))
_VALUE, _KEY, _QUERY, _DECAY, _OUTPUT, _ACCEPTED = (tl.constexpr(part) for part in range(6))


@triton.jit
def _unit(x: tensor) -> tensor:
    return x * inverse_root(tl.sum(x * x, 1) + L2_NORM_EPSILON)[:, None]


@triton.jit
def _block(pool_row: tl.constexpr, ROWS: tl.constexpr, STRIPS: tl.constexpr, D: tl.constexpr) -> tuple:
    """Where the entries of ROWS rows lie in a state, and their channels.

    Rows cut into strips, [STRIPS, ROWS, D / STRIPS], lie in fewer threads of a GPU, so their sums need fewer
    exchanges. The strips are loaded one below the other, which is what gives them that layout.
    """
    lines, channels = tl.arange(0, STRIPS * ROWS).to(tl.int64)[:, None], tl.arange(0, D // STRIPS)[None, :]
    if STRIPS == 1:
        offsets = lines * pool_row + channels
    else:
        offsets = lines % ROWS * pool_row + lines // ROWS * (D // STRIPS) + channels
        channels = tl.arange(0, STRIPS)[:, None, None] * (D // STRIPS) + channels
    return offsets, channels


@triton.jit
def _keep(entries: tensor, state: tensor) -> None:
    tl.store(entries, rounded(state, entries.dtype.element_ty).reshape(entries.shape))


@triton.jit
def _times(state: tensor, x: tensor) -> tensor:
    products = state * x
    return tl.sum(products if len(state.shape) == 2 else tl.sum(products, 0), 1)


@triton.jit
def _fold(
    state: tensor, records: tensor, count: tensor, rows: tensor, columns: tensor, PART: tl.constexpr,
    D: tl.constexpr,
) -> tensor:  # fmt: skip
    for step in range(count):
        record = records + step * D
        key = tl.load(record + _RECORD_KEY * PART + columns)
        update = tl.load(record + _RECORD_UPDATE * PART + rows)
        state = state * tl.load(record + _RECORD_DECAY * PART + columns) + update[:, None] * key
    return state


@triton.jit
def _token(state: tensor, key: tensor, query: tensor, decay: tensor, value: tensor, beta: tensor) -> tuple:
    """The state after a token, and these rows of its update and output."""
    state *= decay
    update = beta * (value - _times(state, key))
    state += update[:, None] * key
    return state, update, _times(state, query)


@triton.jit(
    do_not_specialize=[
        "beta",
        "record_slots",
        "pool_slots",
        "slots",
        "accepted",
        "offsets",
        "sequences",
        "tokens",
    ]
)
def decode(
    qkv: tensor, qkv_token: tensor, g: tensor, g_token: tensor, g_head: tensor,
    beta: tensor, beta_token: tensor, beta_head: tensor, z: tensor, z_token: tensor, z_head: tensor,
    conv_weight: tensor, norm_weight: tensor, A_log: tensor, dt_bias: tensor, lower_bound: tensor,
    epsilon: tensor, out: tensor, scratch: tensor,
    conv_pool: tensor, conv_slot: tensor, conv_row: tensor, conv_channel: tensor,
    records: tensor, record_slot: tensor, record_head: tensor, record_part: tensor, record_slots: tensor,
    pool: tensor, pool_slot: tensor, pool_head: tensor, pool_row: tl.constexpr, pool_slots: tensor,
    null_slot: tensor, slots: tensor, slots_sequence: tensor, slots_step: tensor, accepted: tensor,
    offsets: tensor, sequences: tensor, tokens: tensor,
    GATE: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, TAPS: tl.constexpr, OFFSETS: tl.constexpr,
    MOST: tl.constexpr, STEPS: tl.constexpr, KEPT: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr,
    STRIPS: tl.constexpr, EVICTION: tl.constexpr,
) -> None:  # fmt: skip
    """A sequence has at most MOST tokens, and STEPS is the power of two that holds them."""
    REPLAY: tl.constexpr = records is not None
    LEAST: tl.constexpr = 0 if REPLAY else 1
    WIDTH: tl.constexpr = HEADS * D
    PART: tl.constexpr = STEPS * D
    REACH: tl.constexpr = TAPS - 1
    sequence, head = tl.program_id(0) // HEADS, (tl.program_id(0) % HEADS).to(tl.int64)
    slots += sequence.to(tl.int64) * slots_sequence
    home = tl.load(slots).to(tl.int64)
    count = tl.full((), LEAST, tl.int32) if accepted is None else tl.load(accepted + sequence)
    start, end = bounds(offsets, sequence, tokens, OFFSETS)
    length = end - start
    fits = (count >= LEAST) & (count <= MOST) & (length <= MOST)
    last = tl.where(fits & (count > 0), count - 1, 0).to(tl.int32)
    source = home if REPLAY or MOST == 1 else tl.load(slots + last * slots_step).to(tl.int64)
    live = fits & holds(home, pool_slots, null_slot) & holds(source, pool_slots, null_slot)
    if REPLAY:
        record_part = tl.cast(record_part, tl.int64)
        record_home = tl.load(slots + slots_step).to(tl.int64)
        live &= holds(record_home, record_slots, -1)

    if live & ((length > 0) | (count > 0) if REPLAY else length > 0):
        channels, steps = tl.arange(0, D)[None, :], tl.arange(0, STEPS)[:, None]
        entries, columns = _block(pool_row, ROWS, STRIPS, D)
        block = pool + head * pool_head + entries
        coming = tl.load(block + source * pool_slot, eviction_policy=EVICTION)

        real, token = steps < length, (start + steps).to(tl.int64)
        gate = tl.load(g + token * g_token + head * g_head + channels, real, other=0.0)
        output_gate = tl.load(z + token * z_token + head * z_head + channels, real, other=0.0)
        gamma = tl.load(norm_weight + channels)
        beta += start.to(tl.int64) * beta_token + head * beta_head
        strengths = tl.load(beta + tl.arange(0, STEPS) * beta_token, tl.arange(0, STEPS) < length, other=0.0)
        x = qkv + start.to(tl.int64) * qkv_token + head * D + channels
        taps = conv_weight + head * D + tl.arange(0, D)
        conv_state = conv_pool + home * conv_slot + (head * D + channels) * conv_channel
        old, apart = conv_state + last.to(tl.int64) * conv_row, tl.cast(conv_channel, tl.int64) * WIDTH
        query = convolve(x, qkv_token, length, old, conv_row, 1, taps, 0, STEPS, TAPS, 3 * WIDTH)
        key = convolve(
            x + WIDTH, qkv_token, length, old + apart, conv_row, 1, taps + WIDTH, 0, STEPS, TAPS, 3 * WIDTH
        )
        value = convolve(
            x + 2 * WIDTH, qkv_token, length, old + 2 * apart, conv_row, 1, taps + 2 * WIDTH, 0, STEPS,
            TAPS, 3 * WIDTH,
        )  # fmt: skip
        log_rate, bias = gate_weights(A_log, dt_bias, head, channels, D)
        decay = tl.exp2(log2_decay(gate, log_rate, bias, lower_bound, GATE))
        strengths = sigmoid(strengths.to(tl.float32))

        # The first token is always accepted, so the conv state moves up by it.
        oldest = tl.minimum(length, 1) - REACH
        kept_q = load_inputs(x, qkv_token, length, old, conv_row, 1, oldest, KEPT, REACH)
        kept_k = load_inputs(x + WIDTH, qkv_token, length, old + apart, conv_row, 1, oldest, KEPT, REACH)
        kept_v = load_inputs(
            x + 2 * WIDTH, qkv_token, length, old + 2 * apart, conv_row, 1, oldest, KEPT, REACH
        )

        scratch += tl.program_id(0).to(tl.int64) * (PARTS * PART)
        page = scratch + steps * D + channels
        key, query = _unit(key), _unit(query) * D**-0.5
        tl.store(page + _VALUE * PART, value)
        if STEPS > 1:
            tl.store(page + _KEY * PART, key)
            tl.store(page + _QUERY * PART, query)
            tl.store(page + _DECAY * PART, decay)
        if REPLAY:
            # Fetched together, the records cost one wait for memory, and make room for the new ones.
            own_records = records + record_home * record_slot + head * record_head
            record, taken = own_records + steps * D + channels, steps < count.to(tl.int32)
            old_key = tl.load(record + _RECORD_KEY * record_part, taken)
            old_update = tl.load(record + _RECORD_UPDATE * record_part, taken)
            old_decay = tl.load(record + _RECORD_DECAY * record_part, taken)
            tl.store(page + (_ACCEPTED + _RECORD_KEY) * PART, old_key)
            tl.store(page + (_ACCEPTED + _RECORD_UPDATE) * PART, old_update)
            tl.store(page + (_ACCEPTED + _RECORD_DECAY) * PART, old_decay)
        tl.debug_barrier()

        kept = tl.arange(0, KEPT)[:, None]
        new, filled = conv_state + kept.to(tl.int64) * conv_row, kept < length - oldest
        tl.store(new, rounded(kept_q, conv_pool.dtype.element_ty), filled)
        tl.store(new + apart, rounded(kept_k, conv_pool.dtype.element_ty), filled)
        tl.store(new + 2 * apart, rounded(kept_v, conv_pool.dtype.element_ty), filled)
        if REPLAY:
            tl.store(record + _RECORD_KEY * record_part, key, real)
            tl.store(record + _RECORD_DECAY * record_part, decay, real)

        for first_row in range(0, D, ROWS):
            rows = first_row + tl.arange(0, ROWS)
            here = block + tl.cast(first_row, tl.int64) * pool_row
            state = coming.to(tl.float32)
            if STRIPS > 1:
                state = state.reshape(STRIPS, ROWS, D // STRIPS)
            if first_row + ROWS < D:
                coming = tl.load(here + source * pool_slot + ROWS * pool_row, eviction_policy=EVICTION)
            if REPLAY:
                state = _fold(state, scratch + _ACCEPTED * PART, count.to(tl.int32), rows, columns, PART, D)
                _keep(here + home * pool_slot, state)
            for step in range(length if REPLAY or MOST > 1 else 1):
                staged = scratch + step * D
                k = key if STEPS == 1 else tl.load(staged + _KEY * PART + columns)
                q = query if STEPS == 1 else tl.load(staged + _QUERY * PART + columns)
                alpha = decay if STEPS == 1 else tl.load(staged + _DECAY * PART + columns)
                strength = tl.sum(tl.where(tl.arange(0, STEPS) == step, strengths, 0.0), 0)
                target = home if REPLAY or MOST == 1 else tl.load(slots + step * slots_step).to(tl.int64)
                v = tl.load(staged + _VALUE * PART + rows)
                state, update, output = _token(state, k, q, alpha, v, strength)
                if REPLAY:
                    tl.store(own_records + _RECORD_UPDATE * record_part + step * D + rows, update)
                elif holds(target, pool_slots, null_slot):
                    _keep(here + target * pool_slot, state)
                tl.store(staged + _OUTPUT * PART + rows, output)
        tl.debug_barrier()

        y = tl.load(page + _OUTPUT * PART, real, other=0.0)
        factor = inverse_root(tl.sum(y * y, 1) / D + epsilon)
        y *= factor[:, None] * gamma * sigmoid(output_gate.to(tl.float32))
        tl.store(out + token * WIDTH + head * D + channels, rounded(y, out.dtype.element_ty), real)
    zero_unused(out + head * D + tl.arange(0, D), sequence, sequences, start, end, tokens, live, WIDTH)


def kda_decode_unsupported_reason(head_dim: int, steps: int, **conv: Any) -> str | None:
    if head_dim != 128 or steps > 16:
        return f"D is {head_dim} with {steps} steps, and it takes 128 with up to 16"
    return causal_conv1d_unsupported_reason(**conv)


@layer_by_layer
def kda_decode(step: DecodeStep, pool: StatePool, out: Tensor) -> None:
    slots, gate, records, settings = pool.slots, step.gate, step.records, settings_for(out.device)
    assert slots is not None
    (tokens, heads, dim), sequences, taps = out.shape, slots.shape[0], step.conv_weight.shape[0]
    steps = triton.next_power_of_2(step.steps)
    inputs = (
        *strided(step.qkv, 1), *strided(gate.x[0], 2), *strided(step.beta, 2), *strided(step.output_gate, 2),
        *map(dense, (step.conv_weight, step.norm_weight, gate.A_log, gate.dt_bias)), gate.lower_bound,
        step.epsilon, out,
    )  # fmt: skip
    pools = (
        step.conv_pool, *step.conv_pool.stride(), *strided(records, 3),
        0 if records is None else records.shape[0],
    )  # fmt: skip
    batch = (
        slots, slots.stride(0), slots.stride(1) if slots.dim() == 2 else 0, dense(step.accepted),
        dense(step.cu_seqlens), sequences, tokens,
    )  # fmt: skip
    shape = dict(HEADS=heads, TAPS=taps, OFFSETS=padded(sequences), MOST=step.steps)
    if settings.hopper and records is not None and gate.form == GateForm.BOUNDED and describable(pool.states):
        from vllm_ascend_k3.ops.kda.triton.replay import described, replay  # triton-ascend lacks Gluon.

        run(
            replay, (sequences * heads,), out.device, *inputs, *pools, described(pool.states), pool.null_slot,
            *batch, STEPS=max(steps, 8), **shape, num_warps=4,
        )  # fmt: skip
        return
    parts = _ACCEPTED.value + (0 if records is None else 3)
    scratch = step.norm_weight.new_empty(sequences, heads, parts, steps, dim)
    if steps == 1:
        tuning = dict(settings.decode, STRIPS=1, EVICTION=settings.eviction)
    else:
        tuning = dict(settings.verify if records is None else settings.replay, EVICTION="")
    run(
        decode, (sequences * heads,), out.device, *inputs, scratch, *pools, *pool_arguments(pool), *batch,
        GATE=gate.form.value, D=dim, STEPS=steps, KEPT=triton.next_power_of_2(taps - 2 + step.steps),
        PARTS=parts, **shape, **tuning,
    )  # fmt: skip
