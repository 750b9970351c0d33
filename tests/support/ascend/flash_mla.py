"""FlashMLA's two operators for the mocked A5, by what vllm-ascend's `attention/flashmla.py` says of them."""

import torch

from tests.support.ascend.npu.attention import _attend, _rows
from tests.support.ascend.npu.libraries import define


@define("cann_ops_transformer.ops.flash_mla_metadata")
def schedule(cache_seqlens, **unused):
    return cache_seqlens.new_zeros(1)


@define("cann_ops_transformer.ops.flash_mla")
def flash_mla(q, cache, *, block_table, cache_seqlens, cu_seqlens_q, seqused_q, head_dim_v, **more):
    assert (more["layout_q"], more["layout_kv"], more["layout_out"]) == ("TND", "PA_BBND", "NTD")
    out, sums = q.new_zeros(*q.shape[:2], head_dim_v), torch.full((*q.shape[:2], 1), -torch.inf)
    for pages, length, start, used in zip(block_table, cache_seqlens, cu_seqlens_q, seqused_q, strict=False):
        if used and length:
            rows, keys = slice(start, start + used), _rows(cache, pages, 0, int(length))
            scale, mode = more["softmax_scale"], more["mask_mode"]
            out[rows], sums[rows] = _attend(q[rows], keys, keys[..., :head_dim_v], scale, mode)
    sums = sums[..., 0].T.contiguous() if more["return_softmax_lse"] else torch.empty(0)
    return out.transpose(0, 1).contiguous(), sums


def allow_heads(*counts):
    """Lets the demo model take FlashMLA. Only the device's kernel depends on the number of heads."""
    from vllm_ascend.attention import flashmla, mla_v1

    flashmla.MLA_FLASH_SUPPORTED_Q_HEADS = mla_v1.MLA_FLASH_SUPPORTED_Q_HEADS = frozenset(counts)
