"""vLLM's own cache layout, one tensor a layer, in the terms of `plan`."""

from collections.abc import Sequence

from torch import Tensor
from vllm.config import VllmConfig
from vllm.utils.math_utils import round_up
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, MambaSpec, MLAAttentionSpec

from vllm_ascend_k3.kv_transfer.plan import KdaLayer, PagedLayer, RankCache, Shard, View

# Head by head, so that a draft's pages can be split between ranks. To MLA it is all one.
LAYOUT = "LBHNC"


def check_supported(config: VllmConfig, cache: KVCacheConfig) -> None:
    parallel = config.parallel_config
    if parallel.prefill_context_parallel_size > 1 or parallel.decode_context_parallel_size > 1:
        raise ValueError("on this platform, K3MooncakeConnector does without context parallelism")
    for group in cache.kv_cache_groups:
        for spec in group.distinct_specs:
            if not isinstance(spec, MambaSpec | AttentionSpec) or group.sliding_window_reach:
                raise ValueError(f"K3MooncakeConnector cannot transfer the cache of {group.layer_names[0]}")


def block_tables(cache: KVCacheConfig, blocks: Sequence[list[int]]) -> list[list[int]]:
    """A request's pages, and of each KDA group the block with its state: those for drafts come after it."""
    return [
        [table[-1 - group.manager_config.params.num_speculative_blocks]]
        if isinstance(group.distinct_specs[0], MambaSpec)
        else list(table)
        for group, table in zip(cache.kv_cache_groups, blocks, strict=True)
    ]


def describe(cache: KVCacheConfig, tensors: dict[str, Tensor], session: str, shard: Shard) -> RankCache:
    layers: dict[str, KdaLayer | PagedLayer] = {}
    for index, group in enumerate(cache.kv_cache_groups):
        for name, spec in group.kv_cache_specs.items():
            if isinstance(spec, MambaSpec):
                layers[name] = _kda_layer(index, spec, tensors[name])
            else:
                layers[name] = _paged_layer(index, spec, tensors[name], cache.num_blocks, shard.ranks)
    storages = (tensors[name].untyped_storage() for name in layers)
    memory = sorted({(storage.data_ptr(), storage.nbytes()) for storage in storages})
    # By name, so that every rank counts the paged layers in the same order.
    return RankCache(session, shard, cache.num_blocks, memory, dict(sorted(layers.items())))


def _kda_layer(group: int, spec: MambaSpec, pages: Tensor) -> KdaLayer:
    """A page holds the conv state, the KDA state and then any records for replay, which stay local."""
    stride = pages.stride(0) * pages.itemsize
    conv = View(pages.data_ptr(), stride, spec.shapes[0], spec.dtypes[0].itemsize)
    after = conv.base + round_up(conv.nbytes(), spec.state_alignment)
    return KdaLayer(group, conv, View(after, stride, spec.shapes[1], spec.dtypes[1].itemsize))


def _paged_layer(group: int, spec: AttentionSpec, pages: Tensor, blocks: int, ranks: int) -> PagedLayer:
    own = 1 if isinstance(spec, MLAAttentionSpec) else spec.num_kv_heads
    split = len(pages) // blocks  # A kernel may see a block as several.
    if not pages[:split].is_contiguous() or (split > 1 and own > 1):
        raise ValueError(f"K3MooncakeConnector needs dense pages, head by head; got strides {pages.stride()}")
    shape = own, spec.block_size, pages[:split].numel() // (own * spec.block_size)
    view = View(pages.data_ptr(), split * pages.stride(0) * pages.itemsize, shape, pages.itemsize)
    shards = 1 if isinstance(spec, MLAAttentionSpec) else min(ranks, spec.max_tp_shards or ranks)
    return PagedLayer(group, view, own * shards)
