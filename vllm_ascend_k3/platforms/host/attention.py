"""MLA in plain PyTorch.

Prefill and decode both take the absorbed form: every head attends to the cached
latents, so a prompt, its later chunks and a cached prefix need no separate paths.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import MLACommonImpl
from vllm.utils.math_utils import cdiv
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata, MultipleOf
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend

from vllm_ascend_k3 import ops

# Bounds the score matrix of a long prompt, and skips most of its masked half.
QUERY_TILE = 128


@dataclass(frozen=True)
class Request:
    tokens: slice  # Its rows in the step's batch.
    seq_len: int  # Cached tokens, with those of this step.
    pages: Tensor
    causal: bool  # A DSpark draft's block may see all of itself.


@dataclass(frozen=True)
class HostMLAMetadata:
    """To vLLM's MLA layer every token is a decode, so it absorbs every query."""

    decode: list[Request]
    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int = 0
    # The block tables and lengths of the requests at the head of the batch that have one token.
    singles: tuple[Tensor, Tensor] | None = None


class HostMLAMetadataBuilder(AttentionMetadataBuilder[HostMLAMetadata]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # Abstract in the base.
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> HostMLAMetadata:
        batch, page_size = common_attn_metadata, self.kv_cache_spec.block_size
        starts = batch.query_start_loc_cpu.tolist()
        requests = [
            Request(
                slice(starts[row], starts[row + 1]),
                seq_len,
                batch.block_table_tensor[row, : cdiv(seq_len, page_size)],
                batch.causal,
            )
            for row, seq_len in enumerate(batch.seq_lens[: batch.num_reqs].tolist())
        ]
        tokens = batch.num_actual_tokens
        count = next((row for row in range(len(requests)) if starts[row + 1] != row + 1), len(requests))
        singles = (batch.block_table_tensor[:count], batch.seq_lens[:count]) if count else None
        return HostMLAMetadata(requests, tokens, tokens, len(requests), singles=singles)


class HostMLAImpl(MLACommonImpl[HostMLAMetadata]):
    def do_kv_cache_update(
        self, latent: Tensor, k_pe: Tensor, cache: Tensor, slots: Tensor, *scaling: Any
    ) -> None:
        if cache.numel():
            store_latents(cache, torch.cat([latent, k_pe.squeeze(1)], dim=-1), slots)

    def forward_mqa(
        self, q: tuple[Tensor, Tensor], cache: Tensor, attn_metadata: HostMLAMetadata, layer: Any
    ) -> tuple[Tensor, None]:
        query = torch.cat(q, dim=-1)
        out = query.new_zeros(*query.shape[:2], self.kv_lora_rank)
        count = 0
        if attn_metadata.singles:
            table, lengths = attn_metadata.singles
            count, (kv, kr) = len(lengths), cache.unsqueeze(2).split([part.shape[-1] for part in q], dim=-1)
            out[:count] = ops.npu_mla_decode(q[0][:count], q[1][:count], kv, kr, table, lengths, self.scale)
        for request in attn_metadata.decode[count:]:
            rows = request.tokens
            # The last page's tail is cut, not masked: it may hold NaN from another use.
            keys = cache.index_select(0, request.pages).flatten(0, 1)[: request.seq_len]
            attend(query[rows].float() * self.scale, keys.float(), out[rows], request.causal)
        return out, None


class HostMLABackend(CPUMLABackend):
    @staticmethod
    def get_name() -> str:
        return "K3_HOST_MLA"

    @staticmethod
    def get_builder_cls() -> type[HostMLAMetadataBuilder]:
        return HostMLAMetadataBuilder

    @staticmethod
    def get_impl_cls() -> type[HostMLAImpl]:
        return HostMLAImpl

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # Any.

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_block_size(cls, block_size: int | None) -> bool:
        return block_size is None or block_size % 16 == 0


def store_latents(cache: Tensor, latents: Tensor, slots: Tensor) -> None:
    """Write `latents` [T, C] into `cache` [pages, page size, C]; slot -1 is padding."""
    live = slots >= 0
    slots, page_size = slots[live], cache.shape[1]
    cache[slots // page_size, slots % page_size] = latents[: len(live)][live]


def attend(query: Tensor, keys: Tensor, out: Tensor, causal: bool = True) -> None:
    """Attention of a sequence's last T tokens [T, H, C] to all of it [S, C].

    The values are the first channels of the keys, as many as `out` [T, H, L] has.
    """
    context = len(keys) - len(query)
    for start in range(0, len(query), QUERY_TILE):
        tile = query[start : start + QUERY_TILE]
        size = len(tile)
        visible = keys[: context + start + size] if causal else keys
        scores = tile @ visible.T
        if causal and size > 1:
            future = torch.ones(size, size, dtype=torch.bool).triu(1)
            scores[..., -size:].masked_fill_(future[:, None], -torch.inf)
        out[start : start + size] = scores.softmax(dim=-1) @ visible[:, : out.shape[-1]]
