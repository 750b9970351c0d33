"""The fused decode's replay form on Hopper, in Gluon. A program is one head of one sequence, on four warps.

Replay keeps no state between its tokens, so all of them can act at once. Let G be the decay from the start of
the step. K and Q are the new keys and queries times G, and Kend the accepted keys, decayed to their end:

    S = S * decay + U^T Kend                                        the accepted records
    Akk = K (k / G)^T      Aqk = Q (k / G)^T                        how the new tokens act on each other
    u_t = beta_t (v_t - S K_t - sum over j < t of Akk[t, j] u_j)    their updates
    o_t = S Q_t + sum over j <= t of Aqk[t, j] u_j                  and their outputs

The gate must be bounded, so that 1 / G stays below e^80. Each product takes its factors in two parts, which
keeps 16 bits of them. All that does not need the state is done while the state is on its way.

A tile *by channel*, [D, STEPS], gives each thread one channel of all tokens, so steps in time need no
exchange. A tile *by token* gives each token some lanes of a warp, for sums over channels. In shared memory:

    blocks     2 of [D, 64]         the state, on its way in and out
    updates    [D, 2 STEPS]         both parts of U
    ends       2 of [D, 2 STEPS]    one part of Kend each, twice
    probes     [D, 4 STEPS]         both parts of K and of Q
    sources    [D, 2 STEPS]         both parts of k / G, until `mixes` is made
    mixes      [STEPS, 2 STEPS]     Akk and Aqk

That is 89 KiB with 8 steps and 113 KiB with 16, so a multiprocessor holds two programs.
"""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared
from triton.experimental.gluon.language import tensor
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    mma_v2,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from vllm_ascend_k3.ops.kda.triton.activations import BOUNDED, L2_NORM_EPSILON, gate_weights, log2_decay
from vllm_ascend_k3.ops.triton.gluon import held_as, indices, left_factor
from vllm_ascend_k3.ops.triton.numbers import LOG2_E, inverse_root, split
from vllm_ascend_k3.ops.triton.sequences import bounds_among, holds

_D, _COLUMNS = gl.constexpr(128), gl.constexpr(64)
_BY_CHANNEL = gl.constexpr(gl.BlockedLayout([1, 1], [32, 1], [4, 1], [0, 1]))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


def described(states: Tensor) -> TensorDescriptor:
    """A descriptor for one block of a state's columns."""
    layout = gl.NVMMASharedLayout(128, 8 * states.itemsize, rank=4)
    return TensorDescriptor.from_tensor(states, [1, 1, _D.value, _COLUMNS.value], layout)


@gluon.jit
def _column(x: tensor, column: gl.constexpr) -> tensor:
    """Of a tile by channel. As a sum of integers, it compiles to nothing."""
    _, columns = indices(_D, x.shape[1], _BY_CHANNEL)
    bits = gl.where(columns == column, x.to(gl.int32, bitcast=True), 0)
    return gl.sum(bits, 1).to(gl.float32, bitcast=True)[:, None]


@gluon.jit
def _sigmoid(x: tensor) -> tensor:
    root = gl.rsqrt(1 + gl.exp2(x.to(gl.float32) * -LOG2_E))  # squared, it is cheaper than a division
    return root * root


@gluon.jit
def _product(a: tensor, b: tensor) -> tensor:
    return a * b


@gluon.jit
def _fetch(pool: tensor_descriptor, slot: tensor, head: tensor) -> gl.tuple:
    """Starts the copy of a state. Each block has a buffer, and a barrier that says when that is full."""
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, pool.dtype.primitive_bitwidth)
    blocks: gl.tuple = ()
    for _ in gl.static_range(_D // _COLUMNS):
        loaded = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
        mbarrier.init(loaded, 1)
        blocks += ((gl.allocate_shared_memory(pool.dtype, [_D, _COLUMNS], SWIZZLED), loaded),)
    for block in gl.static_range(len(blocks)):
        buffer, loaded = blocks[block]
        mbarrier.expect(loaded, pool.block_type.nbytes)
        tma.async_copy_global_to_shared(pool, [slot, head, 0, block * _COLUMNS], loaded, buffer)
    return blocks


@gluon.jit
def _load_inputs(
    x: tensor, x_token: tensor, length: tensor, conv_state: tensor, conv_row: tensor, weight: tensor,
    STEPS: gl.constexpr, TAPS: gl.constexpr, CHANNELS: gl.constexpr,
) -> tuple:  # fmt: skip
    """The inputs of a convolution from the oldest on, and its taps."""
    inputs: gl.tuple = ()
    taps: gl.tuple = ()
    for row in gl.static_range(TAPS - 1):
        inputs += (gl.load(conv_state + row * conv_row),)
    for step in gl.static_range(STEPS):
        inputs += (gl.load(x + step * x_token, step < length, other=0.0),)
    for tap in gl.static_range(TAPS):
        taps += (gl.load(weight + tap * CHANNELS),)
    return inputs, taps


@gluon.jit
def _convolve(
    loaded: gl.tuple, length: tensor, conv_state: tensor, conv_row: tensor, STEPS: gl.constexpr
) -> tensor:
    """With its SiLU. The first token is always accepted, so the conv state moves up by it."""
    inputs, taps = loaded
    REACH: gl.constexpr = len(taps) - 1
    for row in gl.static_range(REACH):
        kept = gl.where(length > 0, inputs[row + 1].to(gl.float32), inputs[row])
        gl.store(conv_state + row * conv_row, kept)
    for step in gl.static_range(1, STEPS):
        gl.store(conv_state + (REACH + step - 1) * conv_row, inputs[REACH + step], step < length)
    _, steps = indices(_D, STEPS, _BY_CHANNEL)
    y = gl.zeros([_D, STEPS], gl.float32, _BY_CHANNEL)
    for step in gl.static_range(STEPS):
        total = inputs[step] * taps[0]
        for tap in gl.static_range(1, REACH + 1):
            total += inputs[step + tap] * taps[tap]
        y = gl.where(steps == step, total * _sigmoid(total), y)
    return y


@gluon.jit
def _shared(x: tensor) -> Shared:
    return gl.allocate_shared_memory(x.dtype, x.shape, _PLAIN, x)


@gluon.jit
def _inverse_norms(x: tensor, BY_TOKEN: gl.constexpr) -> tensor:
    """Of the columns of a tile by channel."""
    rows = _shared(x.permute(1, 0)).load(BY_TOKEN)
    inverses = inverse_root(gl.sum(rows * rows, 1) + L2_NORM_EPSILON)
    return _shared(inverses[:, None].permute(1, 0)).load(_BY_CHANNEL)


@gluon.jit
def _in_loaded_order(x: tensor) -> tensor:
    """The channels of a tile by channel, in the order that `_fold_and_read` gives the state's columns."""
    return x.reshape(_D // 8, 2, 4, x.shape[1]).permute(0, 2, 1, 3).reshape(_D, x.shape[1])


@gluon.jit
def _pairs(a: tensor, b: tensor) -> tensor:
    """Their columns in turn."""
    return gl.join(a, b).reshape(_D, 2 * a.shape[1])


@gluon.jit
def _operand(x: tensor) -> Shared:
    return gl.allocate_shared_memory(x.dtype, x.shape, gl.NVMMASharedLayout(2 * x.shape[1], 16), x)


@gluon.jit
def _mixes(sources: Shared, probes: Shared) -> Shared:
    """Row j has Akk[t, j] beside Aqk[t, j], for each t. So few rows need no warpgroup."""
    PAIRS: gl.constexpr = sources.shape[1]
    MIXES: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [1, 4], [16, 8])
    left = sources.permute([1, 0]).load(gl.DotOperandLayout(0, MIXES, 2))
    right = probes.load(gl.DotOperandLayout(1, MIXES, 2))
    parts = mma_v2(left, right, gl.zeros([PAIRS, 2 * PAIRS], gl.float32, MIXES))
    return _shared(gl.sum(gl.sum(parts.reshape(2, PAIRS // 2, PAIRS, 2), 3), 0))


@gluon.jit
def _fold_and_read(
    pool: tensor_descriptor, slot: tensor, head: tensor, blocks: gl.tuple, changes: tensor, decay: Shared,
    updates: Shared, ends: gl.tuple, probes: Shared,
) -> tensor:  # fmt: skip
    """Folds the records into the state, block by block, and returns S K^T beside S Q^T."""
    PAIRS: gl.constexpr = updates.shape[1]
    STATE: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _COLUMNS, 16])
    # A thread takes every fourth column, since pairs of neighbours would meet in the memory's banks.
    LOADED: gl.constexpr = gl.DotOperandLayout(0, STATE, 1)
    READS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 2 * PAIRS, 16])
    reads = gl.zeros([_D, 2 * PAIRS], gl.float32, READS)
    for first in gl.static_range(0, _D, _COLUMNS):
        buffer, loaded = blocks[first // _COLUMNS]
        mbarrier.wait(loaded, 0)
        state = buffer.load(LOADED).to(gl.float32).reshape(_D, _COLUMNS // 8, 2, 4).permute(0, 1, 3, 2)
        state = held_as(state.reshape(_D, _COLUMNS), STATE)
        state *= decay.slice(first, _COLUMNS, 1).load(STATE)
        state = warpgroup_mma(updates, ends[1].slice(first, _COLUMNS).permute([1, 0]), state, is_async=True)
        state = warpgroup_mma(updates, ends[0].slice(first, _COLUMNS).permute([1, 0]), state, is_async=True)
        state = warpgroup_mma_wait(0, [state])
        stored = state.to(pool.dtype).reshape(_D, _COLUMNS // 8, 4, 2).permute(0, 1, 3, 2)
        buffer.store(stored.reshape(_D, _COLUMNS))
        high, low = split(left_factor(state, READS), gl.bfloat16)
        reads = warpgroup_mma(low, probes.slice(first, _COLUMNS), reads, is_async=True)
        reads = warpgroup_mma(high, probes.slice(first, _COLUMNS), reads, is_async=True)
        fence_async_shared()
        tl.debug_barrier()
        if changes:
            tma.async_copy_shared_to_global(pool, [slot, head, 0, first], buffer)
        reads, _, _, _ = warpgroup_mma_wait(0, [reads, high, low, probes])
    reads = gl.sum(reads.reshape(_D, PAIRS, 2), 2)
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(4, 32 // PAIRS, PAIRS // 4, [1, 0])
    return gl.allocate_shared_memory(gl.float32, [_D, PAIRS], SWIZZLED, reads).load(_BY_CHANNEL)


@gluon.jit
def _solve(reads: tensor, value: tensor, mixes: Shared, strength: tensor) -> tuple:
    """U and O. Each update in turn adds to the reads of the later tokens, and to its own token's output."""
    _, places = indices(_D, reads.shape[1], _BY_CHANNEL)
    for step in gl.static_range(value.shape[1]):
        mix = mixes.slice(step, 1).load(_BY_CHANNEL)
        update = _column(strength, step) * (_column(value, step) - _column(reads, 2 * step))
        reads = gl.where(places > 2 * step, reads + mix * update, gl.where(places == 2 * step, update, reads))
    return gl.split(reads.reshape(_D, value.shape[1], 2))


@gluon.jit(do_not_specialize=["beta", "record_slots", "slots", "accepted", "offsets", "sequences", "tokens"])
def replay(
    qkv: tensor, QKV_TOKEN: gl.constexpr, g: tensor, G_TOKEN: gl.constexpr, g_head: tensor,
    beta: tensor, beta_token: tensor, beta_head: tensor, z: tensor, z_token: tensor, z_head: tensor,
    conv_weight: tensor, norm_weight: tensor, A_log: tensor, dt_bias: tensor, lower_bound: tensor,
    epsilon: tensor, out: tensor,
    conv_pool: tensor, conv_slot: tensor, CONV_ROW: gl.constexpr, CONV_CHANNEL: gl.constexpr,
    records: tensor, record_slot: tensor, record_head: tensor, RECORD_PART: gl.constexpr,
    record_slots: tensor, pool: tensor_descriptor, null_slot: tensor, slots: tensor, slots_sequence: tensor,
    slots_step: tensor, accepted: tensor, offsets: tensor, sequences: tensor, tokens: tensor,
    HEADS: gl.constexpr, TAPS: gl.constexpr, OFFSETS: gl.constexpr, MOST: gl.constexpr, STEPS: gl.constexpr,
) -> None:  # fmt: skip
    """A sequence has at most MOST tokens, and STEPS is 8 or 16."""
    WIDTH: gl.constexpr = HEADS * _D
    BY_TOKEN: gl.constexpr = gl.BlockedLayout([1, 4], [STEPS // 4, 128 // STEPS], [4, 1], [1, 0])
    channel, steps = indices(_D, STEPS, _BY_CHANNEL)
    token, channels = indices(STEPS, _D, BY_TOKEN)
    sequence, head = gl.program_id(0) // HEADS, (gl.program_id(0) % HEADS).to(gl.int64)
    slots += sequence.to(gl.int64) * slots_sequence
    home, record_home = gl.load(slots).to(gl.int64), gl.load(slots + slots_step).to(gl.int64)
    count = gl.to_tensor(0) if accepted is None else gl.load(accepted + sequence)
    index = gl.arange(0, OFFSETS, gl.BlockedLayout([1], [32], [4], [0]))
    start, end = bounds_among(offsets, sequence, tokens, index)
    length = end - start
    # Constant strides spare most loads their arithmetic. Their multiples may need 64 bits.
    qkv_token, g_token = gl.cast(QKV_TOKEN, gl.int64), gl.cast(G_TOKEN, gl.int64)
    conv_row, conv_channel = gl.cast(CONV_ROW, gl.int64), gl.cast(CONV_CHANNEL, gl.int64)
    record_part, apart = gl.cast(RECORD_PART, gl.int64), conv_channel * WIDTH
    live = (count >= 0) & (count <= MOST) & (length <= MOST)
    live &= holds(home, pool.shape[0], null_slot) & holds(record_home, record_slots, -1)

    if live & ((length > 0) | (count > 0)):
        # 1. All loads start. The state is needed last, so it queues behind the others.
        taken, row, real = count.to(gl.int32), (start + token).to(gl.int64), token < length
        records += record_home * record_slot + head * record_head
        record = records + (steps * _D + channel)
        old_key = gl.load(record, steps < taken, other=0.0)
        old_update = gl.load(record + record_part, steps < taken, other=0.0)
        old_decay = gl.load(record + 2 * record_part, steps < taken, other=1.0)
        gate = gl.load(g + start * g_token + head * g_head + channel + steps * g_token, steps < length, 0.0)
        log_rate, bias = gate_weights(A_log, dt_bias, head, channel, _D)
        strength = gl.load(beta + row * beta_token + head * beta_head, real, other=0.0)
        x, taps = qkv + start * qkv_token + head * _D + channel, conv_weight + head * _D + channel
        conv_state = conv_pool + home * conv_slot + (head * _D + channel) * conv_channel
        old = conv_state + gl.maximum(taken - 1, 0) * conv_row
        inputs: gl.tuple = ()
        for part in gl.static_range(3):
            inputs += (
                _load_inputs(
                    x + part * WIDTH, qkv_token, length, old + part * apart, conv_row, taps + part * WIDTH,
                    STEPS, TAPS, 3 * WIDTH,
                ),
            )  # fmt: skip
        output_gate = gl.load(z + row * z_token + head * z_head + channels, real, other=0.0)
        gamma = gl.load(norm_weight + channels)
        blocks = _fetch(pool, home.to(gl.int32), head.to(gl.int32))

        # 2. The records become operands.
        total = gl.full([_D, 1], 1.0, gl.float32, _BY_CHANNEL)
        for step in gl.static_range(STEPS - 1, -1, -1):
            old_key = gl.where(steps == step, old_key * total, old_key)
            total *= _column(old_decay, step)
        total = _shared(_in_loaded_order(total).permute(1, 0))
        high, low = split(old_update, gl.bfloat16)
        updates = _operand(_pairs(high, low))
        high, low = split(_in_loaded_order(old_key), gl.bfloat16)
        ends = _operand(_pairs(high, high)), _operand(_pairs(low, low))

        # 3. The tokens are convolved, activated and normalised.
        query = _convolve(inputs[0], length, conv_state, conv_row, STEPS)
        key = _convolve(inputs[1], length, conv_state + apart, conv_row, STEPS)
        value = _convolve(inputs[2], length, conv_state + 2 * apart, conv_row, STEPS)
        decay = gl.exp2(log2_decay(gate, log_rate, bias, lower_bound, BOUNDED))
        strength = _shared(_sigmoid(strength).permute(1, 0))
        both = held_as(_pairs(key, query), _BY_CHANNEL)
        both *= _inverse_norms(both, BY_TOKEN)
        key, query = gl.split(both.reshape(_D, STEPS, 2))
        key, query = held_as(key, _BY_CHANNEL), held_as(query, _BY_CHANNEL)
        gl.store(record, key, steps < length)
        gl.store(record + 2 * record_part, decay, steps < length)

        # 4. They become operands too, and meet each other.
        decay = gl.associative_scan(decay, 1, _product)
        high, low = split(_in_loaded_order(_pairs(key * decay, query * (decay * _D**-0.5))), gl.bfloat16)
        probes = _operand(_pairs(high, low))
        high, low = split(_in_loaded_order(key / decay), gl.bfloat16)
        sources = _operand(gl.join(high, low).permute(0, 2, 1).reshape(_D, 2 * STEPS))
        fence_async_shared()
        tl.debug_barrier()
        mixes = _mixes(sources, probes)

        # 5. The state passes through.
        reads = _fold_and_read(
            pool, home.to(gl.int32), head.to(gl.int32), blocks, count > 0, total, updates, ends, probes
        )

        # 6. The updates, and the normalised outputs.
        update, y = _solve(reads, value, mixes, strength.load(_BY_CHANNEL))
        gl.store(record + record_part, held_as(update, _BY_CHANNEL), steps < length)
        y = gl.convert_layout(y.permute(1, 0), BY_TOKEN)
        y *= inverse_root(gl.sum(y * y, 1) / _D + epsilon)[:, None] * gamma * _sigmoid(output_gate)
        gl.store(out + row * WIDTH + head * _D + channels, y, real)
        tma.store_wait(0)
        for block in gl.static_range(len(blocks)):
            mbarrier.invalidate(blocks[block][1])
            # Or the compiler would reuse the buffer while its store still reads it. No public call does this.
            blocks[block][0]._keep_alive()

    # As in `zero_unused`.
    for unused in range(gl.where(sequence == 0, start, 0)):
        gl.store(out + gl.cast(unused, gl.int64) * WIDTH + head * _D + channel, 0.0)
    for unused in range(gl.where(live, end, start), gl.where(sequence == sequences - 1, tokens, end)):
        gl.store(out + gl.cast(unused, gl.int64) * WIDTH + head * _D + channel, 0.0)
