"""MLA's attention for up to 16 new tokens a request, in the absorbed form."""

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch
from vllm_ascend_k3.ops.library import has_values, operator
from vllm_ascend_k3.ops.mla.operands import LatentCache

MAX_SEQLEN_Q = 16


@operator(backends=("triton",))
def npu_mla_decode(
    query: Tensor,
    query_rope: Tensor,
    kv_cache: Tensor,
    kr_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    scale: float,
    *,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int = 1,
    cu_seqlens_k: Tensor | None = None,
) -> Tensor:
    """MLA's causal attention in the absorbed form, for up to 16 new tokens a request.

    Args:
        query: bfloat16, float16 or float32 [T, H, rank], as `npu_mla_prolog_v3` leaves it.
        query_rope: [T, H, rope], in the dtype of `query`.
        kv_cache: [pages, page size, 1, rank], in the dtype of `query`.
        kr_cache: [pages, page size, 1, rope], in the dtype of `query`.
        block_table: int32 or int64 [requests, most pages]. A page outside the cache reads as zeros.
        seq_lens: int32 or int64 [requests], the new tokens included. A length counts as at most what its row
            of `block_table` holds. A request's last token sees them all, and each one before it one fewer.
            A token that sees none gives zeros.
        scale: The factor on the scores.
        cu_seqlens_q: int32 or int64 [requests + 1], where each request's tokens start. Without it, each
            request has one token.
        max_seqlen_q: The most tokens in a request, up to 16. A request with more gives zeros.
        cu_seqlens_k: int32 or int64 [requests + 1], the running sum of `seq_lens` from 0. It is the plan by
            which the cache is split, so one made for a step spares each layer from making its own. It must
            not decrease. Other errors in it cost only time.

    Returns:
        [T, H, rank] in the dtype of `query`: each head's softmax mix of the latents that its token sees.
    """
    checks.float_rows("query", query, "T, H, rank")
    checks.float_rows("query_rope", query_rope, "T, H, rope")
    checks.float_rows("kv_cache", kv_cache, "pages, page, 1, rank")
    (tokens, heads, rank), rope, (pages, page) = query.shape, query_rope.shape[2], kv_cache.shape[:2]
    device, dtype = query.device, (query.dtype,)
    checks.tensor("query_rope", query_rope, dtype, device, (tokens, heads, rope))
    for name, cache, width in (("kv_cache", kv_cache, rank), ("kr_cache", kr_cache, rope)):
        checks.tensor(name, cache, dtype, device, (pages, page, 1, width))
        if not cache.numel() or cache.stride(3) != 1:
            got = f"shape {list(cache.shape)} and strides {list(cache.stride())}"
            raise checks.invalid(name, got, "a page or more, and a last stride of 1")
    requests = tokens if cu_seqlens_q is None else _requests(cu_seqlens_q, device)
    if not 1 <= max_seqlen_q <= (1 if cu_seqlens_q is None else MAX_SEQLEN_Q):
        raise checks.invalid("max_seqlen_q", max_seqlen_q, f"1, or up to {MAX_SEQLEN_Q} with cu_seqlens_q")
    if cu_seqlens_k is not None:
        checks.tensor("cu_seqlens_k", cu_seqlens_k, checks.INDICES, device, (requests + 1,))
    checks.tensor("block_table", block_table, checks.INDICES, device)
    if block_table.dim() != 2 or block_table.shape[0] != requests:
        raise checks.invalid("block_table", f"shape {list(block_table.shape)}", f"[{requests}, most pages]")
    checks.tensor("seq_lens", seq_lens, checks.INDICES, device, (requests,))
    checks.finite("scale", scale)

    out = query.new_empty(query.shape)
    if has_values(out):
        latents = LatentCache(kv_cache[:, :, 0], kr_cache[:, :, 0], block_table, seq_lens)
        spec = {"dtype": query.dtype, "widths": (rank, rope), "page_size": page}
        batch = cu_seqlens_q, max_seqlen_q, cu_seqlens_k
        dispatch.launch("mla_decode", device, spec, query, query_rope, latents, *batch, scale, out)
    return out


def _requests(cu_seqlens_q: Tensor, device: torch.device) -> int:
    checks.tensor("cu_seqlens_q", cu_seqlens_q, checks.INDICES, device)
    if cu_seqlens_q.dim() != 1 or cu_seqlens_q.shape[0] < 2:
        raise checks.invalid(
            "cu_seqlens_q", f"shape {list(cu_seqlens_q.shape)}", "[requests + 1], with a request"
        )
    return cu_seqlens_q.shape[0] - 1
