"""What the model runner does with KDA's state between steps."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

from vllm_ascend_k3.layers.state_copy import StateCopy
from vllm_ascend_k3.platforms.host.models.kda import DeltaAttention
from vllm_ascend_k3.spec_decode.placeholders import start_padded_prompts_as_decodes
from vllm_ascend_k3.spec_decode.replay import commit_across_blocks, record_pools


class K3ModelState(MambaHybridModelState):
    """Counts and columns are kept by request, so they survive any change of the batch's rows."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The block-table column that holds each state, under prefix caching.
        self.columns = torch.full_like(self.num_accepted_tokens_gpu, -1)
        self.step_metadata: dict[str, Any] = {}

    def initialize_kv_cache(self, kv_cache_config: Any, block_tables: Any) -> None:
        super().initialize_kv_cache(kv_cache_config, block_tables)
        layers = self.vllm_config.compilation_config.static_forward_context
        groups = {
            name: index
            for index, group in enumerate(kv_cache_config.kv_cache_groups)
            for name in group.layer_names
            if isinstance(layers[name], DeltaAttention)
        }
        self.cores = {name: layers[name].core() for name in groups}
        self.mover = StateCopy(
            [core.conv_pool for core in self.cores.values()],
            [core.state_pool for core in self.cores.values()],
            [block_tables.block_tables[index].gpu for index in groups.values()],
            self.cache_config.mamba_block_size,
            NULL_BLOCK_ID,
        )
        # With replay: by the name of a cache group's first layer, the group's pools and block table.
        self.replay_groups = {}
        if self.cache_config.use_kda_recoverssm:
            for index in dict.fromkeys(groups.values()):
                names = [name for name in groups if groups[name] == index]
                pools = record_pools([self.cores[name] for name in names])
                self.replay_groups[names[0]] = pools, block_tables.block_tables[index].gpu

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        if self.prefix_caching:
            self.columns[req_index] = (new_req_data.num_computed_tokens - 1) // self.mover.block_size

    def preprocess_state(
        self, input_batch: InputBatch, block_tables: Any, kv_cache_config: Any, num_computed_tokens: Tensor
    ) -> None:
        mover = self.mover
        start_padded_prompts_as_decodes(input_batch, mover.conv_pools, mover.state_pools, mover.block_tables)
        if self.prefix_caching:
            requests, old = input_batch.idx_mapping, self.columns.clone()
            self.columns[requests] = (input_batch.seq_lens[: len(requests)] - 1) // mover.block_size
            mover.enter_columns(requests, old, self.columns, self.num_accepted_tokens_gpu)

    def prepare_attn(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self.step_metadata = super().prepare_attn(*args, **kwargs)
        return self.step_metadata

    def postprocess_state(
        self, idx_mapping: Tensor, num_sampled: Tensor | int, num_computed_tokens: Tensor | None = None
    ) -> None:
        """An earlier pipeline stage calls it with 0 at once, and with the counts when the last sends them."""
        if not self.vllm_config.num_speculative_tokens:
            return
        accepted = self.num_accepted_tokens_gpu
        if isinstance(num_sampled, int):
            accepted[idx_mapping] = 1
            return
        assert num_computed_tokens is not None
        is_waiting = idx_mapping >= 0  # The others have ended, or gone on with their prompts.
        idx_mapping, num_sampled = idx_mapping[is_waiting], num_sampled[is_waiting]
        # A chunk of a prompt samples nothing, but its last token counts.
        accepted[idx_mapping] = num_sampled.clamp(min=1).to(accepted.dtype)
        if self.cache_config.use_kda_recoverssm:
            self._commit(idx_mapping, num_computed_tokens)
            accepted.fill_(1)
        elif self.prefix_caching:
            self.mover.save_block_ends(idx_mapping, self.columns, accepted, num_computed_tokens)

    def _commit(self, requests: Tensor, computed: Tensor) -> None:
        batches = [self.step_metadata[name] for name in self.replay_groups]
        groups = list(self.replay_groups.values())
        plan, accepted = batches[0].plan, self.num_accepted_tokens_gpu
        if not plan.decode_rows:
            return
        if self.prefix_caching:
            rows = plan.decode_indices
            commit_across_blocks(groups, self.mover, requests[rows], rows, self.columns, accepted, computed)
            return
        counts = accepted[requests[: plan.decode_rows]]
        for (pools, _), batch in zip(groups, batches, strict=True):
            pools.commit(batch.step.decodes.slots, counts, NULL_BLOCK_ID)
