"""Prefill, first pass: all that a chunk needs which does not depend on the state. A program is one chunk.

With K and Q decayed from the start of a chunk, and Kend to its end, a chunk acts on the state S [V, K] as

    R = V - K S^T      O = Q S^T + P R      S = S * decay + R^T Z

where P = Aqk W and Z = W^T Kend hold the triangular solve W = (I + diag(beta) Akk)^-1 diag(beta).
Queries and keys are scaled to unit length inside, which keeps the scores and W in the range of float16.

1. For each half of the channels: store -K and Q, add to Aqk and Akk, and keep Kend.
2. Solve, and store P.
3. For each half: store Z.
4. Rarely: shorten the stored -K, Q and P of rows that the L2 norm's epsilon leaves tiny.

Halves leave registers for a fourth program on a multiprocessor. Tiles are [channels, tokens], and
the channels are stored in the order in which `scan` holds those of the state.
"""

import triton
import triton.language as tl
from triton.language import tensor

from vllm_ascend_k3.ops.kda.triton.activations import (
    BOUNDED,
    gate_weights,
    log2_decay,
    unit_length,
    write_strength,
)
from vllm_ascend_k3.ops.triton.numbers import dot, rounded, split
from vllm_ascend_k3.ops.triton.sequences import bounds, first_chunk, owner, rank_by_length
from vllm_ascend_k3.ops.triton.states import loaded_place
from vllm_ascend_k3.ops.triton.warpgroup import (
    dot_pair,
    dot_square,
    store,
    store_rows,
    token_order,
    transposed,
)

# Log decays are summed by products in float16. Lifted, the slowest keep their digits and the steepest fit.
_LIFT = tl.constexpr(256.0)
_STEEPEST = tl.constexpr(-150.0)


@triton.jit
def _rows(x: tensor, stride: tensor, tokens: tensor, real: tensor, WIDTH: tl.constexpr) -> tensor:
    return tl.load(x + tokens.to(tl.int64) * stride + tl.arange(0, WIDTH)[None, :], real, other=0.0)


@triton.jit
def _lifted_gate(
    x: tensor, log_rate: tensor, bias: tensor, lower_bound: tensor, real: tensor, GATE: tl.constexpr
) -> tensor:
    # Not `transposed` first: the assembler of Triton 3.6 then gives a product a wrong address.
    lift = tl.where(real, _LIFT, 0.0)
    if GATE == BOUNDED:
        g = log2_decay(x, log_rate, bias, lower_bound * lift, GATE)
    else:
        g = log2_decay(x, log_rate, bias, lower_bound, GATE)
        g = tl.where(g < _STEEPEST, _STEEPEST, g) * lift
    return g.to(tl.float16)


@triton.jit
def _to_unit_length(left: tensor, right: tensor, L2_NORM: tl.constexpr) -> tuple:
    left, right = left.to(tl.float32), right.to(tl.float32)
    return unit_length(tl.sum(left * left + right * right, 1), L2_NORM)


@triton.jit
def _rescale(entries: tensor, factors: tensor) -> None:
    tl.store(entries, rounded(tl.load(entries).to(tl.float32) * factors, tl.bfloat16))


@triton.jit
def _log2_decay_over(g: tensor, spans: tensor) -> tensor:
    """Column j sums the tokens i with the weights spans[i, j]. No sums are subtracted to lose digits."""
    return dot(tl.trans(g), (spans * (1 / _LIFT)).to(tl.float16))


@triton.jit
def _column(x: tensor, chosen: tensor) -> tensor:
    return tl.sum(tl.where(chosen[None, :], x, -0.0), 1)


@triton.jit
def _across(rows: tensor, LEVEL: tl.constexpr) -> tensor:
    """Whether i is in the second half, and j in the first, of a block with halves of 2^LEVEL tokens."""
    # Axes are added last, here and below: A5's compiler takes minutes over arithmetic in [1, n] tiles.
    half = rows >> LEVEL
    return half[:, None] == tl.where(half & 1 == 0, half + 1, -1)[None, :]


@triton.jit
def _to_middle(rows: tensor, LEVEL: tl.constexpr) -> tensor:
    """Whether token i lies between j and the middle of such a block."""
    half = rows >> LEVEL
    return (half[:, None] == half[None, :]) & ((rows[:, None] <= rows[None, :]) == (half & 1 == 1)[None, :])


@triton.jit
def _half(
    q: tensor, k: tensor, g: tensor, query_factor: tensor, key_factor: tensor, scale: tensor,
    pack: tensor, decays: tensor, qk_before: tensor, kk_before: tensor, rows: tensor,
    GATE: tl.constexpr, L2_NORM: tl.constexpr, PART: tl.constexpr, LEVELS: tl.constexpr,
    WARPGROUP: tl.constexpr,
) -> tuple:  # fmt: skip
    """Stores -K, Q and the decay. Returns Kend in two parts, and Aqk and Akk with these channels added."""
    LAST: tl.constexpr = (1 << LEVELS) - 1
    i, j = rows[:, None], rows[None, :]
    query_length = scale if L2_NORM else scale / query_factor
    key_length = 1.0 if L2_NORM else 1 / key_factor
    decays += loaded_place(tl.arange(0, g.shape[1]), WARPGROUP)
    if GATE == BOUNDED:
        # Half a chunk decays by e^-80 at most, so bfloat16 holds the decay from the middle and its inverse.
        # The middle token's own column would be zeros, and carries the first half's sum instead.
        tl.static_assert(LEVELS <= 5)
        MIDDLE: tl.constexpr = LAST // 2
        middle = rows == MIDDLE
        spans = tl.where(i <= j, 1.0, 0.0) - tl.where(i <= tl.where(middle, -1, MIDDLE)[None, :], 1.0, 0.0)
        exponent = _log2_decay_over(g, spans)
        early, late = tl.exp2(_column(exponent, middle)), tl.exp2(_column(exponent, rows == LAST))
        tl.store(decays, early * late)
        decay = tl.exp2(tl.where(middle[None, :], 0.0, exponent))
        query = transposed(q, WARPGROUP) * query_factor * decay
        store(pack + PART, rounded(_scaled(query, early, query_length, L2_NORM), tl.bfloat16), WARPGROUP)
        query = tl.trans(rounded(query, tl.bfloat16))
        key = transposed(k, WARPGROUP) * key_factor
        root = tl.rsqrt(decay)  # A second exp2 would hold the exponents in registers until here.
        key, undone = key * decay, key * root * root
        store(pack, rounded(_scaled(key, early, -key_length, L2_NORM), tl.bfloat16), WARPGROUP)
        high, low = split(undone * late[:, None], tl.float16)
        key = tl.trans(rounded(key, tl.bfloat16))
        qk, kk = dot_pair(query, key, rounded(undone, tl.bfloat16), qk_before, kk_before, WARPGROUP)
    else:
        query, key = transposed(q, WARPGROUP) * query_factor, transposed(k, WARPGROUP) * key_factor
        decay = tl.exp2(_log2_decay_over(g, i <= j))
        tl.store(decays, _column(decay, rows == LAST))
        store(pack + PART, rounded(query * decay * query_length, tl.bfloat16), WARPGROUP)
        store(pack, rounded(key * decay * -key_length, tl.bfloat16), WARPGROUP)
        # The decay from j to i is cut at the middle of the smallest block with both: no factor exceeds 1.
        qk = tl.where(i == j, tl.sum(query * key, 0)[None, :], 0.0)
        kk = tl.zeros_like(qk)
        for level in tl.static_range(LEVELS):
            decay = tl.exp2(_log2_decay_over(g, _to_middle(rows, level)))
            queries, keys = (query * decay).to(tl.float16), (key * decay).to(tl.float16)
            cut_qk, cut_kk = dot_pair(tl.trans(queries), tl.trans(keys), keys, None, None, WARPGROUP)
            qk, kk = tl.where(_across(rows, level), cut_qk, qk), tl.where(_across(rows, level), cut_kk, kk)
        if qk_before is not None:
            qk, kk = qk + qk_before, kk + kk_before
        high, low = split(key * tl.exp2(_log2_decay_over(g, i > j)), tl.float16)
    return high, low, qk, kk


@triton.jit
def _scaled(x: tensor, by_channel: tensor, length: tensor, L2_NORM: tl.constexpr) -> tensor:
    """Without the norm, `length` may be tiny, and its product with a steep decay would underflow."""
    return x * (by_channel * length)[:, None] if L2_NORM else x * by_channel[:, None] * length


@triton.jit
def _invert(lower: tensor, rows: tensor, LEVELS: tl.constexpr, WARPGROUP: tl.constexpr) -> tensor:
    """(I + lower)^-1 by substitution in blocks that double. Powers of `lower` explode where keys repeat."""
    i, j = rows[:, None], rows[None, :]
    minus = tl.where(i > j, -lower, 0.0).to(tl.float16)
    inverse = tl.where(_across(rows, 0), minus, tl.where(i == j, 1.0, 0.0).to(tl.float16))
    for level in tl.static_range(1, LEVELS):
        corner = tl.where(_across(rows, level), dot_square(inverse, minus, WARPGROUP), 0.0)
        inverse += dot_square(corner.to(tl.float16), inverse, WARPGROUP).to(tl.float16)
    return inverse


@triton.jit
def _store_z(
    pack: tensor, high: tensor, low: tensor, inverse: tensor, strength: tensor, PART: tl.constexpr,
    WARPGROUP: tl.constexpr,
) -> None:  # fmt: skip
    """Rounding Kend or Z would pile errors up in the state, in directions that no later key corrects."""
    z_high, z_low = split(dot(high, inverse, dot(low, inverse)) * strength[None, :], tl.bfloat16)
    store(pack + 2 * PART, z_high, WARPGROUP)
    store(pack + 3 * PART, z_low, WARPGROUP)


@triton.jit(do_not_specialize=["beta", "chunks", "offsets", "sequences", "tokens"])
def prepare(
    q: tensor, q_token: tensor, q_head: tensor, k: tensor, k_token: tensor, k_head: tensor, g: tensor,
    g_token: tensor, g_head: tensor, beta: tensor, beta_token: tensor, beta_head: tensor,
    A_log: tensor, dt_bias: tensor, lower_bound: tensor, scale: tensor, beta_scale: tensor,
    operands: tensor, mixes: tensor, decays: tensor, chunks: tensor,
    offsets: tensor, sequences: tensor, tokens: tensor, order: tensor, taken: tensor,
    GATE: tl.constexpr, L2_NORM: tl.constexpr, BETA_SIGMOID: tl.constexpr, GROUP: tl.constexpr,
    HEADS: tl.constexpr, K: tl.constexpr, OFFSETS: tl.constexpr, LEVELS: tl.constexpr,
    WARPGROUP: tl.constexpr,
) -> None:  # fmt: skip
    CHUNK: tl.constexpr = 1 << LEVELS
    HALF: tl.constexpr = K // 2
    PART: tl.constexpr = K * CHUNK
    if False if taken is None else tl.load(taken):
        return
    # Backwards, so that L2 is left with the chunks that `scan` begins with.
    chunk = chunks - 1 - tl.program_id(0) // HEADS
    head = (tl.program_id(0) % HEADS).to(tl.int64)
    sequence = owner(offsets, chunk, sequences, tokens, CHUNK, OFFSETS)
    start, end = bounds(offsets, sequence, tokens, OFFSETS)
    first = start + (chunk - first_chunk(sequence, start, CHUNK)) * CHUNK
    if (first == start) & (head == 0) & (sequence >= 0):
        # The queue of `scan`, whose programs would take longer to find the bounds again.
        entry = order + 3 * rank_by_length(offsets, sequence, sequences, tokens, OFFSETS)
        tl.store(entry, sequence)
        tl.store(entry + 1, start)
        tl.store(entry + 2, end)

    rows, channels = token_order(CHUNK, WARPGROUP), tl.arange(0, HALF)
    i, j = rows[:, None], rows[None, :]
    # A short chunk is completed with tokens that change nothing.
    real, token = i < end - first, first.to(tl.int64)
    g += token * g_token + head * g_head
    q += token * q_token + head // GROUP * q_head
    k += token * k_token + head // GROUP * k_head
    beta += token * beta_token + head * beta_head
    betas, present = beta + rows.to(tl.int64) * beta_token, rows < end - first
    if WARPGROUP:
        # One for every thread. The compiler repeats a smaller load, and its sigmoid, for each layout.
        betas, present = betas[:, None].broadcast_to(CHUNK, 4), real
    raw_beta = tl.load(betas, present, other=0.0)
    log_rate, bias0 = gate_weights(A_log, dt_bias, head, channels, K)
    _, bias1 = gate_weights(None, dt_bias, head, HALF + channels, K)
    g0, g1 = _rows(g, g_token, i, real, HALF), _rows(g + HALF, g_token, i, real, HALF)
    q0, q1 = _rows(q, q_token, i, real, HALF), _rows(q + HALF, q_token, i, real, HALF)
    k0, k1 = _rows(k, k_token, i, real, HALF), _rows(k + HALF, k_token, i, real, HALF)
    # With the loads inside the branch, the assembler would wait for some before it starts the others.
    if first < end:
        query_factor, query_rest = _to_unit_length(q0, q1, L2_NORM)
        key_factor, key_rest = _to_unit_length(k0, k1, L2_NORM)
        strength = write_strength(raw_beta, beta_scale, BETA_SIGMOID)
        if WARPGROUP:
            strength = tl.sum(strength, 1) / 4
        else:
            # A strided load leaves gaps in the UB. Z would inherit them, and take eight times the room.
            strength = tl.sum(tl.where(i == j, strength[:, None], 0.0), 0)

        item = head * chunks + chunk
        pack = operands + item * (4 * PART)
        gate0 = _lifted_gate(g0, log_rate, bias0, lower_bound, real, GATE)
        high0, low0, qk, kk = _half(
            q0, k0, gate0, query_factor[None, :], key_factor[None, :], scale, pack, decays + item * K,
            None, None, rows, GATE, L2_NORM, PART, LEVELS, WARPGROUP,
        )  # fmt: skip
        gate1 = _lifted_gate(g1, log_rate, bias1, lower_bound, real, GATE)
        high1, low1, qk, kk = _half(
            q1, k1, gate1, query_factor[None, :], key_factor[None, :], scale, pack + PART // 2,
            decays + item * K + HALF, qk, kk, rows, GATE, L2_NORM, PART, LEVELS, WARPGROUP,
        )  # fmt: skip

        qk = tl.where(i >= j, qk, 0.0).to(tl.float16)
        if L2_NORM:
            strength *= key_rest
            kk *= key_rest[:, None]
        else:
            strength /= key_factor
            kk /= key_factor[:, None]
        inverse = _invert(kk * strength[:, None], rows, LEVELS, WARPGROUP)
        mix = dot_square(qk, inverse, WARPGROUP) * (scale * strength)[None, :]
        if not L2_NORM:
            mix /= query_factor[:, None]
        store_rows(mixes + item * (CHUNK * CHUNK), rounded(mix, tl.bfloat16), rows, WARPGROUP)

        _store_z(pack, high0, low0, inverse, strength, PART, WARPGROUP)
        _store_z(pack + PART // 2, high1, low1, inverse, strength, PART, WARPGROUP)

        # In `_half` these factors would cost every chunk its registers.
        if tl.min(tl.minimum(query_rest, key_rest), 0) < 1 if L2_NORM else False:
            tl.debug_barrier()
            tile = pack + tl.arange(0, K)[:, None] * CHUNK + j
            _rescale(tile, key_rest[None, :])
            _rescale(tile + PART, query_rest[None, :])
            _rescale(mixes + item * (CHUNK * CHUNK) + i * CHUNK + j, query_rest[:, None])
