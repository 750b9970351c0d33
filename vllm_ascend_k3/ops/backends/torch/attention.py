"""MLA's decode in plain PyTorch, request by request."""

from itertools import pairwise

import torch
from torch import Tensor

from vllm_ascend_k3.ops.operands import LatentCache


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
