"""vLLM's CPU platform, for the official wheel, which has no CPU kernels."""

import os
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import PlatformEnum

from vllm_ascend_k3 import envs
from vllm_ascend_k3.logger import logger
from vllm_ascend_k3.platforms.host import ignored_layers
from vllm_ascend_k3.platforms.host.support import DTYPES, check_supported, check_vllm_version
from vllm_ascend_k3.platforms.vllm_patches import add_middleware

if TYPE_CHECKING:
    from vllm.config import VllmConfig


_PACKAGE = __name__.rpartition(".")[0]
_ALL2ALL = "allgather_reducescatter"

_ENVIRONMENT_DEFAULTS = {
    # All processes share one machine, so none of their sockets needs to face outward.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # vLLM serves on one thread. Where OMP_NUM_THREADS asks for more, those that spin
    # while they wait would take cores from the API server.
    "OMP_WAIT_POLICY": "PASSIVE",
    "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1",
}


class HostPlatform(CpuPlatform):
    _enum = PlatformEnum.OOT
    simple_compile_backend = "eager"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return DTYPES

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's compiled kernels are for CUDA."""

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return False

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return False

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        vllm_config.kernel_config.enable_jit_warmup = False

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        """Replaces the CPU platform's hook, which forbids chunked prefill with MLA."""
        from vllm_ascend_k3.platforms.host.layers.quantization import check_checkpoint

        if vllm_config.model_config is None:
            return
        check_vllm_version()
        check_supported(vllm_config)
        if warning := ignored_layers(envs.get(envs.LAYERS)):
            logger.warning_once(warning)
        _use_equivalents(vllm_config)
        kda_backend(vllm_config)
        check_checkpoint(vllm_config)

        # The worker computes on the calling thread, so only pipeline stages have something to overlap.
        if vllm_config.parallel_config.pipeline_parallel_size == 1:
            vllm_config.scheduler_config.async_scheduling = False
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = f"{_PACKAGE}.worker.HostWorker"
        add_middleware("vllm_ascend_k3.platforms.metrics.Metrics")
        for name, value in _ENVIRONMENT_DEFAULTS.items():
            os.environ.setdefault(name, value)

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return f"{_PACKAGE}.communicator.GlooCommunicator"

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, **kwargs: Any) -> str:
        if not attn_selector_config.use_mla:
            return f"{_PACKAGE}.grouped_attention.GroupedAttentionBackend"
        return f"{_PACKAGE}.attention.HostMLABackend"

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        from vllm_ascend_k3.platforms.host import kernels

        kernels.install()


def _use_equivalents(vllm_config: "VllmConfig") -> None:
    """For flags that make a GPU faster and change no result, so that a cluster's command also runs here."""
    parallel, drafts = vllm_config.parallel_config, vllm_config.speculative_config
    for load in filter(None, (vllm_config.load_config, drafts and drafts.draft_load_config)):
        if load.load_format in ("fastsafetensors", "instanttensor"):
            logger.info_once("--load-format %s needs a GPU, so safetensors reads the files", load.load_format)
            load.load_format = "safetensors"
    if parallel.enable_ep_weight_filter:
        logger.info_once("--enable-ep-weight-filter has no effect here: each rank checks every tensor")
        parallel.enable_ep_weight_filter = False
    if parallel.all2all_backend != _ALL2ALL:
        logger.info_once("--all2all-backend %s needs a GPU, so %s runs", parallel.all2all_backend, _ALL2ALL)
        parallel.all2all_backend = _ALL2ALL
        if drafts and drafts.draft_parallel_config:
            drafts.draft_parallel_config.all2all_backend = _ALL2ALL


def kda_backend(vllm_config: "VllmConfig") -> tuple[str, str]:
    """The name and description of KDA's backend; raises if the chosen one cannot serve."""
    from vllm_ascend_k3.ops import dispatch

    model = vllm_config.model_config
    kda = model.hf_text_config.linear_attn_config
    dtype, head_dim = model.dtype, kda["head_dim"]
    if drafts := vllm_config.num_speculative_tokens:
        conv = {"dtypes": (dtype, dtype), "taps": kda["short_conv_kernel_size"], "channels_last": True}
        decode = {"head_dim": head_dim, "steps": drafts + 1, "channels": 3 * head_dim, **conv}
        dispatch.choose("kda_decode", "cpu", decode)
    choice = dispatch.choose("chunk_kda_fwd", "cpu", {"dtype": dtype, "k_dim": head_dim, "v_dim": head_dim})
    return choice.backend, dispatch.describe(choice, "cpu")
