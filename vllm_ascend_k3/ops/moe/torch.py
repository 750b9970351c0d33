"""Routing, grouping and combining in plain PyTorch. Nothing is read back to the host."""

import torch
from torch import Tensor

from vllm_ascend_k3.ops.int8 import dynamic_int8_matmul
from vllm_ascend_k3.ops.mla.fractal_nz import as_matrix
from vllm_ascend_k3.ops.moe.front import FrontInputs, FrontResults
from vllm_ascend_k3.ops.moe.operators import Routing
from vllm_ascend_k3.ops.norm.operators import Norm
from vllm_ascend_k3.ops.norm.torch import attn_residual, normalised


def moe_route(logits: Tensor, routing: Routing, weights: Tensor, experts: Tensor) -> None:
    scores = logits.float().sigmoid()
    keys = scores if routing.bias is None else scores + routing.bias
    chosen = keys.nan_to_num(-1e38).topk(experts.shape[1]).indices
    scores = scores.gather(1, chosen)
    if routing.renormalize:
        scores = scores / (scores.sum(dim=1, keepdim=True) + 1e-20)
    weights.copy_(scores * routing.scale)
    experts.copy_(chosen)


def moe_front(x: FrontInputs, out: FrontResults) -> None:
    total = out.total.copy_(x.running_sum)
    attn_residual(total, x.delta, x.bank, x.blocks, None, x.norm, x.proj_weight, x.out_norm, out.hidden)
    hidden = out.hidden.float()
    moe_route(out.logits.copy_(hidden @ x.gate_weight.float().T), x.routing, out.weights, out.experts)
    if x.down_scales is None:
        out.latent.copy_(hidden @ as_matrix(x.down_weight).float())
    else:
        out.latent.copy_(dynamic_int8_matmul(hidden, x.down_weight, x.down_scales))


def moe_group(experts: Tensor, first: int, counts: Tensor, tokens: Tensor, rows: Tensor) -> None:
    groups, elsewhere = experts.flatten() - first, len(counts)
    groups = groups.where((groups >= 0) & (groups < elsewhere), elsewhere)
    order = groups.argsort(stable=True)
    places = torch.arange(len(order), dtype=rows.dtype, device=rows.device)
    counts.copy_(counts.new_zeros(elsewhere + 1).index_add_(0, groups, torch.ones_like(places))[:-1])
    tokens.copy_(order // experts.shape[1])
    places = torch.empty_like(places).scatter_(0, order, places)
    rows.copy_(places.where(groups < elsewhere, -1).view_as(rows))


def moe_combine(y: Tensor, rows: Tensor, weights: Tensor, norm: Norm, out: Tensor) -> None:
    held = (rows >= 0) & (rows < len(y))
    terms = y[rows.where(held, 0)] * weights.float()[..., None]
    total = terms.masked_fill_(~held[..., None], 0).sum(dim=1)
    out.copy_(total if norm.weight is None else normalised(total, norm))


def moe_tail(x: Tensor, norm: Norm, weight: Tensor, weight_scale: Tensor | None, y: Tensor) -> None:
    latent = normalised(x.float(), norm)
    if weight_scale is None:
        y.copy_(latent.to(x.dtype).float() @ as_matrix(weight).float())
    else:
        y.copy_(dynamic_int8_matmul(latent, weight, weight_scale))
