"""The host platform: K3 on a CPU, where the twin stands in for the NPU.

This module decides whether the platform applies. vLLM calls it while it is still
choosing a platform, so most of vLLM cannot be imported yet.
"""

import os
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec

from vllm_ascend_k3 import envs
from vllm_ascend_k3.platforms.ascend.support import MODEL_TYPE, parse_layers

PLUGIN_NAME = "ascend_k3"
ARCHITECTURE = "KimiLinearForCausalLM"
MULTIMODAL_ARCHITECTURE = "KimiK3ForConditionalGeneration"

_PLATFORM_CLASS = f"{__name__}.platform.HostPlatform"


def is_wanted() -> bool:
    """True when asked for, or when nothing else could give vLLM a device."""
    choice = envs.get(envs.PLATFORM) or "auto"
    if choice not in ("auto", "host"):
        raise ValueError(f"{envs.PLATFORM} must be auto or host; got {choice!r}")
    return choice == "host" or not (_has_other_plugin() or _has_builtin_device())


def ignored_layers(setting: str) -> str:
    """A warning if the variable that chooses layers on Ascend is set, or "". Raises if it is misspelt."""
    if not setting.strip(", "):
        return ""
    parse_layers(setting)
    return f"{envs.LAYERS}={setting} has no effect on the host platform, which always runs all of our layers"


def activate() -> str:
    """Prepare this process and its children, and return the platform's class name."""
    # Kernels without a replacement in `kernels` fall back on Triton's interpreter.
    # vLLM keeps Triton without a driver only if the list of GPUs is empty.
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "0"  # On by default for K3.
    # `vllm serve` spawns for CUDA's sake, and each spawned process imports vLLM again.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    os.environ.setdefault("MC_LOG_LEVEL", "WARNING")  # Read as Mooncake is imported. It logs every range.
    return _PLATFORM_CLASS


def is_active() -> bool:
    from vllm.platforms import current_platform

    platform = type(current_platform)
    return f"{platform.__module__}.{platform.__name__}" == _PLATFORM_CLASS


@cache  # vLLM may call a plugin twice, and refuses a second registration.
def register() -> None:
    """Point vLLM's registries at our model, experts and checkpoint formats."""
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
    from vllm.model_executor.models import ModelRegistry

    from vllm_ascend_k3.platforms.host.layers import custom_ops
    from vllm_ascend_k3.platforms.host.layers.moe import PlainExperts
    from vllm_ascend_k3.platforms.host.layers.quantization import register_formats
    from vllm_ascend_k3.platforms.host.models.dspark import GqaDSpark, MlaDSpark
    from vllm_ascend_k3.platforms.host.models.mtp import K3MTP
    from vllm_ascend_k3.platforms.host.models.multimodal import K3ForConditionalGeneration
    from vllm_ascend_k3.platforms.host.models.text import K3ForCausalLM
    from vllm_ascend_k3.platforms.vllm_patches import (
        allow_mtp_without_vision,
        reset_caches_after_reload,
        sleep_between_polls,
        unlink_queues_once_connected,
    )

    # By class: vLLM inspects a model that is given by name in a new process, which takes as long as a start.
    ModelRegistry.register_model(ARCHITECTURE, K3ForCausalLM)
    ModelRegistry.register_model(MULTIMODAL_ARCHITECTURE, K3ForConditionalGeneration)
    ModelRegistry.register_model("KimiK3MTPModel", K3MTP)
    ModelRegistry.register_model("K3DSparkModel", MlaDSpark)
    ModelRegistry.register_model("Qwen3DSparkModel", GqaDSpark)
    allow_mtp_without_vision()
    sleep_between_polls()
    unlink_queues_once_connected()
    reset_caches_after_reload(MODEL_TYPE)
    register_formats()
    UnquantizedFusedMoEMethod.register_oot(PlainExperts)
    custom_ops.register()


def _has_other_plugin() -> bool:
    # vLLM raises if two plugins claim the platform, and vllm-ascend always does.
    names = entry_points(group="vllm.platform_plugins").names
    return bool(names - {PLUGIN_NAME}) or find_spec("vllm_ascend") is not None


def _has_builtin_device() -> bool:
    from vllm.platforms import builtin_platform_plugins

    for detect in builtin_platform_plugins.values():
        try:
            if detect():
                return True
        except Exception:  # vLLM too takes a failed probe for an absent device.
            continue
    return False
