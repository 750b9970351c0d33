"""A server's configuration, in the terms of `rules`."""

from typing import Any

from vllm import envs
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.offloader import NoopOffloader, get_offloader
from vllm_ascend.ascend_config import get_ascend_config

from vllm_ascend_k3.platforms.ascend import support
from vllm_ascend_k3.platforms.ascend.rules import Features


def target_of(config: VllmConfig) -> Any:
    """The text model's configuration, also while a draft is built."""
    drafts = config.speculative_config
    return (config.model_config if drafts is None else drafts.target_model_config).hf_text_config


def features_of(config: VllmConfig, **of_layer: Any) -> Features:
    """`of_layer` has what vllm-ascend decides for each layer as it builds it."""
    parallel, transfer = config.parallel_config, config.kv_transfer_config
    ascend = get_ascend_config()
    gathers = parallel.enable_expert_parallel and parallel.tensor_parallel_size > 1
    gathers |= ascend.finegrained_tp_config.shared_expert_tensor_parallel_size > 1
    of_server = {
        "chip": support.built_chip(),
        "k31": support.is_k31(target_of(config)),
        "prefix_caching": config.cache_config.enable_prefix_caching,
        "only_prefills": transfer is not None and not transfer.is_kv_consumer,
        "prefill_context_parallel": parallel.prefill_context_parallel_size > 1,
        "conv_state_dim_first": is_conv_state_dim_first(),
        "nz_plain_weights": ascend.weight_nz_mode == 2,
        "overlapped_gather": gathers
        and ascend.multistream_overlap_shared_expert
        and not ascend.enable_shared_expert_dp,
        "fused_mc2": bool(ascend.enable_fused_mc2),
        "expert_ffn": "expert_ffn" in support.wanted_layers(),
        "replay": config.cache_config.use_kda_recoverssm,
        "lora": config.lora_config is not None,
        "offloaded_weights": not isinstance(get_offloader(), NoopOffloader),
        "batch_invariant": envs.VLLM_BATCH_INVARIANT,
        "super_kernel": ascend.ascend_compilation_config.enable_super_kernel
        and config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE,
    }
    return Features(**of_server | of_layer)
