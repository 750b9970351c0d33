"""MLA's decode. `share_out` takes the softmax over each of the parts in `splits`, and `merge` joins them.

The heads of all of a request's tokens are the rows of one matrix, so drafts read the cache no more often than
one token does, as long as they fit a program's ROWS. For more rows, Hopper has a kernel of its own.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from vllm_ascend_k3.ops.mla.operands import LatentCache
from vllm_ascend_k3.ops.mla.triton.splits import (
    BATCH,
    NO_SCORE,
    first_tile,
    keys_seen,
    queries_of,
    run_of,
    span,
    tiles_in_run,
)
from vllm_ascend_k3.ops.triton.launch import dense, describable, described, padded, run, strided
from vllm_ascend_k3.ops.triton.numbers import dot, rounded
from vllm_ascend_k3.ops.triton.sequences import zero_unused
from vllm_ascend_k3.ops.triton.settings import settings_for
from vllm_ascend_k3.ops.triton.warpgroup import after_prefetch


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
def _attend(
    query: tensor, query_rope: tensor, kv: tensor, kv_page: tensor, kv_row: tensor, kr: tensor,
    kr_page: tensor, kr_row: tensor, pages: tensor, table: tensor, scale: tensor,
    length: tensor, seen: tensor, begin: tensor, stop: tensor,
    QUERIES: tl.constexpr, PAGE: tl.constexpr, TILE: tl.constexpr, STAGES: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
) -> tuple:  # fmt: skip
    """The softmax of each row over its first `seen` keys in these tiles, and the log2 of its mass."""
    ROWS: tl.constexpr = query.shape[0]
    total, mass = tl.zeros(query.shape, tl.float32), tl.zeros((ROWS, TILE), tl.float32)
    # Looked up a turn early, the page takes none of the pipeline's stages.
    highest, coming = tl.full((ROWS,), NO_SCORE, tl.float32), tl.load(table + begin * TILE // PAGE)
    for tile in tl.range(begin, stop, num_stages=STAGES):
        first = tile * TILE
        count = tl.minimum(length - first, TILE)
        page = tl.where((coming >= 0) & (coming < pages), coming, -1).to(tl.int32)
        coming = tl.load(table + (first + TILE) // PAGE, tile + 1 < stop, other=0)
        latent = _cached(kv, kv_page, kv_row, page, first % PAGE, count, query.shape[1], TILE, DESCRIPTORS)
        rope = _cached(kr, kr_page, kr_row, page, first % PAGE, count, query_rope.shape[1], TILE, DESCRIPTORS)
        rope = tl.trans(rope)
        if after_prefetch(first, STAGES):
            # One product that feeds another is not shared between warps. The sum and the `if` part them.
            scores = dot(query, tl.trans(latent)) * scale + dot(query_rope, rope) * scale
            if length - first < TILE + QUERIES - 1:
                place = tl.arange(0, TILE)[None, :] + (count - TILE if DESCRIPTORS else 0)
                scores = tl.where((place >= 0) & (place < seen[:, None] - first), scores, float("-inf"))
            peak = tl.maximum(highest, tl.max(scores, 1))
            fade, shares = tl.exp2(highest - peak)[:, None], tl.exp2(scores - peak[:, None])
            mass, highest = mass * fade + shares, peak
            total = dot(rounded(shares, latent.dtype), latent, total * fade)
    mass = tl.maximum(tl.sum(mass, 1), 1.0)  # It is less only in a row that saw no key.
    return total * (1 / mass)[:, None], highest + tl.log2(mass)


@triton.jit(do_not_specialize=[*BATCH, "pages", "table_request"])
def share_out(
    q: tensor, q_row: tl.constexpr, qr: tensor, qr_row: tl.constexpr,
    kv: tensor, kv_page: tensor, kv_row: tensor, kr: tensor, kr_page: tensor, kr_row: tensor, pages: tensor,
    table: tensor, table_request: tensor, scale: tensor, parts: tensor, masses: tensor,
    lengths: tensor, plan: tensor, offsets: tensor, requests: tensor, tokens: tensor, longest: tensor,
    workers: tensor, REQUESTS: tl.constexpr, QUERIES: tl.constexpr, HEADS: tl.constexpr, RANK: tl.constexpr,
    ROPE: tl.constexpr, PAGE: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
) -> None:  # fmt: skip
    worker, index = tl.program_id(1), tl.arange(0, REQUESTS)
    low, high, done, end = run_of(worker, workers, lengths, plan, requests, longest, index, TILE)
    for each in range(done, end):
        request = tl.cast(each, tl.int32)
        length, begin, stop = tiles_in_run(request, low, high, lengths, plan, requests, longest, index, TILE)
        first, after = queries_of(offsets, request, tokens, index)
        count, first_row = after - first, tl.program_id(0) * ROWS
        if (begin < stop) & (first_row < count * HEADS) & (count <= QUERIES):
            rows, filled = tl.arange(0, ROWS), count * HEADS - first_row
            rank, rope = tl.arange(0, RANK)[None, :], tl.arange(0, ROPE)[None, :]
            top, row, real = (
                first.to(tl.int64) * HEADS + first_row,
                rows[:, None].to(tl.int64),
                rows[:, None] < filled,
            )
            query = tl.load(q + top * q_row + (row * q_row + rank), real, other=0.0)
            query_rope = tl.load(qr + top * qr_row + (row * qr_row + rope), real, other=0.0)
            mix, mass = _attend(
                query, query_rope, kv, kv_page, kv_row, kr, kr_page, kr_row, pages,
                table + request.to(tl.int64) * table_request, scale, length,
                keys_seen(first_row + rows, length, count, HEADS), begin, stop, QUERIES, PAGE, TILE, STAGES,
                DESCRIPTORS,
            )  # fmt: skip
            part = (worker + request).to(tl.int64) * (QUERIES * HEADS) + first_row
            tl.store(parts + part * RANK + (rows[:, None] * RANK + rank), rounded(mix, query.dtype), real)
            tl.store(masses + part + rows, mass, rows < filled)


@triton.jit(do_not_specialize=BATCH)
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
    index = tl.arange(0, REQUESTS)
    share = tl.cdiv(first_tile(requests, lengths, plan, requests, longest, index, TILE), workers)
    _, start, end = span(request, lengths, plan, requests, longest, index, TILE)
    first, after = queries_of(offsets, request, tokens, index)
    fits = after - first <= QUERIES
    if fits & (row < (after - first) * HEADS):
        stop = tl.where(start < end, tl.minimum(tl.cdiv(end, share), workers) + request, 0)
        highest, mass, total = tl.full((), NO_SCORE, tl.float32), 0.0, tl.zeros((BLOCK,), tl.float32)
        for begin in range(start // share + request, stop, PARTS):
            part = begin + tl.arange(0, PARTS)
            logs = tl.load(masses + part * (QUERIES * HEADS) + row, part < stop, other=NO_SCORE)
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
    descriptors = settings.descriptors and describable(cache.kv) and describable(cache.kr)
    wide = settings.hopper and descriptors and (rank, rope, page % 64) == (512, 64, 0)
    wide &= rows > settings.attend["ROWS"]
    tuning = dict(dict(ROWS=64, TILE=64, workers=settings.processors) if wide else settings.attend)
    groups, tile = triton.cdiv(rows, tuning["ROWS"]), math.gcd(page, tuning.pop("TILE"))
    workers = max(tuning.pop("workers") // groups, 1)
    batch = (
        out.new_empty(workers + requests, rows, rank),
        out.new_empty(workers + requests, rows, dtype=torch.float32),
        *map(dense, (cache.lengths, cu_seqlens_k, cu_seqlens_q)),
        requests, tokens, cache.block_table.shape[1] * page, workers,
    )  # fmt: skip
    shape = dict(REQUESTS=padded(requests), QUERIES=max_seqlen_q, HEADS=heads)
    queries = *strided(query.flatten(0, 1), 1), *strided(query_rope.flatten(0, 1), 1)
    common = *strided(cache.block_table, 1), scale * math.log2(math.e), *batch
    if wide:
        from vllm_ascend_k3.ops.mla.triton import hopper  # triton-ascend lacks Gluon.

        run(
            hopper.share_out_wide, (groups, workers), device, *queries, hopper.described(cache.kv),
            hopper.described(cache.kr), *common, PAGE=page, **shape, **hopper.OPTIONS,
        )  # fmt: skip
    else:
        kv, kr = (
            (described(x, 1, tile, x.shape[2]) if descriptors else x, *x.stride()[:2])
            for x in (cache.kv, cache.kr)
        )
        run(
            share_out, (groups, workers), device, *queries, *kv, *kr, pages, *common, RANK=rank, ROPE=rope,
            PAGE=page, TILE=tile, DESCRIPTORS=descriptors, **shape, **tuning,
        )  # fmt: skip
    tuning = dict(settings.merge_wide if rows > settings.attend["ROWS"] else settings.merge)
    tuning["BLOCK"] = min(tuning["BLOCK"], rank)
    programs = requests * rows * rank // tuning["BLOCK"]
    run(merge, (programs,), device, *batch, out, RANK=rank, TILE=tile, **shape, **tuning)
