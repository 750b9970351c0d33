"""Operations on tiles, arranged for a Hopper warpgroup.

Shared memory is what bounds `prepare` there, and every change of a tile's layout passes through it. A product
leaves each thread with these entries of 64 rows and 32 columns, for its warp w and its place (g, t) in that:

    row 16 w + 8 h + g,  h < 2          column 8 n + 2 t + e,  n < 4,  e < 2

So whatever only moves h, n and e is free. The values are the same on any device, and without WARPGROUP each
function is the plain operation.
"""

import triton
import triton.language as tl
from triton.language import tensor

from vllm_ascend_k3.ops.triton.numbers import dot
from vllm_ascend_k3.ops.triton.states import loaded_place


@triton.jit
def token_order(CHUNK: tl.constexpr, WARPGROUP: tl.constexpr) -> tensor:
    """The token of each column. With n and t swapped, a thread holds eight neighbours: one store's worth."""
    column = tl.arange(0, CHUNK)
    if WARPGROUP:
        tl.static_assert(CHUNK == 32)
        column = (column & 1) | ((column & 6) << 2) | ((column & 24) >> 2)
    return column


@triton.jit
def store_rows(tile: tensor, x: tensor, rows: tensor, WARPGROUP: tl.constexpr) -> None:
    """Stores `x`, whose columns are in `token_order`, in these `rows` of a dense tile."""
    if WARPGROUP:
        x = x.reshape(x.shape[0], 4, 4, 2).permute(0, 2, 1, 3).reshape(x.shape[0], 32)
    entries = tile + (rows[:, None] * x.shape[1] + tl.arange(0, x.shape[1])[None, :])
    tl.store(entries, x, cache_modifier=".cs" if WARPGROUP else "")


@triton.jit
def store(tile: tensor, x: tensor, WARPGROUP: tl.constexpr) -> None:
    """The same for 64 channels, in the state's order. A warp stores eight rows in turn, so w and h swap."""
    rows = tl.arange(0, x.shape[0])
    if WARPGROUP:
        x = x.reshape(4, 2, 8, 32).permute(1, 0, 2, 3).reshape(64, 32)
        rows = (rows & 7) | ((rows & 24) << 1) | ((rows & 32) >> 2)
    store_rows(tile, x, loaded_place(rows, WARPGROUP), WARPGROUP)


@triton.jit
def transposed(x: tensor, WARPGROUP: tl.constexpr) -> tensor:
    """In float32. A product moves it in 16 bits, where the compiler would widen it first."""
    if WARPGROUP:
        index = tl.arange(0, x.shape[0])
        y = dot(tl.trans(x), tl.where(index[:, None] == index[None, :], 1.0, 0.0).to(x.dtype))
    else:
        y = tl.trans(x).to(tl.float32)
    return y


@triton.jit
def _stacked(a: tensor, b: tensor) -> tensor:
    return tl.join(a, b).reshape(4, 8, a.shape[1], 2).permute(0, 3, 1, 2).reshape(64, a.shape[1])


@triton.jit
def _unstacked(x: tensor) -> tuple:
    return x.reshape(4, 2, 8, 32).permute(0, 2, 3, 1).reshape(32, 32, 2).split()


@triton.jit
def dot_pair(
    a: tensor, b: tensor, right: tensor, a_total: tensor, b_total: tensor, WARPGROUP: tl.constexpr
) -> tuple:
    """Two products with one right factor. A warpgroup needs 64 rows, so `a` takes h = 0 and `b` takes h = 1.

    Start totals from None. Given stacked zeros, the assembler of Triton 3.6 can take the sums for zeros too.
    """
    if not WARPGROUP:
        first, second = dot(a, right, a_total), dot(b, right, b_total)
    elif a_total is None:
        first, second = _unstacked(dot(_stacked(a, b), right))
    else:
        first, second = _unstacked(dot(_stacked(a, b), right, _stacked(a_total, b_total)))
    return first, second


@triton.jit
def dot_square(a: tensor, right: tensor, WARPGROUP: tl.constexpr) -> tensor:
    """Half of the product is idle, but the warps no longer each read all of `right`."""
    product, _ = dot_pair(a, a, right, None, None, WARPGROUP)
    return product


@triton.jit
def after_prefetch(index: tensor, STAGES: tl.constexpr) -> tensor:
    """Always true, since no index is negative. It is the condition of all of a loop's body but its loads.

    The compiler starts the next turn's loads after this turn's work, but before a last `if`. Only so
    do two stages overlap them.
    """
    return index >= 0 if STAGES == 2 else True
