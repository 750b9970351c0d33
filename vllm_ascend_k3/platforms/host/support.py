"""What the host platform refuses, all at once and before any weight is read."""

from collections.abc import Iterator
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from vllm_ascend_k3 import envs
from vllm_ascend_k3.kv_transfer import other_connectors
from vllm_ascend_k3.platforms.ascend.support import VERSIONS
from vllm_ascend_k3.platforms.host import ARCHITECTURE, MULTIMODAL_ARCHITECTURE

if TYPE_CHECKING:
    from vllm.config import VllmConfig

VLLM_VERSION = VERSIONS["vllm"]
QUANTIZATIONS = ("ascend", "compressed-tensors", "fp8", "k3_mxfp4")
DTYPES = [torch.bfloat16, torch.float32]
DRAFT_ARCHITECTURES = ("KimiK3MTPModel", "K3DSparkModel", "Qwen3DSparkModel")

# vLLM's config class also describes Kimi Linear and K3.1, which differ in these.
_FIXED_FIELDS = {
    "hidden_act": "situ",
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "latent_moe_use_norm": True,
    "moe_router_activation_func": "sigmoid",
    "num_expert_group": 1,
    "tie_word_embeddings": False,
    "dsa_config": None,
}
_REQUIRED_FIELDS = (
    "attn_res_block_size",
    "q_lora_rank",
    "num_experts",
    "num_shared_experts",
    "routed_expert_hidden_size",
    "activation_situ_beta",
)
_DRAFT_OPTIONS = {
    "draft_sample_method": "greedy",
    "rejection_sample_method": "standard",
    "enable_adaptive_verification": False,
}
_DRAFT_METHODS = ("ngram", "ngram_gpu", "mtp", "dspark")
# These fill parameters directly, from a dump of a model on a GPU.
_DEVICE_LOAD_FORMATS = ("ipc_cache", "modelexpress", "runai_streamer_sharded", "sharded_state", "tensorizer")
_OTHER_WEIGHT_FILES = {"mistral": "consolidated*.safetensors", "npcache": "*.bin", "pt": "*.pt"}


def check_supported(config: "VllmConfig") -> None:
    checks = _model_problems, _loading_problems, _feature_problems, _kernel_problems, _draft_problems
    if problems := [problem for check in checks for problem in check(config)]:
        listed = "".join(f"\n  - {problem}" for problem in problems)
        raise ValueError(f"The vllm-ascend-k3 host platform does not support:{listed}")


def check_vllm_version() -> None:
    found = version("vllm")
    if found.partition("+")[0] != VLLM_VERSION:
        raise RuntimeError(f"vllm-ascend-k3 needs vLLM {VLLM_VERSION}; found {found}")


def _model_problems(config: "VllmConfig") -> Iterator[str]:
    model = config.model_config
    if model.model_impl not in ("auto", "vllm"):
        yield f"--model-impl {model.model_impl}"
        return
    if model.architecture not in (served := (ARCHITECTURE, MULTIMODAL_ARCHITECTURE)):
        yield f"the architecture {model.architecture} (it serves {' and '.join(served)})"
        return
    yield from _structure_problems(model.hf_text_config)
    if model.quantization not in (None, *QUANTIZATIONS):
        yield f"{model.quantization} quantisation (it has {', '.join(QUANTIZATIONS)})"
    if model.quantization_config is not None:
        yield "--quantization-config"
    if model.dtype not in DTYPES:
        yield f"--dtype {model.dtype} (it computes in bfloat16 or float32)"
    if model.runner_type != "generate":
        yield f"--runner {model.runner_type}"


def _structure_problems(text_config: Any) -> Iterator[str]:
    for name, expected in _FIXED_FIELDS.items():
        if (found := getattr(text_config, name)) != expected:
            yield f"a config with {name}={found!r} (K3 has {expected!r})"
    for name in _REQUIRED_FIELDS:
        if not getattr(text_config, name):
            yield f"a config without {name}"
    if not (text_config.linear_attn_config or {}).get("use_full_rank_gate"):
        yield "a config without linear_attn_config.use_full_rank_gate"


def _loading_problems(config: "VllmConfig") -> Iterator[str]:
    loads = [("--load-format", config.load_config, config.model_config)]
    if (drafts := config.speculative_config) and drafts.draft_load_config and drafts.draft_model_config:
        loads.append(("a draft's load_format", drafts.draft_load_config, drafts.draft_model_config))
    for flag, load, model in loads:
        name, folder = load.load_format, Path(model.model)
        if name in _DEVICE_LOAD_FORMATS:
            yield f"{flag} {name}"
        elif name == "runai_streamer" and not find_spec("runai_model_streamer"):
            yield f"{flag} {name} without the package runai-model-streamer"
        elif (files := _OTHER_WEIGHT_FILES.get(name)) and folder.is_dir() and not any(folder.glob(files)):
            yield f"{flag} {name} for a folder without {files}"


def _feature_problems(config: "VllmConfig") -> Iterator[str]:
    parallel, cache, offload = config.parallel_config, config.cache_config, config.offload_config
    images, profiler = config.model_config.multimodal_config, config.profiler_config.profiler
    in_use = {
        # The stages expect a request's steps at intervals that only the other scheduler keeps.
        "--pipeline-parallel-size above 1 without asynchronous scheduling": (
            parallel.pipeline_parallel_size > 1 and not config.scheduler_config.async_scheduling
        ),
        "a pipeline stage without a KDA layer": _has_stage_without_kda(config),
        "--decode-context-parallel-size above 1": parallel.decode_context_parallel_size > 1,
        "--enable-eplb": parallel.enable_eplb,
        "--prefill-context-parallel-size above 1": (parallel.prefill_context_parallel_size > 1),
        "--enable-dbo": parallel.enable_dbo,
        "--use-replayssm without speculative decoding": cache.use_replayssm and not config.speculative_config,
        "KV offloading": bool(cache.kv_offloading_size),
        **{f"the connector {name}": True for name in other_connectors(config.kv_transfer_config)},
        "--enable-sleep-mode": config.model_config.enable_sleep_mode,
        f"--kv-cache-dtype {cache.cache_dtype}": cache.cache_dtype != "auto",
        "a float16 KDA state": "float16" in (cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype),
        "--disable-hybrid-kv-cache-manager": config.scheduler_config.disable_hybrid_kv_cache_manager,
        "--enable-return-routed-experts": config.aux_output_config.enable_return_routed_experts,
        "--enable-fault-tolerance": parallel.enable_fault_tolerance,
        "--distributed-executor-backend ray": parallel.distributed_executor_backend == "ray",
        "--data-parallel-backend ray": parallel.data_parallel_backend == "ray",
        "--offload-group-size": offload.prefetch.offload_group_size > 0,
        "--offload-backend prefetch": offload.offload_backend == "prefetch",
        "--weight-transfer-config (reload_weights works)": config.weight_transfer_config,
        "--diffusion-config": config.diffusion_config,
        "--ec-transfer-config": config.ec_transfer_config and config.ec_transfer_config.ec_connector,
        "--mm-encoder-only": images and images.mm_encoder_only,
        f"--profiler-config with the profiler {profiler} (it has torch)": profiler not in (None, "torch"),
    }
    yield from (feature for feature, used in in_use.items() if used)


def _has_stage_without_kda(config: "VllmConfig") -> bool:
    from vllm.distributed.utils import get_pp_indices

    text, stages = config.model_config.hf_text_config, config.parallel_config.pipeline_parallel_size
    if stages == 1 or not hasattr(text, "is_kda_layer"):
        return False
    layers = (range(*get_pp_indices(text.num_hidden_layers, stage, stages)) for stage in range(stages))
    return not all(any(map(text.is_kda_layer, own)) for own in layers)


def _kernel_problems(config: "VllmConfig") -> Iterator[str]:
    """Flags that name a GPU's kernels, which vLLM would look for while it builds the model."""
    if config.kernel_config.monokernel:
        yield "--monokernel"
    additional = config.additional_config if isinstance(config.additional_config, dict) else {}
    if (backend := additional.get("kda_prefill_backend", "auto")) not in ("auto", "triton"):
        yield f"--kda-prefill-backend {backend} ({envs.BACKEND} chooses KDA's)"
    if backend := config.attention_config.mla_prefill_backend:
        yield f"--attention-config with the mla_prefill_backend {backend.name}"
    if images := config.model_config.multimodal_config:
        if (backend := images.mm_encoder_attn_backend) and backend.name != "TORCH_SDPA":
            yield f"--mm-encoder-attn-backend {backend.name} (it has TORCH_SDPA)"
        if images.mm_encoder_attn_dtype:
            yield f"--mm-encoder-attn-dtype {images.mm_encoder_attn_dtype}"


def _draft_problems(config: "VllmConfig") -> Iterator[str]:
    if (drafts := config.speculative_config) is None:
        return
    if drafts.method not in _DRAFT_METHODS:
        yield f"speculative decoding with method={drafts.method!r} (it has {', '.join(_DRAFT_METHODS)})"
    elif drafts.method not in ("ngram", "ngram_gpu"):
        architecture = drafts.draft_model_config.architecture
        if architecture not in DRAFT_ARCHITECTURES:
            yield f"a draft of type {architecture} (it runs n-gram, K3's MTP and its two DSpark forms)"
        if architecture == "KimiK3MTPModel" and drafts.use_multi_module_mtp():
            yield "more than one MTP layer"
        if architecture != "KimiK3MTPModel" and drafts.draft_model_config.quantization:
            yield "a quantised DSpark draft"
        if architecture != "Qwen3DSparkModel" and drafts.use_local_argmax_reduction:
            yield f"use_local_argmax_reduction with a draft of type {architecture}"
        ranks = drafts.draft_parallel_config.tensor_parallel_size
        if drafts.method == "dspark" and ranks != config.parallel_config.tensor_parallel_size:
            yield f"draft_tensor_parallel_size={ranks}, which differs from the target's"
        if drafts.kv_cache_dtype not in (None, "auto"):
            yield f"speculative decoding with kv_cache_dtype={drafts.kv_cache_dtype!r}"
        if drafts.draft_lm_head_quantization:
            yield "speculative decoding with draft_lm_head_quantization"
    for option, served in _DRAFT_OPTIONS.items():
        if (found := getattr(drafts, option)) != served:
            yield f"speculative decoding with {option}={found!r}"
