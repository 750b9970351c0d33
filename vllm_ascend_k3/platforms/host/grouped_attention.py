"""Grouped-query attention in plain PyTorch, which only a DSpark draft has."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl

from vllm_ascend_k3.platforms.host.attention import HostMLAMetadata, HostMLAMetadataBuilder, store_latents
from vllm_ascend_k3.platforms.host.support import DTYPES


class GroupedAttentionImpl(AttentionImpl[HostMLAMetadata]):
    """The cache is [pages, KV heads, page size, 2·D], with each key beside its value."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        *unused: Any,
        sinks: Tensor | None = None,
    ) -> None:
        if sinks is not None:
            raise ValueError("The host platform does not support a draft with attention sinks")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.window, self.kv_cache_dtype = scale, sliding_window, kv_cache_dtype

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, cache: Tensor, slots: Tensor
    ) -> None:
        if cache.numel():
            store_latents(cache.transpose(1, 2), torch.cat([key, value], dim=-1), slots)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: HostMLAMetadata | None,
        output: Tensor,
        **unused: Any,
    ) -> Tensor:
        output.zero_()
        for request in attn_metadata.decode if attn_metadata else ():
            q, end = query[request.tokens].transpose(0, 1).float(), request.seq_len
            # Pages behind the window are gone, and what stands in for them may hold NaN.
            first = max(end - q.shape[1] + 1 - self.window, 0) if self.window else 0
            cached = kv_cache.index_select(0, request.pages).transpose(0, 1).flatten(1, 2)[:, first:end]
            age = torch.arange(end - q.shape[1], end)[:, None] - torch.arange(first, end)
            visible = (age.abs() < (self.window or end + 1)) & ((age >= 0) | (not request.causal))
            k, v = cached.float().chunk(2, dim=-1)
            attended = scaled_dot_product_attention(q, k, v, visible, scale=self.scale, enable_gqa=True)
            output[request.tokens] = attended.transpose(0, 1)
        return output


class GroupedAttentionBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar[list[torch.dtype]] = DTYPES

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM's attention layer wants a member of its list of backends.

    @staticmethod
    def get_builder_cls() -> type[HostMLAMetadataBuilder]:
        return HostMLAMetadataBuilder

    @staticmethod
    def get_impl_cls() -> type[GroupedAttentionImpl]:
        return GroupedAttentionImpl

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True
