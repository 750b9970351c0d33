"""vllm-ascend's handling of KDA's state between steps, on our state copy."""

from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID
from vllm_ascend.models.kimi_k3.kimi_k3 import AscendKimiK3DeltaAttention
from vllm_ascend.models.kimi_k3.model_state import AscendKimiModelState

from vllm_ascend_k3.layers.state_copy import StateCopy
from vllm_ascend_k3.platforms.ascend import backends, patches, rules
from vllm_ascend_k3.spec_decode.placeholders import start_padded_prompts_as_decodes


class PlaceholderGuard(AscendKimiModelState):
    """Keeps placeholder drafts out of a one-token prompt's state, whoever's layers run."""

    def initialize_kv_cache(self, kv_cache_config: Any, block_tables: Any) -> None:
        super().initialize_kv_cache(kv_cache_config, block_tables)
        layers = self.vllm_config.compilation_config.static_forward_context
        self.layers_and_tables = [
            (layers[name], table)
            for group, table in zip(kv_cache_config.kv_cache_groups, block_tables.block_tables, strict=True)
            for name in group.layer_names
            if isinstance(layers[name], AscendKimiK3DeltaAttention)
        ]

    def pools_and_tables(self) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        caches = [layer.kv_cache for layer, _ in self.layers_and_tables]
        tables = [table.gpu for _, table in self.layers_and_tables]
        return [cache[0] for cache in caches], [cache[1] for cache in caches], tables

    def preprocess_state(self, input_batch: Any, *args: Any, **kwargs: Any) -> None:
        if self.vllm_config.num_speculative_tokens and input_batch.has_prefill:
            start_padded_prompts_as_decodes(input_batch, *self.pools_and_tables())
        super().preprocess_state(input_batch, *args, **kwargs)


class ModelState(PlaceholderGuard, patches.OpenModelState):
    def initialize_kv_cache(self, kv_cache_config: Any, block_tables: Any) -> None:
        super().initialize_kv_cache(kv_cache_config, block_tables)
        self._mover: StateCopy | None = None

    def mover(self) -> StateCopy:
        """Made in the first real step, so that it keeps no profiling run's cache alive."""
        if self._mover is None:
            block_size = self.cache_config.mamba_block_size
            self._mover = StateCopy(*self.pools_and_tables(), block_size, NULL_BLOCK_ID)
        return self._mover

    def copy_before_step(
        self, count: int, new: Tensor, old: Tensor, drafts: Tensor, requests: Tensor
    ) -> None:
        self.mover().copy(requests[:count], old, new, drafts, in_place=False)

    def copy_after_step(
        self, count: int, accepted: Tensor, columns: Tensor, computed: Tensor, requests: Tensor
    ) -> None:
        # Only drafts carry a step past a block's end, and replay's commit has saved the state there.
        if self.vllm_config.num_speculative_tokens and not self.cache_config.use_replayssm:
            self.mover().save_block_ends(requests[:count], columns, accepted, computed)


def _has_kda(model: Any) -> bool:
    return any(isinstance(module, AscendKimiK3DeltaAttention) for module in model.modules())


def guard_placeholders(model: Any, config: VllmConfig) -> None:
    # No step under prefill context parallelism has been checked.
    is_split = config.parallel_config.prefill_context_parallel_size > 1
    if config.num_speculative_tokens and _has_kda(model) and not is_split:
        model.get_model_state_cls = lambda: PlaceholderGuard


def install(model: Any, config: VllmConfig) -> rules.Outcome:
    """Makes the runner take our class if it applies, and says so."""
    if not _has_kda(model):
        return rules.Outcome("unused", "this pipeline stage has no KDA layer")
    device = next(model.parameters()).device.type
    if reason := backends.fallback_reason(config, device, {"state_copy": None}, breaks_graphs=False):
        return rules.stock(reason)
    model.get_model_state_cls = lambda: ModelState
    return rules.OURS
