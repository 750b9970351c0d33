"""The fused decode's replay form as matrix products, for a whole state and eight tokens on Hopper.

Replay keeps no state between its tokens, so all of them can act at once. With K and Q decayed from the start
of the step, and the accepted records' keys Kend to their end:

    S = S * decay + U^T Kend                             the accepted records
    R = V - K S^T      U = W R      O = Q S^T + P R      the new tokens

Every product takes its factors in two parts, which keeps 16 bits of each. Operands of one row for each token
lie in memory as [STEPS, D].
"""

import triton
import triton.language as tl
from triton.language import tensor

from vllm_ascend_k3.ops.triton.numbers import dot, split
from vllm_ascend_k3.ops.triton.states import in_loaded_order, loaded_order


@triton.jit
def _row(x: tensor, step: tensor, STEPS: tl.constexpr, D: tl.constexpr) -> tensor:
    """Its entries, for all STEPS rows of a tile. The compiler would spread a lone row over the warps."""
    return x + step * D + tl.arange(0, D)[None, :].broadcast_to(STEPS, D)


@triton.jit
def _one_below_the_other(a: tensor, b: tensor) -> tensor:
    return tl.join(a, b).permute(2, 0, 1).reshape(2 * a.shape[0], a.shape[1])


@triton.jit
def decay_to_end(keys: tensor, decays: tensor, count: tensor) -> tuple:
    """Kend of the first `count` records, and in each row the decay over all of them."""
    STEPS: tl.constexpr = keys.shape[0]
    total = tl.full(keys.shape, 1.0, tl.float32)
    for step in tl.static_range(STEPS):
        decay = tl.load(_row(decays, step, STEPS, keys.shape[1]), step < count, other=1.0)
        keys, total = tl.where(tl.arange(0, STEPS)[:, None] < step, keys * decay, keys), total * decay
    return keys, total


@triton.jit
def fold(state: tensor, decay: tensor, updates: tensor, keys: tensor) -> tensor:
    """The state after the accepted records. `decay` is in memory."""
    state *= tl.load(decay + loaded_order(state.shape[1]))[None, :]
    high, low = split(updates, tl.bfloat16)
    both = tl.trans(_one_below_the_other(high, low))
    high, low = split(in_loaded_order(keys), tl.bfloat16)
    return dot(both, _one_below_the_other(high, high), dot(both, _one_below_the_other(low, low), state))


@triton.jit
def read(state: tensor, queries: tensor, keys: tensor) -> tensor:
    """S Q^T beside S K^T."""
    right_high, right_low = split(tl.trans(in_loaded_order(_one_below_the_other(queries, keys))), tl.bfloat16)
    high, low = split(state, tl.bfloat16)
    return dot(high, right_high, dot(high, right_low, dot(low, right_high)))


@triton.jit
def store_mixes(
    mixes: tensor, keys: tensor, queries: tensor, decays: tensor, strengths: tensor, D: tl.constexpr
) -> tensor:
    """Stores W and P, and returns each token's decay from the start of the step.

    Their column j holds the updates and the outputs of an empty row of the state, if token j has the value 1.
    Row j of `mixes` gets W[t, j] at 4 t and P[t, j] behind it, which are the entries of one thread.
    """
    STEPS: tl.constexpr = strengths.shape[0]
    steps, channels = tl.arange(0, STEPS), tl.arange(0, D)[None, :]
    rows, both = tl.zeros((STEPS, D), tl.float32), tl.zeros((STEPS, D), tl.float32)
    total = tl.full((STEPS, D), 1.0, tl.float32)
    for step in tl.static_range(STEPS):
        key, decay = tl.load(_row(keys, step, STEPS, D)), tl.load(_row(decays, step, STEPS, D))
        beta = tl.sum(tl.where(steps == step, strengths, 0.0), 0)
        rows *= decay
        update = beta * (tl.where(steps == step, 1.0, 0.0) - tl.sum(rows * key, 1))
        rows += update[:, None] * key
        output = tl.sum(rows * tl.load(_row(queries, step, STEPS, D)), 1)
        both = tl.where(channels == 4 * step, update[:, None], both)
        both = tl.where(channels == 4 * step + 1, output[:, None], both)
        total = tl.where(steps[:, None] >= step, total * decay, total)
    tl.store(mixes + steps[:, None] * D + channels, both)
    return total


@triton.jit
def mix(mixes: tensor, values: tensor, reads: tensor, output: tensor) -> tuple:
    """U and O, from K S^T in `reads` and Q S^T in `output`."""
    STEPS: tl.constexpr = output.shape[0]
    D: tl.constexpr = output.shape[1]
    steps, update = tl.arange(0, STEPS)[:, None], tl.zeros_like(output)
    for step in tl.static_range(STEPS):
        error = tl.load(_row(values, step, STEPS, D)) - tl.load(_row(reads, step, STEPS, D))
        # A factor of 0 would not keep a later token's NaN away.
        error = tl.where(steps >= step, error, 0.0)
        update += tl.load(mixes + step * D + 4 * steps) * error
        output += tl.load(mixes + step * D + 4 * steps + 1) * error
    return update, output
