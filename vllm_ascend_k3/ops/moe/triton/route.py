"""The router. A program is one token.

It takes the best remaining expert k times, and each time costs as much as there are candidates. So it first
narrows them: laid out as a table, the best k lie in the k columns with the highest maxima. For K3, that makes
two choices among 128.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from vllm_ascend_k3.ops.moe.operators import Routing
from vllm_ascend_k3.ops.triton.launch import dense, row_unsupported_reason, run, strided
from vllm_ascend_k3.ops.triton.numbers import sigmoid
from vllm_ascend_k3.ops.triton.settings import settings_for

# A NaN ranks below every score, and above what is taken or does not exist.
_WORST = tl.constexpr(-1e38)
_ABSENT = tl.constexpr(-2e38)
_TAKEN = tl.constexpr(1 - 2**31)


@triton.jit
def _biased(logits: tensor, bias: tensor, experts: tensor, real: tensor) -> tensor:
    scores = sigmoid(tl.load(logits + experts, real, other=0.0).to(tl.float32))
    if bias is not None:
        scores += tl.load(bias + experts, real, other=0.0)
    return tl.where(real, tl.where(scores > _WORST, scores, _WORST), _ABSENT)


@triton.jit
def _best(scores: tensor, names: tensor, places: tensor, top_k: tensor, NOBODY: tl.constexpr) -> tensor:
    """Who takes each of `places`. Those from `top_k` on go to NOBODY, which is above all names."""
    # A GPU finds a warp's largest integer in one instruction, and these have the order of the scores.
    bits = scores.to(tl.int32, bitcast=True)
    keys, winners = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), tl.zeros_like(places) + NOBODY
    for place in range(top_k):
        winner = tl.min(tl.where(keys == tl.max(keys, 0), names, NOBODY), 0)
        winners = tl.where(places == place, winner, winners)
        keys = tl.where(names == winner, _TAKEN, keys)
    return winners


@triton.jit(do_not_specialize=["top_k"])
def route(
    logits: tensor, logits_token: tensor, bias: tensor, scale: tensor, weights: tensor, experts: tensor,
    top_k: tensor, RENORMALIZE: tl.constexpr, EXPERTS: tl.constexpr, PLACES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, places = tl.program_id(0).to(tl.int64), tl.arange(0, PLACES)
    logits += token * logits_token
    columns, finalists = tl.arange(0, COLUMNS), tl.arange(0, ROWS * PLACES)
    maxima = tl.full((COLUMNS,), _ABSENT, tl.float32)
    for first in tl.static_range(0, EXPERTS, COLUMNS):
        maxima = tl.maximum(maxima, _biased(logits, bias, first + columns, columns < EXPERTS - first))
    names = _best(maxima, columns, finalists % PLACES, top_k, ROWS * COLUMNS) + finalists // PLACES * COLUMNS
    # triton-ascend may load before it applies a scattered mask, so no address lies outside.
    biased = _biased(logits, bias, tl.minimum(names, EXPERTS - 1), names < EXPERTS)
    chosen = _best(biased, names, places, top_k, 2 * ROWS * COLUMNS)

    scores = sigmoid(tl.load(logits + tl.minimum(chosen, EXPERTS - 1)).to(tl.float32))
    if RENORMALIZE:
        scores /= tl.sum(tl.where(places < top_k, scores, 0.0), 0) + 1e-20
    tl.store(weights + token * top_k + places, scores * scale, places < top_k)
    tl.store(experts + token * top_k + places, chosen, places < top_k)


moe_route_unsupported_reason = row_unsupported_reason


def moe_route(logits: Tensor, routing: Routing, weights: Tensor, experts: Tensor) -> None:
    (tokens, count), top_k = logits.shape, experts.shape[1]
    room, places = triton.next_power_of_2(count), triton.next_power_of_2(top_k)
    rows = 1 << (room // places).bit_length() // 2  # About the root, which evens out the two choices.
    run(
        route, (tokens,), logits.device, *strided(logits, 1), dense(routing.bias), routing.scale, weights,
        experts, top_k, RENORMALIZE=routing.renormalize, EXPERTS=count, PLACES=places, ROWS=rows,
        COLUMNS=room // rows, **settings_for(logits.device).route,
    )  # fmt: skip
