"""The delta rule token by token. A program keeps ROWS rows of one head's state [V, K] in float32."""

import triton
import triton.language as tl
from triton.language import tensor

from vllm_ascend_k3.ops.kda.triton.activations import (
    L2_NORM_EPSILON,
    gate_weights,
    log2_decay,
    write_strength,
)
from vllm_ascend_k3.ops.triton.numbers import inverse_root, rounded
from vllm_ascend_k3.ops.triton.sequences import bounds, holds, zero_unused


@triton.jit
def _slot(row: tensor, stride: tensor, step: tensor, steps: tensor) -> tensor:
    return tl.load(row + step * stride, (step >= 0) & (step < steps), other=-1).to(tl.int64)


@triton.jit(
    do_not_specialize=[
        "beta",
        "pool_slots",
        "slots",
        "slots_sequence",
        "steps",
        "accepted",
        "offsets",
        "sequences",
        "tokens",
    ]
)
def recur(
    q: tensor, q_token: tensor, q_head: tensor, k: tensor, k_token: tensor, k_head: tensor, g: tensor,
    g_token: tensor, g_head: tensor, beta: tensor, beta_token: tensor, beta_head: tensor,
    A_log: tensor, dt_bias: tensor, lower_bound: tensor, scale: tensor, beta_scale: tensor,
    v: tensor, v_token: tensor, v_head: tensor, out: tensor,
    pool: tensor, pool_slot: tensor, pool_head: tensor, pool_row: tl.constexpr, pool_slots: tensor,
    null_slot: tensor,
    slots: tensor, slots_sequence: tensor, slots_step: tensor, steps: tensor, accepted: tensor,
    offsets: tensor, sequences: tensor, tokens: tensor,
    GATE: tl.constexpr, L2_NORM: tl.constexpr, BETA_SIGMOID: tl.constexpr, GROUP: tl.constexpr,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, OFFSETS: tl.constexpr,
    SLOT_PER_TOKEN: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    sequence = program // (V // ROWS * HEADS)
    head = (program // (V // ROWS) % HEADS).to(tl.int64)
    first_row = program % (V // ROWS) * ROWS
    rows = first_row + tl.arange(0, ROWS)
    channels = tl.arange(0, K)

    last = 0 if accepted is None else tl.load(accepted + sequence).to(tl.int64) - 1
    # In a plain decode, sequence n is token n. So its slot can be fetched without waiting for the offsets.
    row = slots + sequence.to(tl.int64) * slots_sequence
    slot = _slot(row, slots_step, last, steps - sequence if SLOT_PER_TOKEN else steps)
    start, end = bounds(offsets, sequence, tokens, OFFSETS)
    if SLOT_PER_TOKEN:
        row, steps = slots + start.to(tl.int64) * slots_step, end - start
        if (start != sequence) | (last >= steps):
            slot = _slot(row, slots_step, last, steps)
    live = holds(slot, pool_slots, null_slot)

    out += head * V + rows
    if live & (start < end):
        block = pool + (head * pool_head + first_row.to(tl.int64) * pool_row)
        tile = tl.arange(0, ROWS).to(tl.int64)[:, None] * pool_row + channels[None, :]
        state = tl.load(block + slot * pool_slot + tile).to(tl.float32)
        for step in range(end - start):
            token = start.to(tl.int64) + step
            query = tl.load(q + token * q_token + head // GROUP * q_head + channels).to(tl.float32)
            key = tl.load(k + token * k_token + head // GROUP * k_head + channels).to(tl.float32)
            value = tl.load(v + token * v_token + head * v_head + rows).to(tl.float32)
            gate = tl.load(g + token * g_token + head * g_head + channels)
            strength = tl.load(beta + token * beta_token + head * beta_head)
            target = _slot(row, slots_step, token - start, steps)
            if L2_NORM:
                query *= inverse_root(tl.sum(query * query, 0) + L2_NORM_EPSILON)
                key *= inverse_root(tl.sum(key * key, 0) + L2_NORM_EPSILON)

            log_rate, bias = gate_weights(A_log, dt_bias, head, channels, K)
            state *= tl.exp2(log2_decay(gate, log_rate, bias, lower_bound, GATE))[None, :]
            error = value - tl.sum(state * key[None, :], 1)
            state += (write_strength(strength, beta_scale, BETA_SIGMOID) * error)[:, None] * key[None, :]
            if holds(target, pool_slots, null_slot):
                tl.store(block + target * pool_slot + tile, rounded(state, pool.dtype.element_ty))
            result = scale * tl.sum(state * query[None, :], 1)
            tl.store(out + token * (HEADS * V), rounded(result, tl.bfloat16))
    zero_unused(out, sequence, sequences, start, end, tokens, live, HEADS * V)
