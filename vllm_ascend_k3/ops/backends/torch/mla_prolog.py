"""The MLA prolog. Like the kernel, it rounds the normed latent and the heads before it multiplies them."""

import torch
from torch import Tensor

from vllm_ascend_k3.ops.backends.torch.norm import inverse_root
from vllm_ascend_k3.ops.fractal_nz import as_matrix
from vllm_ascend_k3.ops.mla_operands import CACHE_CHUNK, Norm, PagedCache, Projection, Prolog, PrologOutputs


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
