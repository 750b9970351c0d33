"""MLA's operators in plain PyTorch."""

from itertools import pairwise

import torch
from torch import Tensor

from vllm_ascend_k3.ops.mla.fractal_nz import as_matrix
from vllm_ascend_k3.ops.mla.operands import (
    CACHE_CHUNK,
    LatentCache,
    Norm,
    PagedCache,
    Projection,
    Prolog,
    PrologOutputs,
)
from vllm_ascend_k3.ops.norm.torch import inverse_root


def _project(x: Tensor, x_scales: Tensor | None, projection: Projection) -> Tensor:
    sums = x.float() @ as_matrix(projection.weight).float()
    if x_scales is None or projection.scales is None:
        return sums
    return sums * projection.scales.flatten() * x_scales.reshape(-1, 1)


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    return (
        x * inverse_root(x.square().mean(-1, keepdim=True) + norm.epsilon) * (norm.gamma.float() * norm.scale)
    )


def _rotate(x: Tensor, p: Prolog) -> Tensor:
    """`x` is [T, heads, rope_dim]. Its pairs come out as two halves."""
    if p.sin is None or p.cos is None:
        return x
    a, b = x[..., 0::2].float(), x[..., 1::2].float()
    return torch.cat([a, b], dim=-1) * p.cos[:, None] + torch.cat([-b, a], dim=-1) * p.sin[:, None]


def _write(pool: Tensor, keys: Tensor, cache: PagedCache) -> None:
    pages, page_size = pool.shape[:2]
    slots = cache.slots.long()
    live = (slots >= 0) & (slots < pages * page_size)
    rows = pool.view(pages, -1, page_size, CACHE_CHUNK).transpose(1, 2) if cache.nz else pool
    slots, keys = slots[live], keys[live].to(pool.dtype).view(-1, *rows.shape[2:])
    targets, offsets = slots // page_size, slots % page_size
    # Page by page: CANN copies all of a strided tensor that is indexed with a tensor.
    for page in set(targets.tolist()):
        here = targets == page
        rows[page][offsets[here]] = keys[here]


def mla_prolog_v3(p: Prolog, cache: PagedCache, out: PrologOutputs) -> None:
    """Like the kernel, it rounds the normed latent and the heads before it multiplies them."""
    w = p.widths
    kv, kr = _project(p.x, p.x_scales, p.down_kv).split([w.kv_rank, w.rope_dim], dim=-1)
    latent = _normalize(_project(p.x, p.x_scales, p.down_q), p.q_norm)
    if p.smoothing is not None:
        latent = latent * p.smoothing.flatten()
    if p.up.scales is not None:
        scales = latent.abs().amax(dim=-1, keepdim=True) / 127
        out.q_latent_scales.copy_(scales.clamp_min(torch.finfo(torch.float32).tiny))
        latent = (latent / out.q_latent_scales).round()
    out.q_latent.copy_(latent)

    heads = _project(out.q_latent, out.q_latent_scales, p.up).unflatten(-1, (w.heads, -1))
    nope, rope = heads.to(out.query.dtype).split([w.nope_dim, w.rope_dim], dim=-1)
    out.query.copy_(torch.bmm(nope.transpose(0, 1).float(), p.weight_uk.float()).transpose(0, 1))
    out.query_rope.copy_(_rotate(rope, p))
    _write(cache.kv, _normalize(kv, p.kv_norm), cache)
    _write(cache.kr, _rotate(kr[:, None], p), cache)


def _rows(pool: Tensor, table: list[int], length: int) -> Tensor:
    """Page by page: CANN copies all of a strided tensor that is indexed with a tensor."""
    pages = [pool[page] if 0 <= page < len(pool) else torch.zeros_like(pool[0]) for page in table]
    # The last page's tail is cut, not masked: it may hold NaN from another use.
    return torch.cat(pages or [pool[0, :0]])[:length].float()


def mla_decode(
    query: Tensor, query_rope: Tensor, cache: LatentCache, cu_seqlens_q: Tensor | None, max_seqlen_q: int,
    cu_seqlens_k: Tensor | None, scale: float, out: Tensor,
) -> None:  # fmt: skip
    offsets = torch.arange(len(out) + 1) if cu_seqlens_q is None else cu_seqlens_q.cpu()
    bounds = pairwise(offsets.clamp(0, len(out)).cummax(0).values.tolist())
    out.zero_()
    for table, length, (start, end) in zip(cache.block_table, cache.lengths.tolist(), bounds, strict=True):
        if length > 0 and end - start <= max_seqlen_q:
            pages = table[: -(-length // cache.kv.shape[1])].tolist()
            latent, rope = (_rows(pool, pages, length) for pool in (cache.kv, cache.kr))
            for token in range(max(start, end - len(latent)), end):
                seen = slice(len(latent) - (end - 1 - token))
                scores = (query[token].float() @ latent[seen].T).addmm_(
                    query_rope[token].float(), rope[seen].T
                )
                out[token] = scores.mul_(scale).softmax(dim=-1) @ latent[seen]
