"""The Mooncake store on Ascend: vllm-ascend's connector, under keys of our own.

Its keys name only the model's folder. By default it also loads during a step, and when such a load
fails for a model like K3, it logs that and computes on from whatever the blocks hold.
"""

import copy
import os
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole, KVConnectorWorkerMetadata
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request
from vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.ascend_store_connector import (
    AscendStoreConnector,
)
from vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.metadata import (
    AscendStoreKVConnectorWorkerMetadata,
)
from vllm_ascend.distributed.kv_transfer.utils.utils import get_transfer_timeout_value

from vllm_ascend_k3.kv_transfer import ascend_pages, model_id, store_client
from vllm_ascend_k3.kv_transfer.handshake import Identity
from vllm_ascend_k3.kv_transfer.lost_blocks import LostBlocks
from vllm_ascend_k3.kv_transfer.memcache_loads import MemCacheLoads
from vllm_ascend_k3.kv_transfer.settings import Settings, recompute_on_failure


@dataclass
class MemCacheWorkerMetadata(AscendStoreKVConnectorWorkerMetadata):
    had_fault: bool = False

    def aggregate(self, other: KVConnectorWorkerMetadata) -> "MemCacheWorkerMetadata":
        assert isinstance(other, MemCacheWorkerMetadata)
        events = super().aggregate(other).completed_events
        return MemCacheWorkerMetadata(events, self.had_fault or other.had_fault)


class K3StoreConnector(AscendStoreConnector):
    _lost: LostBlocks | None = None  # With MemCache, in the scheduler.
    _loads: MemCacheLoads | None = None  # With MemCache, in a worker.

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        extra = vllm_config.kv_transfer_config.kv_connector_extra_config
        store = extra.get("backend", "mooncake")
        if store not in ("mooncake", "memcache") or extra.get("use_layerwise") or "store_tp_size" in extra:
            raise ValueError(
                "K3StoreConnector keeps whole blocks in Mooncake or MemCache; use AscendStoreConnector for "
                "the rest"
            )
        extra["load_async"] = True  # Only then is a load that fails reported to the scheduler.
        recompute_on_failure(vllm_config)
        if role == KVConnectorRole.SCHEDULER:  # It makes no keys: it asks the first worker.
            super().__init__(vllm_config, role, kv_cache_config)
            return

        model_id.keep_weights(vllm_config)
        os.environ["ASCEND_TRANSFER_TIMEOUT"] = str(get_transfer_timeout_value())  # As the handoff sets it.
        renamed = copy.copy(vllm_config)
        renamed.model_config = copy.copy(vllm_config.model_config)
        renamed.model_config.model = _key_prefix(vllm_config, kv_cache_config)
        super().__init__(renamed, role, kv_cache_config)
        backend = self.connector_worker.m_store
        if store == "memcache":
            self._loads = MemCacheLoads(backend.exists, backend.get)
            backend.get = self._loads.get
            return

        timeout = Settings.of(vllm_config).transfer_timeout
        connect = backend._setup_store  # It runs again after a device fault.
        backend._setup_store = lambda: store_client.bounded(connect(), timeout)
        if backend.store is not None:
            backend.store = store_client.bounded(backend.store, timeout)

    def build_connector_worker_meta(self) -> AscendStoreKVConnectorWorkerMetadata | None:
        """vLLM asks after it has taken the finished loads, so no failure arrives before its fault."""
        meta = super().build_connector_worker_meta()
        if self._loads and (meta or self._loads.had_fault):
            return MemCacheWorkerMetadata(meta.completed_events if meta else {}, self._loads.had_fault)
        return meta

    def bind_kv_cache_manager(self, manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(manager)
        if self._kv_transfer_config.get_from_extra_config("backend", "mooncake") == "memcache":
            concurrency = get_max_concurrency_for_kv_cache_config(self._vllm_config, self._kv_cache_config)
            self._lost = LostBlocks(manager, concurrency)

    def update_state_after_alloc(self, request: Request, blocks: Any, num_external_tokens: int) -> None:
        if self._lost and num_external_tokens:
            self._lost.loading.add(request.request_id)
        super().update_state_after_alloc(request, blocks, num_external_tokens)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        """A request whose load has failed goes without the store, which may list what it cannot give."""
        scheduler = self.connector_scheduler
        for request_id in connector_output.failed_recving:
            request, _ = scheduler._unfinished_requests.get(request_id, (None, None))
            if request is not None and not request.is_finished():
                scheduler._failed_external_load_req_ids.add(request_id)  # Stock does so only for HiSparse.
        if self._lost:
            if isinstance(meta := connector_output.kv_connector_worker_meta, MemCacheWorkerMetadata):
                self._lost.had_fault |= meta.had_fault
            self._lost.update(connector_output)
            scheduler.enable_lookup &= not self._lost.count  # Each further failure would cost more blocks.
        super().update_connector_output(connector_output)


def _key_prefix(config: VllmConfig, cache: KVCacheConfig) -> str:
    """From the configuration and not the layers, since one worker looks up the keys of every stage."""
    parallel = config.parallel_config
    return Identity.of(config, cache, ascend_pages.device_layout()).key_prefix(
        config.cache_config.block_size,
        config.num_speculative_tokens,
        config.cache_config.use_replayssm,
        is_conv_state_dim_first(),
        parallel.pipeline_parallel_size,
        os.environ.get("VLLM_PP_LAYER_PARTITION"),
        parallel.prefill_context_parallel_size,
        parallel.decode_context_parallel_size,
        parallel.cp_kv_cache_interleave_size,
        config.kv_transfer_config.get_from_extra_config("cache_prefix", ""),
    )
