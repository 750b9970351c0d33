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
    out = q.new_zeros(*q.shape[:2], head_dim_v)
    for pages, length, start, used in zip(block_table, cache_seqlens, cu_seqlens_q, seqused_q, strict=False):
        if used:
            rows, keys = slice(start, start + used), _rows(cache, pages, 0, int(length))
            mode = more["mask_mode"]
            out[rows] = _attend(q[rows], keys, keys[..., :head_dim_v], more["softmax_scale"], mode)[0]
    return out.transpose(0, 1).contiguous(), torch.empty(0)
