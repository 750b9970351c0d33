"""MLA's decode, with each request split by its own length.

The tiles of all requests are laid end to end, and each worker takes an equal run of them. So a long request
spreads over many workers and short ones share one, on a grid that no length changes. Worker w leaves its
softmax over request n in part w + n, which no other pair has, and `merge` joins each request's parts.

    requests   |  0  |               1                 |  2  | 3 |
    workers    |     0     |     1     |     2     |      3      |
    parts      |  0  |  1  |     2     |     3     | 4 |  5  | 6 |

The running sum of the lengths is the whole plan. The heads of all of a request's tokens are the rows of one
matrix, so drafts read the cache no more often than one token does, as long as they fit a program's ROWS.

A WIDE program is bound by its arithmetic, so it takes the maximum of the scores only in its first tile, and
lets later weights exceed 1. If they grow too large, it starts the request again, and rescales at every tile.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from vllm_ascend_k3.ops.mla.operands import LatentCache
from vllm_ascend_k3.ops.triton.launch import dense, described, padded, run, strided
from vllm_ascend_k3.ops.triton.numbers import dot, rounded
from vllm_ascend_k3.ops.triton.sequences import bounds, zero_unused
from vllm_ascend_k3.ops.triton.settings import settings_for
from vllm_ascend_k3.ops.triton.warpgroup import after_prefetch, thread_sums

_NO_SCORE = tl.constexpr(-1e30)
# Weights up to this sum leave float32 room for the values.
_HEAVIEST = tl.constexpr(2.0**60)
# The widest key whose tiles fit shared memory beside the queries of `attend_wide`.
_WIDEST_KEY = 576
# These change from step to step, in value or in alignment, and must not cause a new compilation.
_BATCH = ["lengths", "plan", "offsets", "requests", "tokens", "longest"]


@triton.jit
def _length(lengths: tensor, request: tensor, requests: tensor, longest: tensor) -> tensor:
    length = tl.load(lengths + request, request < requests, other=0)
    return tl.minimum(tl.maximum(length, 0), longest).to(tl.int32)


@triton.jit
def _tile_number(before: tensor, request: tensor, TILE: tl.constexpr) -> tensor:
    """Of a request's first tile. The one number that each may leave unused pays for its start and end."""
    return tl.minimum(tl.maximum(before, 0) // TILE, 1 << 30).to(tl.int32) + request


@triton.jit
def _first_tile(
    request: tensor, lengths: tensor, plan: tensor, requests: tensor, longest: tensor, REQUESTS: tl.constexpr,
    TILE: tl.constexpr,
) -> tensor:  # fmt: skip
    if plan is None:
        before = tl.sum(_length(lengths, tl.arange(0, REQUESTS), request, longest).to(tl.int64), 0)
    else:
        before = tl.load(plan + request)
    return _tile_number(before, request, TILE)


@triton.jit
def _span(
    request: tensor, lengths: tensor, plan: tensor, requests: tensor, longest: tensor, REQUESTS: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple:  # fmt: skip
    """A request's length, and its run of tile numbers, which a plan for other lengths may cut short."""
    length = _length(lengths, request, requests, longest)
    start = _first_tile(request, lengths, plan, requests, longest, REQUESTS, TILE)
    end = start + tl.cdiv(length, TILE)
    if plan is not None:
        end = tl.minimum(end, _first_tile(request + 1, lengths, plan, requests, longest, REQUESTS, TILE))
    return length, start, end


@triton.jit
def _queries(offsets: tensor, request: tensor, tokens: tensor, REQUESTS: tl.constexpr) -> tuple:
    if offsets is None:
        first, end = request, request + 1
    else:
        first, end = bounds(offsets, request, tokens, REQUESTS)
    return first, end


@triton.jit
def _cached(
    x: tensor, x_page: tensor, x_row: tensor, page: tensor, first: tensor, count: tensor,
    WIDTH: tl.constexpr, TILE: tl.constexpr, DESCRIPTORS: tl.constexpr,
) -> tensor:  # fmt: skip
    """`count` rows from the `first` of a page. What follows them may be NaN, so it is never loaded.

    A descriptor has no mask, so its tile ends with those rows. It gives zeros for what lies outside.
    """
    if DESCRIPTORS:
        rows = x.load([page, first + count - TILE, 0]).reshape(TILE, WIDTH)
    else:
        steps = tl.arange(0, TILE)[:, None]
        x += page.to(tl.int64) * x_page
        places = x + (first + steps).to(tl.int64) * x_row + tl.arange(0, WIDTH)[None, :]
        rows = tl.load(places, steps < tl.where(page >= 0, count, 0), other=0.0)
    return rows


@triton.jit
def _add_tile(
    total: tensor, mass: tensor, highest: tensor, coming: tensor, tile: tensor, rescales: tensor,
    query: tensor, query_rope: tensor, kv: tensor, kv_page: tensor, kv_row: tensor, kr: tensor,
    kr_page: tensor, kr_row: tensor, pages: tensor, table: tensor, scale: tensor,
    length: tensor, seen: tensor, stop: tensor,
    QUERIES: tl.constexpr, PAGE: tl.constexpr, TILE: tl.constexpr, STAGES: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
) -> tuple:  # fmt: skip
    """Its first four arguments, a tile later. The score `highest` has a weight of 1."""
    first = tile * TILE
    count = tl.minimum(length - first, TILE)
    page = tl.where((coming >= 0) & (coming < pages), coming, -1).to(tl.int32)
    # Looked up a turn early, the page takes none of the pipeline's stages.
    coming = tl.load(table + (first + TILE) // PAGE, tile + 1 < stop, other=0)
    latent = _cached(kv, kv_page, kv_row, page, first % PAGE, count, query.shape[1], TILE, DESCRIPTORS)
    rope = _cached(kr, kr_page, kr_row, page, first % PAGE, count, query_rope.shape[1], TILE, DESCRIPTORS)
    rope = tl.trans(rope)
    if after_prefetch(first, STAGES):
        # One product that feeds another is not shared between warpgroups. The sum and the `if` part them.
        scores = dot(query, tl.trans(latent)) * scale + dot(query_rope, rope) * scale
        if length - first < TILE + QUERIES - 1:
            place = tl.arange(0, TILE)[None, :] + (count - TILE if DESCRIPTORS else 0)
            scores = tl.where((place >= 0) & (place < seen[:, None] - first), scores, float("-inf"))
        if rescales:
            peak = tl.maximum(highest, tl.max(scores, 1))
            fade = tl.exp2(highest - peak)[:, None]
            total, mass, highest = total * fade, mass * fade, peak
        shares = tl.exp2(scores - highest[:, None])
        mass += shares if mass.shape[1] == TILE else thread_sums(shares)
        total = dot(rounded(shares, latent.dtype), latent, total)
    return total, mass, highest, coming


@triton.jit
def _attend(
    query: tensor, query_rope: tensor, kv: tensor, kv_page: tensor, kv_row: tensor, kr: tensor,
    kr_page: tensor, kr_row: tensor, pages: tensor, table: tensor, scale: tensor,
    length: tensor, seen: tensor, begin: tensor, stop: tensor, rescales: tensor,
    QUERIES: tl.constexpr, PAGE: tl.constexpr, TILE: tl.constexpr, STAGES: tl.constexpr,
    DESCRIPTORS: tl.constexpr, WIDE: tl.constexpr,
) -> tuple:  # fmt: skip
    """Each row's softmax over its first `seen` keys in these tiles, its mass, and the score that weighs 1."""
    ROWS: tl.constexpr = query.shape[0]
    total, mass = tl.zeros(query.shape, tl.float32), tl.zeros((ROWS, 8 if WIDE else TILE), tl.float32)
    highest, coming = tl.full((ROWS,), _NO_SCORE, tl.float32), tl.load(table + begin * TILE // PAGE)
    if WIDE:
        # Hoisting from this loop would overflow the registers. triton-ascend lacks the option against it.
        for tile in tl.range(begin, stop, num_stages=STAGES, disable_licm=True):
            total, mass, highest, coming = _add_tile(
                total, mass, highest, coming, tile, rescales | (tile == begin), query, query_rope, kv,
                kv_page, kv_row, kr, kr_page, kr_row, pages, table, scale, length, seen, stop, QUERIES, PAGE,
                TILE, STAGES, DESCRIPTORS,
            )  # fmt: skip
    else:
        for tile in tl.range(begin, stop, num_stages=STAGES):
            total, mass, highest, coming = _add_tile(
                total, mass, highest, coming, tile, True, query, query_rope, kv, kv_page, kv_row, kr, kr_page,
                kr_row, pages, table, scale, length, seen, stop, QUERIES, PAGE, TILE, STAGES, DESCRIPTORS,
            )  # fmt: skip
    mass = tl.maximum(tl.sum(mass, 1), 1.0)  # It is less only in a row that saw no key.
    return total * (1 / mass)[:, None], mass, highest


@triton.jit(do_not_specialize=[*_BATCH, "pages", "table_request"])
def share_out(
    q: tensor, q_row: tl.constexpr, qr: tensor, qr_row: tl.constexpr,
    kv: tensor, kv_page: tensor, kv_row: tensor, kr: tensor, kr_page: tensor, kr_row: tensor, pages: tensor,
    table: tensor, table_request: tensor, scale: tensor, parts: tensor, masses: tensor,
    lengths: tensor, plan: tensor, offsets: tensor, requests: tensor, tokens: tensor, longest: tensor,
    workers: tensor, REQUESTS: tl.constexpr, QUERIES: tl.constexpr, HEADS: tl.constexpr, RANK: tl.constexpr,
    ROPE: tl.constexpr, PAGE: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
    DESCRIPTORS: tl.constexpr, WIDE: tl.constexpr = False,
) -> None:  # fmt: skip
    worker, index = tl.program_id(1), tl.arange(0, REQUESTS)
    if plan is None:
        sums = tl.cumsum(_length(lengths, index, requests, longest).to(tl.int64), 0)
    else:
        sums = tl.load(plan + 1 + index, index < requests, other=0)
    ends = _tile_number(sums, index + 1, TILE)
    share = tl.cdiv(_first_tile(requests, lengths, plan, requests, longest, REQUESTS, TILE), workers)
    low, high = worker * share, (worker + 1) * share
    done = tl.sum(((ends <= low) & (index < requests)).to(tl.int32), 0)
    last = tl.sum(((ends < high) & (index < requests)).to(tl.int32), 0)
    # Float16 has no room for weights far above 1.
    request, rescales = done, tl.full((), q.dtype.element_ty == tl.float16, tl.int1)
    while request < tl.minimum(last + 1, requests):
        again = tl.full((), False, tl.int1)
        length, start, end = _span(request, lengths, plan, requests, longest, REQUESTS, TILE)
        first, after = _queries(offsets, request, tokens, REQUESTS)
        count, first_row = after - first, tl.program_id(0) * ROWS
        if (
            (tl.maximum(low, start) < tl.minimum(high, end))
            & (first_row < count * HEADS)
            & (count <= QUERIES)
        ):
            rows, filled = tl.arange(0, ROWS), count * HEADS - first_row
            rank, rope = tl.arange(0, RANK)[None, :], tl.arange(0, ROPE)[None, :]
            top, row, real = (
                first.to(tl.int64) * HEADS + first_row,
                rows[:, None].to(tl.int64),
                rows[:, None] < filled,
            )
            query = tl.load(q + top * q_row + (row * q_row + rank), real, other=0.0)
            query_rope = tl.load(qr + top * qr_row + (row * qr_row + rope), real, other=0.0)
            mix, mass, highest = _attend(
                query, query_rope, kv, kv_page, kv_row, kr, kr_page, kr_row, pages,
                table + request.to(tl.int64) * table_request, scale, length,
                length - tl.maximum(count - 1 - (first_row + rows) // HEADS, 0), tl.maximum(low - start, 0),
                tl.where(high < end, high - start, tl.cdiv(length, TILE)), rescales, QUERIES, PAGE, TILE,
                STAGES, DESCRIPTORS, WIDE,
            )  # fmt: skip
            part = (worker + request).to(tl.int64) * (QUERIES * HEADS) + first_row
            tl.store(parts + part * RANK + (rows[:, None] * RANK + rank), rounded(mix, query.dtype), real)
            tl.store(masses + part + rows, highest + tl.log2(mass), rows < filled)
            if WIDE:
                again = (tl.max(mass, 0) > _HEAVIEST) & ~rescales
        request, rescales = request + tl.where(again, 0, 1), rescales | again


@triton.jit(do_not_specialize=_BATCH)
def merge(
    parts: tensor, masses: tensor,
    lengths: tensor, plan: tensor, offsets: tensor, requests: tensor, tokens: tensor, longest: tensor,
    workers: tensor, out: tensor, REQUESTS: tl.constexpr, QUERIES: tl.constexpr, HEADS: tl.constexpr,
    RANK: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program is a block of channels in one row of a request. No parts give zeros."""
    BLOCKS: tl.constexpr = RANK // BLOCK
    request, row = (
        tl.program_id(0) // (QUERIES * HEADS * BLOCKS),
        tl.program_id(0) // BLOCKS % (QUERIES * HEADS),
    )
    channels = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    share = tl.cdiv(_first_tile(requests, lengths, plan, requests, longest, REQUESTS, TILE), workers)
    _, start, end = _span(request, lengths, plan, requests, longest, REQUESTS, TILE)
    first, after = _queries(offsets, request, tokens, REQUESTS)
    fits = after - first <= QUERIES
    if fits & (row < (after - first) * HEADS):
        stop = tl.where(start < end, tl.minimum(tl.cdiv(end, share), workers) + request, 0)
        highest, mass, total = tl.full((), _NO_SCORE, tl.float32), 0.0, tl.zeros((BLOCK,), tl.float32)
        for begin in range(start // share + request, stop, PARTS):
            part = begin + tl.arange(0, PARTS)
            logs = tl.load(masses + part * (QUERIES * HEADS) + row, part < stop, other=_NO_SCORE)
            rows = parts + (part[:, None].to(tl.int64) * (QUERIES * HEADS) + row) * RANK
            values = tl.load(rows + channels[None, :], part[:, None] < stop, other=0.0).to(tl.float32)
            peak = tl.maximum(highest, tl.max(logs, 0))
            fade, shares = tl.exp2(highest - peak), tl.exp2(logs - peak)
            total = total * fade + tl.sum(values * shares[:, None], 0)
            mass, highest = mass * fade + tl.sum(shares, 0), peak
        total *= 1 / tl.maximum(mass, 1.0)
        tl.store(
            out + (first.to(tl.int64) * HEADS + row) * RANK + channels, rounded(total, out.dtype.element_ty)
        )
    if False if offsets is None else row < HEADS:
        zero_unused(out + row * RANK + channels, request, requests, first, after, tokens, fits, HEADS * RANK)


def _aligned(x: Tensor) -> bool:
    return all(size > 0 and size % 8 == 0 for size in x.stride()[:2]) and x.data_ptr() % 16 == 0


def mla_decode_unsupported_reason(dtype: torch.dtype, widths: tuple[int, int], page_size: int) -> str | None:
    if dtype == torch.float32:
        return "the cache is torch.float32, and its kernel takes 16 bits"
    if page_size % 16 or not set(widths) <= {16, 32, 64, 128, 256, 512}:
        accepted = "powers of two from 16 to 512 in pages of a multiple of 16"
        return f"the widths are {widths} in pages of {page_size}, and it takes {accepted}"
    return None


def mla_decode(
    query: Tensor, query_rope: Tensor, cache: LatentCache, cu_seqlens_q: Tensor | None, max_seqlen_q: int,
    cu_seqlens_k: Tensor | None, scale: float, out: Tensor,
) -> None:  # fmt: skip
    (tokens, heads, rank), (pages, page, rope), device = out.shape, cache.kr.shape, out.device
    settings, requests, rows = settings_for(device), len(cache.lengths), max_seqlen_q * heads
    wide = rows > settings.attend["ROWS"] and rank + rope <= _WIDEST_KEY
    tuning = dict(settings.attend_wide if wide else settings.attend)
    groups, tile = triton.cdiv(rows, tuning["ROWS"]), math.gcd(page, tuning.pop("TILE"))
    workers = max(tuning.pop("workers") // groups, 1)
    descriptors = settings.descriptors and _aligned(cache.kv) and _aligned(cache.kr)
    kv, kr = (
        (described(x, 1, tile, x.shape[2]) if descriptors else x, *x.stride()[:2])
        for x in (cache.kv, cache.kr)
    )
    batch = (
        out.new_empty(workers + requests, rows, rank),
        out.new_empty(workers + requests, rows, dtype=torch.float32),
        *map(dense, (cache.lengths, cu_seqlens_k, cu_seqlens_q)),
        requests, tokens, cache.block_table.shape[1] * page, workers,
    )  # fmt: skip
    shape = dict(REQUESTS=padded(requests), QUERIES=max_seqlen_q, HEADS=heads, RANK=rank, TILE=tile)
    run(
        share_out, (groups, workers), device, *strided(query.flatten(0, 1), 1),
        *strided(query_rope.flatten(0, 1), 1), *kv, *kr, pages, *strided(cache.block_table, 1),
        scale * math.log2(math.e), *batch, ROPE=rope, PAGE=page, DESCRIPTORS=descriptors, **shape, **tuning,
    )  # fmt: skip
    tuning = dict(settings.merge_wide if wide else settings.merge)
    tuning["BLOCK"] = min(tuning["BLOCK"], rank)
    run(merge, (requests * rows * rank // tuning["BLOCK"],), device, *batch, out, **shape, **tuning)
