"""Prefill in one kernel, for a Hopper GPU and the bounded gate. It needs no workspace for the chunks.

A program fills a multiprocessor, and runs one head of each task that `plan` gives it. Two warpgroups prepare
its chunks in turn. They pass them through a ring in shared memory to two more, which hold the state:

    prepare, even chunks    |    0    |    2    |    4    |
    prepare, odd chunks          |    1    |    3    |    5    |
    scan                              | 0 || 1 || 2 || 3 || 4 || 5 |

Queries and keys have unit length inside. With their lengths l and m, let a = beta m, b = beta m^2 and
c = scale l. Q and K are decayed from the start of the chunk, Kend to its end. K and the scores Akk
have the factor -b:

    prepare     X = (I - Akk)^-1     P = Aqk X
    scan        R = a V + K S^T      O = c (Q S^T + P R)      U = X R      S = S * decay + U^T Kend

X, U and Kend each have two bfloat16 parts, or their rounding would add up in the state where keys repeat.

    shared memory                                                              KiB
    a stage of the ring     Q, K, V, Kend twice, X and P twice, decay, a, c    3 x 49
    a preparing warpgroup   the inputs q, k and g, the scores, three factors   2 x 28
    the rest                the output on its way, an identity and a mask      16

In registers, a tile has a column for each token. A short chunk starts with tokens that change nothing.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared
from triton.experimental.gluon.language import tensor
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from vllm_ascend_k3.ops.kda.triton import plan
from vllm_ascend_k3.ops.kda.triton.activations import BOUNDED, unit_length, write_strength
from vllm_ascend_k3.ops.triton.gluon import (
    WARP,
    bits,
    by_column,
    dot_t,
    halves,
    held_as,
    indices,
    left_factor,
    masked,
    prefetch,
    reciprocal,
    shared,
    side_by_side,
    transposed,
    widened,
)
from vllm_ascend_k3.ops.triton.numbers import LOG2_E, split

_K, _CHUNK, _HALF, _STAGES = map(gl.constexpr, (128, 32, 16, 3))
_TILE_BYTES = gl.constexpr(2 * 32 * 128)
# Log decays are summed by products in float16. Times this, the slowest keep their digits.
_LOG_SCALE = gl.constexpr(256.0)
# A chunk decays by 2^-231 at most. Times 2^_SHIFT, every decay and its inverse fit in bfloat16.
_SHIFT = gl.constexpr(115)

# Layouts of the preparing warpgroups, of the scanning pair, and of shared memory.
_TOKENS = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [0, 1]))
_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 32, 16]))
_STATE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 128, 16]))
_VALUES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 32, 16]))
_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [8, 1], [1, 0]))
_LINES = gl.constexpr(gl.BlockedLayout([1, 4], [16, 2], [8, 1], [1, 0]))
_BOX = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=4))
_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# Four of a thread's columns of the state lie side by side.
_CHANNELS = gl.constexpr(gl.SharedLinearLayout([[1], [8], [2], [4], [16], [32], [64]]))


class _Ring(NamedTuple):
    q: Shared
    k: Shared
    v: Shared
    end_high: Shared
    end_low: Shared
    mix_high: Shared  # X above P
    mix_low: Shared
    decay: Shared
    a: Shared
    c: Shared
    full: Shared
    empty: Shared


class _Inputs(NamedTuple):
    q: Shared
    k: Shared
    g: Shared
    arrived: Shared
    # The two factors of the scores overwrite the inputs: K above Q, and the keys with their decay undone.
    decayed: Shared
    undone: Shared


def chunks_of(x: Tensor) -> TensorDescriptor:
    """Describes [T, H, K] as [first token, head, row, K]. Rows before the first then arrive as zeros."""
    tokens, heads, width = x.shape
    shape, box = [tokens, heads, _CHUNK.value, width], [1, 1, _CHUNK.value, width]
    return TensorDescriptor(x, shape, [x.stride(0), x.stride(1), x.stride(0), 1], box, _BOX.value)


@gluon.jit
def _share(cuts: tensor) -> tuple:
    """The share's lowest task, and the one above its highest."""
    stop = gl.load(cuts + plan.CUT + plan.TASK) + (gl.load(cuts + plan.CUT + plan.DONE) > 0).to(gl.int32)
    return gl.load(cuts + plan.TASK), stop


@gluon.jit
def _head(task: tensor, HEADS: gl.constexpr, TASKS: gl.constexpr) -> tensor:
    """This program's, among the task's heads."""
    return task % TASKS * (HEADS // TASKS) + gl.program_id(0) % (HEADS // TASKS)


@gluon.jit
def _piece(entries: tensor, cuts: tensor, task: tensor, TASKS: gl.constexpr) -> tuple:
    """The bounds of the task's tokens in this share, and whether it has any before and after them."""
    entry = entries + task // TASKS * plan.ENTRY
    start, end = gl.load(entry + plan.START), gl.load(entry + plan.END)
    before = gl.where(task == gl.load(cuts + plan.TASK), gl.load(cuts + plan.DONE), 0)
    unfinished = task == gl.load(cuts + plan.CUT + plan.TASK)
    end = gl.where(unfinished, start + gl.load(cuts + plan.CUT + plan.DONE), end)
    return start + before, end, before > 0, unfinished


@gluon.jit
def _seek(
    entries: tensor, cuts: tensor, lowest: tensor, task: tensor, first: tensor, end: tensor,
    TASKS: gl.constexpr,
) -> tuple:  # fmt: skip
    """Moves a chunk that lies past its task's end into the following tasks, if the share has any."""
    while (first >= end) & (task > lowest):
        task -= 1
        beyond = (first - end) // _CHUNK * _CHUNK
        first, end, _continued, _unfinished = _piece(entries, cuts, task, TASKS)
        first += beyond
    return task, first, end


@gluon.jit
def _fetch(tile: Shared, source: tensor, arrived: Shared, head: tensor, first: tensor, end: tensor) -> None:
    """Starts to copy a chunk from a `chunks_of`. A short one starts at a negative row."""
    # A copy wants the descriptor's four axes, and Gluon has no public call that retypes a buffer.
    box = tile._reinterpret(gl.bfloat16, [1, 1, _CHUNK, _K], _BOX)
    row = gl.minimum(end - first - _CHUNK, 0)
    tma.async_copy_global_to_shared(source, [first, head, row, 0], arrived, box, first < end)


@gluon.jit
def _fetch_inputs(
    inputs: _Inputs, sources: gl.tuple, head: tensor, first: tensor, end: tensor, GROUP: gl.constexpr
) -> tuple:
    """Starts the copies of q, k and g, and returns beta and the gate's weights."""
    q, k, g, beta, beta_token, beta_head, A_log, dt_bias = sources
    _fetch(inputs.q, q, inputs.arrived, head // GROUP, first, end)
    _fetch(inputs.k, k, inputs.arrived, head // GROUP, first, end)
    _fetch(inputs.g, g, inputs.arrived, head, first, end)
    tokens = gl.minimum(first, end - _CHUNK) + gl.arange(0, _CHUNK, gl.SliceLayout(1, _TOKENS))
    beta = gl.load(beta + tokens.to(gl.int64) * beta_token + head.to(gl.int64) * beta_head, tokens >= first)
    return (
        beta,
        gl.load(A_log + head),
        gl.load(dt_bias + head * _K + gl.arange(0, _K, gl.SliceLayout(1, WARP))),
    )


@gluon.jit
def _get(tile: Shared, FIRST: gl.constexpr) -> tensor:
    return widened(tile.slice(FIRST, _HALF).permute((1, 0)).load(WARP))


@gluon.jit
def _put(tile: Shared, FIRST: gl.constexpr, x: tensor) -> None:
    tile.slice(FIRST, _HALF).permute((1, 0)).store(x.to(gl.bfloat16))


@gluon.jit
def _norm(tile: Shared, L2_NORM: gl.constexpr) -> tuple:
    """Each token's factor to unit length, and the length that it should have."""
    x = widened(tile.load(_TOKENS))
    factor, rest = unit_length(gl.sum(x * x, 1), L2_NORM)
    return factor, rest if L2_NORM else 1 / factor


@gluon.jit
def _gate(
    g: Shared, rate: tensor, bias: tensor, unit: tensor, padding: tensor, FIRST: gl.constexpr
) -> tensor:
    """-log2 of the decay, times _LOG_SCALE. That is the sigmoid divided by `unit`, or 0 in the padding."""
    _, tokens = indices(_K, _HALF, WARP)
    e = gl.exp2(_get(g, FIRST) * rate + (rate * bias)[:, None])
    return reciprocal(e * unit + gl.where(tokens >= padding - FIRST, unit, float("inf"))).to(gl.float16)


@gluon.jit
def _log2_decay(gate: tensor) -> tensor:
    total = dot_t(gate, gl.full([1, _HALF], -1 / _LOG_SCALE, gl.float16, WARP))
    return held_as(total.reshape(_K), gl.SliceLayout(1, WARP))


@gluon.jit
def _operands(
    inputs: _Inputs, factors: gl.tuple, ring: _Ring, stage: tensor, gate: tensor, earlier: tensor,
    to_end: tensor, FIRST: gl.constexpr,
) -> None:  # fmt: skip
    """For half of the tokens. `earlier` is the shifted log2 of the decay before them."""
    query_factor, key_factor, weighted_factor = factors
    i, j = indices(_HALF, _HALF, WARP)
    spans = gl.where(j <= i, -1 / _LOG_SCALE, 0.0).to(gl.float16)
    decay = gl.exp2(dot_t(gate, spans, gl.broadcast(earlier[:, None], gate)[0]))
    key = _get(inputs.k, FIRST)
    undone = key * by_column(key_factor.slice(FIRST, _HALF), WARP) * reciprocal(decay)
    _put(inputs.undone, FIRST, undone)
    high, low = split(undone * to_end[:, None], gl.bfloat16)
    _put(ring.end_high.index(stage), FIRST, high)
    _put(ring.end_low.index(stage), FIRST, low)
    # By its bits, since Triton rounds so small a bfloat16 constant to zero.
    unshift = gl.full([], (127 - _SHIFT) << 7, gl.int16).to(gl.bfloat16, bitcast=True)
    key = (key * by_column(weighted_factor.slice(FIRST, _HALF), WARP) * decay).to(gl.bfloat16)
    _put(ring.k.index(stage), FIRST, key * unshift)
    query = _get(inputs.q, FIRST) * by_column(query_factor.slice(FIRST, _HALF), WARP) * decay
    query = query.to(gl.bfloat16)
    _put(ring.q.index(stage), FIRST, query * unshift)
    both = side_by_side(key, query).reshape(_K, 2, _HALF).permute(1, 2, 0)
    inputs.decayed.reshape([2, _CHUNK, _K]).slice(FIRST, _HALF, 1).store(both)


@gluon.jit
def _inverse_t(block: Shared, identity: tensor) -> tensor:
    """(I - block)^-T, by substitution in blocks that double. Powers of `block` explode where keys repeat."""
    i, j = indices(_HALF, _HALF, WARP)
    x = identity + masked(block.load(WARP), bits((i ^ j == 1) & (i > j)))
    block_t = block.permute((1, 0)).load(WARP)
    for level in gl.static_range(1, 4):
        corners_t = masked(block_t, bits(((i ^ j) >> level == 1) & (i < j)))
        x = dot_t(dot_t(x, corners_t, DTYPE=gl.float16), transposed(x), x)
    return transposed(x)


@gluon.jit
def _solve(akk: Shared, scores: tensor, identity: Shared, causal: Shared) -> tensor:
    """X above P, which is the identity above Aqk, times X. `akk` has its left half above its right half."""
    corner = identity.slice(0, _HALF).slice(0, _HALF, 1).load(WARP)
    x0_t, x1_t = _inverse_t(akk.slice(0, _HALF), corner), _inverse_t(akk.slice(5 * _HALF, _HALF), corner)
    left, right = halves(identity.load(WARP) + masked(held_as(scores, WARP), causal.load(WARP)), WARP)
    right = dot_t(right, x1_t)
    left = dot_t(right.to(gl.float16), akk.slice(_HALF, _HALF).permute((1, 0)).load(WARP), left)
    return side_by_side(dot_t(left, x0_t), right)


@gluon.jit
def _prepare(
    ring: _Ring, entries: tensor, cuts: tensor, given: gl.tuple,
    PARITY: gl.constexpr, L2_NORM: gl.constexpr, BETA_SIGMOID: gl.constexpr, GROUP: gl.constexpr,
    HEADS: gl.constexpr, TASKS: gl.constexpr,
) -> None:  # fmt: skip
    sources, v, lower_bound, scale, beta_scale, identity, causal = given
    unit = 1 / gl.maximum(lower_bound * (-LOG2_E * _LOG_SCALE), 1e-30)
    qk, g = shared(gl.bfloat16, [2, _CHUNK, _K]), shared(gl.bfloat16, [_CHUNK, _K])
    arrived = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    decayed = qk._reinterpret(gl.bfloat16, [2 * _CHUNK, _K], qk.layout)
    inputs = _Inputs(qk.index(0), qk.index(1), g, arrived, decayed, g)
    akk = shared(gl.float16, [4 * _CHUNK, _HALF])
    factors = (  # of the queries, of the keys, and of the keys with -b
        gl.allocate_shared_memory(gl.float32, [_CHUNK], _VECTOR),
        gl.allocate_shared_memory(gl.float32, [_CHUNK], _VECTOR),
        gl.allocate_shared_memory(gl.float32, [_CHUNK], _VECTOR),
    )
    mbarrier.init(arrived, 1)
    fence_async_shared()

    count = gl.to_tensor(PARITY)
    lowest, task = _share(cuts)
    task, first, end = _seek(entries, cuts, lowest, task, count * _CHUNK, gl.to_tensor(0), TASKS)
    mbarrier.expect(arrived, 3 * _TILE_BYTES)
    beta, log_rate, bias = _fetch_inputs(inputs, sources, _head(task, HEADS, TASKS), first, end, GROUP)
    while first < end:
        stage, padding = count % _STAGES, _CHUNK - (end - first)

        # 1. The norms and the gate.
        mbarrier.wait(arrived, count // 2 % 2)
        query_factor, query_length = _norm(inputs.q, L2_NORM)
        key_factor, key_length = _norm(inputs.k, L2_NORM)
        real = gl.arange(0, _CHUNK, gl.SliceLayout(1, _TOKENS)) >= padding
        a = gl.where(real, write_strength(beta, beta_scale, BETA_SIGMOID), 0.0) * key_length
        rate = gl.exp2(log_rate * LOG2_E) * -LOG2_E
        gate0, gate1 = _gate(g, rate, bias, unit, padding, 0), _gate(g, rate, bias, unit, padding, _HALF)
        factors[0].store(query_factor)
        factors[1].store(key_factor)
        factors[2].store(-key_factor * key_length * a)

        # 2. Into a free stage: a, c, the decay and V.
        mbarrier.wait(ring.empty.index(stage), 1 - count // _STAGES % 2)
        ring.a.index(stage).store(a)
        ring.c.index(stage).store(scale * query_length)
        mbarrier.expect(ring.full.index(stage), _TILE_BYTES)
        early = _log2_decay(gate0)
        whole = early + _log2_decay(gate1)
        ring.decay.index(stage).store(gl.exp2(whole))
        _fetch(ring.v.index(stage), v, ring.full.index(stage), _head(task, HEADS, TASKS), first, end)

        # 3. Q, K, Kend, and the factors of the scores.
        to_end = gl.exp2(whole + _SHIFT)
        _operands(inputs, factors, ring, stage, gate0, gl.full_like(early, 1.0 * _SHIFT), to_end, 0)
        _operands(inputs, factors, ring, stage, gate1, early + _SHIFT, to_end, _HALF)
        fence_async_shared()
        tl.debug_barrier()

        # 4. Akk above Aqk. That frees the inputs' room for the following chunk.
        scores = gl.zeros([2 * _CHUNK, _CHUNK], gl.float32, _SCORES)
        scores = warpgroup_mma(decayed, inputs.undone.permute((1, 0)), scores, use_acc=False, is_async=True)
        mbarrier.expect(arrived, 3 * _TILE_BYTES)
        scores = warpgroup_mma_wait(0, [scores]).to(gl.float16)
        akk.store(scores.reshape(2 * _CHUNK, 2, _HALF).permute(1, 0, 2).reshape(4 * _CHUNK, _HALF))
        tl.debug_barrier()
        task, first, end = _seek(entries, cuts, lowest, task, first + 2 * _CHUNK, end, TASKS)
        beta, log_rate, bias = _fetch_inputs(inputs, sources, _head(task, HEADS, TASKS), first, end, GROUP)

        # 5. X and P.
        high, low = split(_solve(akk, scores, identity, causal), gl.bfloat16)
        ring.mix_high.index(stage).store(high)
        ring.mix_low.index(stage).store(low)
        fence_async_shared()
        tl.debug_barrier()
        mbarrier.arrive(ring.full.index(stage))
        count += 2


@gluon.jit
def _advance(state: tensor, ring: _Ring, count: tensor, result: Shared) -> tensor:
    """Applies the ring's next chunk, and leaves O in `result`."""
    stage, zeros = count % _STAGES, gl.zeros([_K, _CHUNK], gl.float32, _VALUES)
    before = left_factor(state.to(gl.bfloat16), _VALUES)
    mbarrier.wait(ring.full.index(stage), count // _STAGES % 2)

    # 1. R, and what the queries read of the old state.
    r = warpgroup_mma(before, ring.k.index(stage).permute((1, 0)), zeros, use_acc=False, is_async=True)
    o = warpgroup_mma(before, ring.q.index(stage).permute((1, 0)), zeros, use_acc=False, is_async=True)
    r, o = warpgroup_mma_wait(0, [r, o])
    r += widened(ring.v.index(stage).permute((1, 0)).load(_VALUES)) * by_column(ring.a.index(stage), _VALUES)
    r = left_factor(r.to(gl.bfloat16), _VALUES)

    # 2. U and O, while the state decays.
    mix_high, mix_low = ring.mix_high.index(stage), ring.mix_low.index(stage)
    u = warpgroup_mma(r, mix_low.slice(0, _CHUNK).permute((1, 0)), zeros, use_acc=False, is_async=True)
    u = warpgroup_mma(r, mix_high.slice(0, _CHUNK).permute((1, 0)), u, is_async=True)
    o = warpgroup_mma(r, mix_high.slice(_CHUNK, _CHUNK).permute((1, 0)), o, is_async=True)
    state *= by_column(ring.decay.index(stage), _STATE)
    u, o = warpgroup_mma_wait(0, [u, o])

    # 3. The next state, while O leaves.
    high, low = split(u, gl.bfloat16)
    high, low = left_factor(high, _STATE), left_factor(low, _STATE)
    update = warpgroup_mma(high, ring.end_high.index(stage), state, is_async=True)
    update = warpgroup_mma(high, ring.end_low.index(stage), update, is_async=True)
    update = warpgroup_mma(low, ring.end_high.index(stage), update, is_async=True)
    result.permute((1, 0)).store((o * by_column(ring.c.index(stage), _VALUES)).to(gl.bfloat16))
    state = warpgroup_mma_wait(0, [update])
    tl.debug_barrier()
    mbarrier.arrive(ring.empty.index(stage))
    return state


@gluon.jit
def _in_pool(
    states: gl.tuple, slot: tensor, head: tensor, LAYOUT: gl.constexpr, STEP: gl.constexpr = 1
) -> tensor:
    """Every STEP-th entry of a state."""
    pool, pool_slot, pool_head, pool_row = states
    rows, channels = indices(_K, _K // STEP, LAYOUT)
    pool += slot.to(gl.int64) * pool_slot + head.to(gl.int64) * pool_head
    return pool + (rows.to(gl.int64) * pool_row + channels * STEP)


@gluon.jit
def _scan(
    ring: _Ring, entries: tensor, cuts: tensor, states: gl.tuple, handed: tensor, out: tensor,
    HEADS: gl.constexpr, TASKS: gl.constexpr,
) -> None:  # fmt: skip
    DTYPE: gl.constexpr = states[0].dtype.element_ty
    rows, channels = indices(_K, _K, _STATE)
    tokens, columns = indices(_CHUNK, _K, _ROWS)
    result = shared(gl.bfloat16, [_CHUNK, _K])
    lowest, stop = _share(cuts)
    count = 0
    for task in range(stop - 1, lowest - 1, -1):
        entry, head = entries + task // TASKS * plan.ENTRY, _head(task, HEADS, TASKS)
        start, end, continued, unfinished = _piece(entries, cuts, task, TASKS)
        slot, pause = gl.load(entry + plan.SLOT), gl.load(entry + plan.PAUSE)
        resumed = gl.load(entry + plan.RESUMED) != 0

        # 1. The state comes from the pool, or from the share before.
        if continued:
            # That share's programs have lower numbers, so they started no later, even on a busy GPU. They
            # wait for nothing until they are counted here.
            while gl.atomic_add(cuts + plan.READY, 0, sem="acquire") < HEADS // TASKS:
                pass
            state = gl.load(handed + (rows * _K + channels), cache_modifier=".cg")
        else:
            state = gl.load(_in_pool(states, slot, head, _STATE), resumed, other=0.0).to(gl.float32)

        # 2. The chunks.
        for first in range(start, end, _CHUNK):
            # The state of the following task is on its way while this one's last chunk runs.
            if (end - first <= _CHUNK) & (task > lowest):
                following = gl.load(entries + (task - 1) // TASKS * plan.ENTRY + plan.SLOT)
                prefetch(_in_pool(states, following, _head(task - 1, HEADS, TASKS), _LINES, 16))
            state = _advance(state, ring, count, result)
            count += 1
            top = gl.minimum(first, end - _CHUNK)
            results = out + (top.to(gl.int64) * HEADS + head) * _K + (tokens * (HEADS * _K) + columns)
            gl.store(results, result.load(_ROWS), tokens >= first - top)
            if first == pause:
                gl.store(_in_pool(states, gl.load(entry + plan.COPY), head, _STATE), state.to(DTYPE))

        # 3. The state goes to the next share, or to the pool.
        if unfinished:
            gl.store(handed + HEADS // TASKS * _K * _K + (rows * _K + channels), state)
            tl.debug_barrier()
            gl.atomic_add(cuts + plan.CUT + plan.READY, 1, sem="release")
        else:
            gl.store(_in_pool(states, slot, head, _STATE), state.to(DTYPE))


@gluon.jit(do_not_specialize=["beta", "beta_token", "beta_head"])
def fused(
    q: tensor, k: tensor, g: tensor, v: tensor, beta: tensor, beta_token: tensor, beta_head: tensor,
    A_log: tensor, dt_bias: tensor, lower_bound: tensor, scale: tensor, beta_scale: tensor,
    pool: tensor, pool_slot: tensor, pool_head: tensor, pool_row: tensor,
    entries: tensor, cuts: tensor, handed: tensor, out: tensor,
    GATE: gl.constexpr, L2_NORM: gl.constexpr, BETA_SIGMOID: gl.constexpr, GROUP: gl.constexpr,
    HEADS: gl.constexpr, TASKS: gl.constexpr,
) -> None:  # fmt: skip
    """Takes 8 warps and 128 registers. `handed` has room for one state for each program."""
    gl.static_assert(GATE == BOUNDED)
    ring = _Ring(
        shared(gl.bfloat16, [_STAGES, _CHUNK, _K]),
        shared(gl.bfloat16, [_STAGES, _CHUNK, _K]),
        shared(gl.bfloat16, [_STAGES, _CHUNK, _K]),
        shared(gl.bfloat16, [_STAGES, _CHUNK, _K]),
        shared(gl.bfloat16, [_STAGES, _CHUNK, _K]),
        shared(gl.bfloat16, [_STAGES, 2 * _CHUNK, _CHUNK]),
        shared(gl.bfloat16, [_STAGES, 2 * _CHUNK, _CHUNK]),
        gl.allocate_shared_memory(gl.float32, [_STAGES, _K], _CHANNELS),
        gl.allocate_shared_memory(gl.float32, [_STAGES, _CHUNK], _VECTOR),
        gl.allocate_shared_memory(gl.float32, [_STAGES, _CHUNK], _VECTOR),
        gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(_STAGES):
        mbarrier.init(ring.full.index(stage), 2)  # the copy of V, and the warpgroup
        mbarrier.init(ring.empty.index(stage), 1)
    # In registers, these two would be spilled.
    identity, causal = shared(gl.float16, [2 * _CHUNK, _CHUNK]), shared(gl.int16, [2 * _CHUNK, _CHUNK])
    i, j = indices(2 * _CHUNK, _CHUNK, _VALUES)
    identity.store(gl.where(i == j, 1.0, 0.0).to(gl.float16))
    causal.store(bits(i - _CHUNK >= j))

    cuts += gl.program_id(0) // (HEADS // TASKS) * plan.CUT
    handed += gl.program_id(0) * (_K * _K)
    sources = q, k, g, beta, beta_token, beta_head, A_log, dt_bias
    given = sources, v, lower_bound, scale, beta_scale, identity, causal
    states = pool, pool_slot, pool_head, pool_row
    gl.warp_specialize(
        [
            (_scan, (ring, entries, cuts, states, handed, out, HEADS, TASKS)),
            (_prepare, (ring, entries, cuts, given, 0, L2_NORM, BETA_SIGMOID, GROUP, HEADS, TASKS)),
            (_prepare, (ring, entries, cuts, given, 1, L2_NORM, BETA_SIGMOID, GROUP, HEADS, TASKS)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[96, 96],  # which leaves 160 for `_scan`
    )
