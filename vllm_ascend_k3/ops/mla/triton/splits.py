"""How MLA's decode splits each request by its own length.

The tiles of all requests are laid end to end, and each worker takes an equal run of them. So a long request
spreads over many workers and short ones share one, on a grid that no length changes. Worker w leaves its
softmax over request n in part w + n, which no other pair has, and `merge` joins each request's parts.

    requests   |  0  |               1                 |  2  | 3 |
    workers    |     0     |     1     |     2     |      3      |
    parts      |  0  |  1  |     2     |     3     | 4 |  5  | 6 |

The running sum of the lengths is the whole plan. `index` counts from 0 to at least the last request. The
caller makes it, because Gluon needs to know its layout.
"""

import triton
import triton.language as tl
from triton.language import tensor

from vllm_ascend_k3.ops.triton.sequences import bounds_among

NO_SCORE = tl.constexpr(-1e30)
# These change from step to step, in value or in alignment, and must not cause a new compilation.
BATCH = ["lengths", "plan", "offsets", "requests", "tokens", "longest"]


@triton.jit
def _length(lengths: tensor, request: tensor, requests: tensor, longest: tensor) -> tensor:
    length = tl.load(lengths + request, request < requests, other=0)
    return tl.minimum(tl.maximum(length, 0), longest).to(tl.int32)


@triton.jit
def _tile_number(before: tensor, request: tensor, TILE: tl.constexpr) -> tensor:
    """Of a request's first tile. The one number that each may leave unused pays for its start and end."""
    return tl.minimum(tl.maximum(before, 0) // TILE, 1 << 30).to(tl.int32) + request


@triton.jit
def first_tile(
    request: tensor, lengths: tensor, plan: tensor, requests: tensor, longest: tensor, index: tensor,
    TILE: tl.constexpr,
) -> tensor:  # fmt: skip
    if plan is None:
        before = tl.sum(_length(lengths, index, request, longest).to(tl.int64), 0)
    else:
        before = tl.load(plan + request)
    return _tile_number(before, request, TILE)


@triton.jit
def span(
    request: tensor, lengths: tensor, plan: tensor, requests: tensor, longest: tensor, index: tensor,
    TILE: tl.constexpr,
) -> tuple:  # fmt: skip
    """A request's length, and its run of tile numbers, which a plan for other lengths may cut short."""
    length = _length(lengths, request, requests, longest)
    start = first_tile(request, lengths, plan, requests, longest, index, TILE)
    end = start + tl.cdiv(length, TILE)
    if plan is not None:
        end = tl.minimum(end, first_tile(request + 1, lengths, plan, requests, longest, index, TILE))
    return length, start, end


@triton.jit
def run_of(
    worker: tensor, workers: tensor, lengths: tensor, plan: tensor, requests: tensor, longest: tensor,
    index: tensor, TILE: tl.constexpr,
) -> tuple:  # fmt: skip
    """A worker's range of tile numbers, and the range of the requests that may have some of them."""
    if plan is None:
        sums = tl.cumsum(_length(lengths, index, requests, longest).to(tl.int64), 0)
    else:
        sums = tl.load(plan + 1 + index, index < requests, other=0)
    ends = _tile_number(sums, index + 1, TILE)
    share = tl.cdiv(first_tile(requests, lengths, plan, requests, longest, index, TILE), workers)
    low, high = worker * share, (worker + 1) * share
    done = tl.sum(((ends <= low) & (index < requests)).to(tl.int32), 0)
    last = tl.sum(((ends < high) & (index < requests)).to(tl.int32), 0)
    return low, high, done, tl.minimum(last + 1, requests)


@triton.jit
def tiles_in_run(
    request: tensor, low: tensor, high: tensor, lengths: tensor, plan: tensor, requests: tensor,
    longest: tensor, index: tensor, TILE: tl.constexpr,
) -> tuple:  # fmt: skip
    """A request's length, and the range of its own tiles that falls to this run. The range may be empty."""
    length, start, end = span(request, lengths, plan, requests, longest, index, TILE)
    stop = tl.where(high < end, high - start, tl.cdiv(length, TILE))
    return (
        length,
        tl.maximum(low - start, 0),
        tl.where(tl.maximum(low, start) < tl.minimum(high, end), stop, 0),
    )


@triton.jit
def queries_of(offsets: tensor, request: tensor, tokens: tensor, index: tensor) -> tuple:
    """A request's first token, and the one after its last."""
    if offsets is None:
        first, end = request, request + 1
    else:
        first, end = bounds_among(offsets, request, tokens, index)
    return first, end


@triton.jit
def keys_seen(rows: tensor, length: tensor, count: tensor, HEADS: tl.constexpr) -> tensor:
    """By these rows of a request with `count` tokens."""
    return length - tl.maximum(count - 1 - rows // HEADS, 0)
