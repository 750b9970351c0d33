"""A step's KDA metadata. It is planned once, and each cache group adds only its own slots."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend, GDNAttentionMetadataBuilder
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from vllm_ascend_k3.layers.kda_step import Decodes, KdaStep, Prefills


@dataclass(frozen=True)
class Plan:
    """What all groups share. Decodes lie among the first rows and prefills among the last."""

    batch: CommonAttentionMetadata
    is_decode: Tensor
    decode_indices: Tensor
    decode_rows: int
    first_prefill: int
    columns: Tensor  # [N, states a request]
    accepted: Tensor | None
    checkpoint: MambaPrefillCheckpointMetadata | None


@dataclass(frozen=True)
class KdaMetadata:
    plan: Plan
    step: KdaStep


class KdaMetadataBuilder(GDNAttentionMetadataBuilder):
    """vLLM gives accepted counts only to subclasses of its own builder, whose metadata needs gathers."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_update_block_table = True
        self.replays = self.vllm_config.cache_config.use_kda_recoverssm

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        num_accepted_tokens: Tensor | None = None,
        num_decode_draft_tokens_cpu: Tensor | None = None,
        fast_build: bool = False,
    ) -> KdaMetadata:
        batch = common_attn_metadata
        lengths = np.diff(batch.query_start_loc_cpu.numpy())
        is_decode = self._decodes(batch, lengths, num_decode_draft_tokens_cpu)
        decodes, prefills = np.flatnonzero(is_decode), np.flatnonzero(~is_decode & (lengths > 0))
        first_prefill = int(prefills[0]) if len(prefills) else batch.num_reqs
        checkpoint = None
        if len(prefills):
            checkpoint = self.checkpoint_builder.build(batch, list(range(first_prefill, batch.num_reqs)))
        plan = Plan(
            batch,
            torch.from_numpy(is_decode).to(self.device),
            torch.from_numpy(decodes).to(self.device, torch.int32),
            int(decodes[-1]) + 1 if len(decodes) else 0,
            first_prefill,
            self._columns(batch),
            None if self.replays else num_accepted_tokens,  # A commit leaves nothing uncertain.
            checkpoint,
        )
        return KdaMetadata(plan, self._step(plan, batch.block_table_tensor))

    def update_block_table(
        self, metadata: KdaMetadata, blk_table: Tensor, slot_mapping: Tensor
    ) -> KdaMetadata:
        plan = metadata.plan
        if plan.checkpoint is not None:
            plan = replace(plan, checkpoint=plan.checkpoint.regather_state_indices(blk_table))
        return KdaMetadata(plan, self._step(plan, blk_table))

    def _decodes(
        self, batch: CommonAttentionMetadata, lengths: NDArray[np.int32], drafts: Tensor | None
    ) -> NDArray[np.bool_]:
        if drafts is not None:
            return np.asarray(drafts.numpy() >= 0)
        # A prompt's first token must not read its slot, but a later one is like any decode.
        return np.asarray((lengths == 1) & (batch.seq_lens_cpu_upper_bound.numpy() > 1))

    def _columns(self, batch: CommonAttentionMetadata) -> Tensor:
        states = torch.arange(1 + self.num_speculative_blocks, device=self.device)
        if not self.vllm_config.cache_config.enable_prefix_caching:
            return states.expand(batch.num_reqs, -1)
        return (batch.seq_lens[:, None] - 1).clamp_(min=0) // self.kv_cache_spec.block_size + states

    def _step(self, plan: Plan, table: Tensor) -> KdaStep:
        batch, rows, first = plan.batch, plan.decode_rows, plan.first_prefill
        slots, offsets = table.gather(1, plan.columns), batch.query_start_loc_cpu.numpy()
        decodes = prefills = None
        if rows:
            own = slots[:rows].where(plan.is_decode[:rows, None], NULL_BLOCK_ID)
            if self.replays:
                own = torch.cat(
                    [own, torch.arange(rows, dtype=own.dtype, device=self.device)[:, None]], dim=1
                )
            accepted = None if plan.accepted is None else plan.accepted[:rows]
            decodes = Decodes(batch.query_start_loc[: rows + 1], own, accepted)
        start = int(offsets[first]) if rows else 0
        if first < batch.num_reqs:
            cu_seqlens = batch.query_start_loc[first:] - start
            own = slots[first:, 0].masked_fill(plan.is_decode[first:], NULL_BLOCK_ID)
            prefills = Prefills(cu_seqlens, own, batch.seq_lens[first:] > cu_seqlens.diff())
            if saved := plan.checkpoint:
                # vLLM plans a checkpoint in every chunk, but reserves a block only in the last. In the others
                # the column may still name a draft's old block, which has become the running one.
                copies = saved.state_indices.masked_fill(saved.state_indices == own, NULL_BLOCK_ID)
                prefills = replace(
                    prefills, checkpoint_offsets=saved.checkpoint_offsets, checkpoint_slots=copies
                )
        return KdaStep(decodes, prefills, int(offsets[rows]), start, NULL_BLOCK_ID)


class KdaBackend(GDNAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "K3_KDA"

    @staticmethod
    def get_builder_cls() -> type[KdaMetadataBuilder]:
        return KdaMetadataBuilder

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False
