"""MLA's decode in plain PyTorch, request by request."""

import torch
from torch import Tensor

from vllm_ascend_k3.ops.operands import LatentCache


def _rows(pool: Tensor, table: list[int], length: int) -> Tensor:
    """Page by page: CANN copies all of a strided tensor that is indexed with a tensor."""
    pages = [pool[page] if 0 <= page < len(pool) else torch.zeros_like(pool[0]) for page in table]
    # The last page's tail is cut, not masked: it may hold NaN from another use.
    return torch.cat(pages or [pool[0, :0]])[:length].float()


def mla_decode(query: Tensor, query_rope: Tensor, cache: LatentCache, scale: float, out: Tensor) -> None:
    page = cache.kv.shape[1]
    for request, length in enumerate(cache.lengths.clamp(min=0).tolist()):
        table = cache.block_table[request, : -(-length // page)].tolist()
        latent, rope = (_rows(pool, table, length) for pool in (cache.kv, cache.kr))
        scores = (query[request].float() @ latent.T).addmm_(query_rope[request].float(), rope.T)
        out[request] = scores.mul_(scale).softmax(dim=-1) @ latent
