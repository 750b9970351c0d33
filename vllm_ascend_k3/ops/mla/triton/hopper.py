"""MLA's decode for many rows on Hopper, in Gluon. A program takes 64 rows through a worker's tiles.

Its warps have two roles, so that the products of one tile overlap the softmax of another:

    `_score`, 4 warps    S = Q K^T, and its running softmax P         Q stays in their registers
    `_mix`, 8 warps      O = O * fade + P V, and the next fetch       O stays in theirs

So shared memory is free for a ring of three tiles of 64 keys:

    latents      3 x 64 KiB    K, which is also V
    ropes        3 x 8 KiB     the rest of K, and then P
    fades        3 x 256 B
    loaded       3 barriers    from the copy engine to `_score`
    scored       3 barriers    from `_score` to `_mix`
    query        10 KiB        Q's rope part, and its last 16 channels

The registers are as full as shared memory. Products cannot use 26 of a thread's registers. So `_mix` needs
160 of them, which leaves `_score` 184: 32 for S and 124 for Q. That is why 16 channels of Q stay behind.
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
    tma,
    warpgroup_mma,
    warpgroup_mma_accumulator,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from vllm_ascend_k3.ops.mla.triton.splits import BATCH, NO_SCORE, keys_seen, queries_of, run_of, tiles_in_run
from vllm_ascend_k3.ops.triton.gluon import indices

_ROWS, _TILE, _RANK, _ROPE, _STAGES = (gl.constexpr(size) for size in (64, 64, 512, 64, 3))
_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_TOTALS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 256, 16]))
# A row's scores may pass the one that weighs 1 by so much, in log2. Then few tiles have to rescale O.
_SLACK = gl.constexpr(8.0)
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
# The roles share 3 x 168 registers. Fused with the scale, a row's highest score would not weigh exactly 1.
OPTIONS = dict(num_warps=8, maxnreg=168, enable_fp_fusion=False)


def described(x: Tensor) -> TensorDescriptor:
    """A descriptor for one tile from a page of `x`."""
    layout = gl.NVMMASharedLayout(128, 16, rank=3)
    return TensorDescriptor.from_tensor(x, [1, _TILE.value, x.shape[2]], layout)


@gluon.jit
def _shift(tile: tensor, length: tensor) -> tensor:
    """What follows the last key may be NaN, so the last tile moves back until it ends with that key."""
    return gl.minimum(length - (tile + 1) * _TILE, 0)


@gluon.jit
def _look_up(table: tensor, tile: tensor, stop: tensor, PAGE: gl.constexpr) -> tensor:
    return gl.load(table + tile // (PAGE // _TILE), tile < stop, other=0)


@gluon.jit
def _fetch(
    ring: gl.tuple, cache: gl.tuple, page: tensor, tile: tensor, tiles: gl.tuple, PAGE: gl.constexpr
) -> None:
    """What lies outside a page, or outside the cache, reads as zeros."""
    latents, ropes, _, loaded, _ = ring
    begin, stop, length = tiles
    page = gl.where((page >= 0) & (page < cache[0].shape[0]), page, -1).to(gl.int32)
    row, stage = tile * _TILE % PAGE + _shift(tile, length), (tile - begin) % _STAGES
    barrier = loaded.index(stage)
    mbarrier.expect(barrier, 2 * _TILE * (_RANK + _ROPE), tile < stop)
    tma.async_copy_global_to_shared(cache[0], [page, row, 0], barrier, latents.index(stage), tile < stop)
    tma.async_copy_global_to_shared(cache[1], [page, row, 0], barrier, ropes.index(stage), tile < stop)


@gluon.jit
def _load_rows(x: tensor, x_row: tensor, filled: tensor, WIDTH: gl.constexpr, LAYOUT: gl.constexpr) -> tensor:
    """The last row stands in for those that are missing."""
    rows, columns = indices(_ROWS, WIDTH, LAYOUT)
    return gl.load(x + gl.minimum(rows, filled - 1).to(gl.int64) * x_row + columns)


@gluon.jit
def _load_query(q: tensor, q_row: gl.constexpr, qr: tensor, qr_row: gl.constexpr, filled: tensor) -> gl.tuple:
    """In pieces whose widths are powers of two: from 256 to 16 channels, the last 16, and the rope part."""
    pieces: gl.tuple = ()
    for piece in gl.static_range(5):
        first = q + (_RANK - (_RANK >> piece))
        pieces += (_load_rows(first, q_row, filled, 256 >> piece, gl.DotOperandLayout(0, _SCORES, 2)),)
    last = _load_rows(q + (_RANK - 16), q_row, filled, 16, _SCORES)
    rope = _load_rows(qr, qr_row, filled, _ROPE, _SCORES)
    pieces += (gl.allocate_shared_memory(last.dtype, last.shape, gl.NVMMASharedLayout(32, 16), last),)
    rope = gl.allocate_shared_memory(rope.dtype, rope.shape, _SWIZZLED, rope)
    fence_async_shared()
    return pieces, rope


@gluon.jit
def _start_scores(query: gl.tuple, latent: Shared, rope: Shared) -> warpgroup_mma_accumulator:
    pieces, query_rope = query
    scores = gl.zeros([_ROWS, _TILE], gl.float32, _SCORES)
    scores = warpgroup_mma(query_rope, rope.permute([1, 0]), scores, use_acc=False, is_async=True)
    for piece in gl.static_range(len(pieces)):
        keys = latent.slice(_RANK - (_RANK >> piece), pieces[piece].shape[1], 1)
        scores = warpgroup_mma(pieces[piece], keys.permute([1, 0]), scores, is_async=True)
    return scores


@gluon.jit
def _score(
    ring: gl.tuple, tiles: gl.tuple, q: tensor, q_row: gl.constexpr, qr: tensor, qr_row: gl.constexpr,
    count: tensor, scale: tensor, masses: tensor, HEADS: gl.constexpr,
) -> None:  # fmt: skip
    latents, ropes, fades, loaded, scored = ring
    begin, stop, length = tiles
    EACH_ROW: gl.constexpr = gl.SliceLayout(1, _SCORES)
    first_row, rows = gl.program_id(0) * _ROWS, gl.arange(0, _ROWS, EACH_ROW)
    highest, mass = gl.full([_ROWS], NO_SCORE, gl.float32, EACH_ROW), gl.zeros([_ROWS], gl.float32, EACH_ROW)

    # 2. The queries, while the first tiles are on their way.
    query = _load_query(q, q_row, qr, qr_row, count * HEADS - first_row)

    # The ending is the last tile, and any other that some row does not see whole.
    edge = gl.minimum(gl.maximum((length - count + 1) // _TILE, begin), stop - 1)
    for ending in gl.static_range(2):
        for tile in range(edge if ending else begin, stop if ending else edge):
            # 3. A tile's scores. Only then does `_mix` get the tile before, to work on during the softmax.
            stage = (tile - begin) % _STAGES
            mbarrier.wait(loaded.index(stage), (tile - begin) // _STAGES & 1)
            scores = _start_scores(query, latents.index(stage), ropes.index(stage))
            mbarrier.arrive(scored.index((stage + _STAGES - 1) % _STAGES), pred=tile > begin)
            scores = warpgroup_mma_wait(0, [scores]) * scale
            if ending:
                seen = keys_seen(first_row + rows, length, count, HEADS) - tile * _TILE
                place = gl.arange(0, _TILE, gl.SliceLayout(0, _SCORES))[None, :] + _shift(tile, length)
                scores = gl.where((place >= 0) & (place < seen[:, None]), scores, float("-inf"))

            # 4. Their softmax. The ending leaves a mass of 1, or 0 in a row that saw no key.
            peak = gl.max(scores, 1)
            peak = gl.where(peak > highest + _SLACK, peak, highest)
            fade, shares = gl.exp2(highest - peak), gl.exp2(scores - peak[:, None])
            highest, mass = peak, mass * fade + gl.sum(shares, 1)
            if ending:
                whole = gl.maximum(mass, 1.0)
                fade, shares = fade / whole, shares * (1 / whole)[:, None]
                highest, mass = highest + gl.log2(whole), gl.minimum(mass, 1.0)

            # 5. The weights replace the keys' rope part, once all four warps have read that.
            tl.debug_barrier()
            ropes.index(stage).store(shares.to(ropes.dtype))
            fades.index(stage).store(fade)
            fence_async_shared()
            tl.debug_barrier()
    mbarrier.arrive(scored.index((stop - 1 - begin) % _STAGES))
    gl.store(masses + rows, highest, first_row + rows < count * HEADS)


@gluon.jit
def _mix(ring: gl.tuple, tiles: gl.tuple, cache: gl.tuple, table: tensor, PAGE: gl.constexpr) -> gl.tuple:
    latents, ropes, fades, _, scored = ring
    begin, stop, _ = tiles
    # 1. The ring fills.
    pages: gl.tuple = ()
    for ahead in gl.static_range(_STAGES):
        pages += (_look_up(table, begin + ahead, stop, PAGE),)
    for ahead in gl.static_range(_STAGES):
        _fetch(ring, cache, pages[ahead], begin + ahead, tiles, PAGE)

    total = gl.zeros([_ROWS, _RANK], gl.float32, _TOTALS)
    for tile in range(begin, stop):
        # 6. A tile's weights meet its values. Then its stage takes the next tile.
        page, stage = _look_up(table, tile + _STAGES, stop, PAGE), (tile - begin) % _STAGES
        mbarrier.wait(scored.index(stage), (tile - begin) // _STAGES & 1)
        # Each warp looks at all the fades, so that they agree without a barrier.
        fade = fades.index(stage).load(gl.SliceLayout(0, gl.BlockedLayout([1, 2], [1, 32], [8, 1], [1, 0])))
        if gl.max((fade != 1).to(gl.int32), 0):
            total *= fades.index(stage).load(gl.SliceLayout(1, _TOTALS))[:, None]
        total = warpgroup_mma(ropes.index(stage), latents.index(stage), total)
        tl.debug_barrier()
        _fetch(ring, cache, page, tile + _STAGES, tiles, PAGE)
    return (total,)


@gluon.jit(do_not_specialize=[*BATCH, "table_request"])
def share_out_wide(
    q: tensor, q_row: gl.constexpr, qr: tensor, qr_row: gl.constexpr, kv: tensor_descriptor,
    kr: tensor_descriptor, table: tensor, table_request: tensor, scale: tensor, parts: tensor, masses: tensor,
    lengths: tensor, plan: tensor, offsets: tensor, requests: tensor, tokens: tensor, longest: tensor,
    workers: tensor, REQUESTS: gl.constexpr, QUERIES: gl.constexpr, HEADS: gl.constexpr, PAGE: gl.constexpr,
) -> None:  # fmt: skip
    worker, first_row = gl.program_id(1), gl.program_id(0) * _ROWS
    index = gl.arange(0, REQUESTS, gl.BlockedLayout([1], [32], [8], [0]))
    low, high, done, end = run_of(worker, workers, lengths, plan, requests, longest, index, _TILE)
    for each in range(done, end):
        request = gl.cast(each, gl.int32)
        length, begin, stop = tiles_in_run(request, low, high, lengths, plan, requests, longest, index, _TILE)
        first, after = queries_of(offsets, request, tokens, index)
        count = after - first
        if (begin < stop) & (first_row < count * HEADS) & (count <= QUERIES):
            latents = gl.allocate_shared_memory(kv.dtype, [_STAGES, _TILE, _RANK], _SWIZZLED)
            ropes = gl.allocate_shared_memory(kv.dtype, [_STAGES, _TILE, _ROPE], _SWIZZLED)
            fades = gl.allocate_shared_memory(
                gl.float32, [_STAGES, _ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0])
            )
            loaded = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
            scored = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
            for stage in gl.static_range(_STAGES):
                mbarrier.init(loaded.index(stage), 1)
                mbarrier.init(scored.index(stage), 1)
            fence_async_shared()
            ring, tiles = (latents, ropes, fades, loaded, scored), (begin, stop, length)
            top, pages = first.to(gl.int64) * HEADS + first_row, table + request.to(gl.int64) * table_request
            own, own_rope = q + top * q_row, qr + top * qr_row
            part = (worker + request).to(gl.int64) * (QUERIES * HEADS) + first_row
            (total,) = gl.warp_specialize(
                [
                    (_mix, (ring, tiles, (kv, kr), pages, PAGE)),
                    (_score, (ring, tiles, own, q_row, own_rope, qr_row, count, scale, masses + part, HEADS)),
                ],
                worker_num_warps=[4],
                worker_num_regs=[184],
            )
            for stage in gl.static_range(_STAGES):
                mbarrier.invalidate(loaded.index(stage))
                mbarrier.invalidate(scored.index(stage))

            # 7. The part leaves in whole rows.
            STORED: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [8, 1], [1, 0])
            rows, columns = indices(_ROWS, _RANK, STORED)
            mix, real = gl.convert_layout(total.to(kv.dtype), STORED), first_row + rows < count * HEADS
            gl.store(parts + part * _RANK + (rows * _RANK + columns), mix, real)
