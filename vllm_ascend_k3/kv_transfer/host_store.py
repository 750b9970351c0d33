"""The Mooncake store as a prefix cache that servers share: vLLM's connector, under keys of our own.

Its keys name only the model's folder, so a server with other weights, dtypes or shards would load
entries that it cannot read. Ours start with the format's version and a digest of all of those.
"""

import hashlib

from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store.connector import MooncakeStoreConnector
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_ascend_k3.kv_transfer import model_id, pool, store_client
from vllm_ascend_k3.kv_transfer.handshake import Identity
from vllm_ascend_k3.kv_transfer.reader import use_tcp
from vllm_ascend_k3.kv_transfer.settings import Settings, recompute_on_failure


def key_prefix(config: VllmConfig, cache: KVCacheConfig) -> str:
    identity = Identity.of(config, cache, str(config.cache_config.kv_cache_layout))
    stages = config.parallel_config.pipeline_parallel_size
    if stages > 1:  # One worker looks up the keys of every stage, and knows only its own layers.
        settings = config.cache_config.mamba_block_size, config.num_speculative_tokens
        return identity.key_prefix(stages, envs.VLLM_PP_LAYER_PARTITION, *settings)
    groups = [
        (group.layer_names, group.block_size, [(s.page_size_bytes, getattr(s, "shapes", ())) for s in specs])
        for group in cache.kv_cache_groups
        for specs in [group.distinct_specs]
    ]
    return identity.key_prefix(groups)


class K3StoreConnector(MooncakeStoreConnector):
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        recompute_on_failure(vllm_config)
        transfer = vllm_config.kv_transfer_config
        extra = transfer.kv_connector_extra_config
        # vLLM's default is one socket for all the servers of a machine.
        extra.setdefault("lookup_rpc_port", hashlib.sha256(transfer.engine_id.encode()).hexdigest()[:8])
        timeout, is_on_cpu = Settings.of(vllm_config).transfer_timeout, current_platform.device_type == "cpu"
        if role == KVConnectorRole.WORKER:
            model_id.keep_weights(vllm_config)
            extra["cache_prefix"] = key_prefix(vllm_config, kv_cache_config) + extra.get("cache_prefix", "")
            if is_on_cpu:
                use_tcp(timeout)
        super().__init__(vllm_config, role, kv_cache_config)
        if self.connector_worker and is_on_cpu:
            service = self.connector_worker.store_service
            service.store = store_client.bounded(service.store, timeout)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str:
        """A prefill server's, so that a server with only the store shares its entries."""
        return pool.LAYOUT
