"""The Ascend platform: our layers inside vllm-ascend's K3 models, worker and runner.

vLLM calls `register` in each of its processes, also for other models, so it imports no layer.
"""

from functools import cache, partial
from typing import Any

from vllm_ascend_k3 import envs
from vllm_ascend_k3.platforms.ascend import support
from vllm_ascend_k3.platforms.vllm_patches import (
    add_middleware,
    after_config_check,
    reset_caches_after_reload,
)

_STOCK_WORKER = "vllm_ascend.worker.worker.NPUWorker"
_WORKER = f"{__name__}.worker.K3Worker"

# vllm-ascend's multimodal K3 looks its text model up under the first name.
_MODELS = {
    "KimiLinearForCausalLM": "K3ForCausalLM",
    "KimiK3ForCausalLM": "K3ForCausalLM",
    "KimiK3MTPModel": "K3MTP",
    "K3DSparkModel": "K3DSpark",
}


def is_active() -> bool:
    """Whether vllm-ascend is vLLM's platform, and the plugin is not turned off."""
    from vllm.platforms import current_platform

    if not type(current_platform).__module__.startswith("vllm_ascend."):
        return False
    support.wanted_layers()  # Refuses a misspelt setting before any worker starts.
    return not support.is_off()


@cache  # vLLM may call a plugin twice.
def register() -> None:
    problem = "" if envs.skips_version_check() else support.version_problem()
    problem = problem and f"{problem}. {envs.SKIP_VERSION_CHECK}=1 tries them anyway"
    if problem := problem or support.chip_problem(support.built_chip()):
        after_config_check(support.MODEL_TYPE, partial(_fall_back, problem))
        return

    import vllm_ascend.models

    # Both plugins register the same names, the last one wins, and vLLM calls them in no set order.
    register_stock = vllm_ascend.models.register_model

    def register_both() -> None:
        register_stock()
        _register_models()

    vllm_ascend.models.register_model = register_both
    _register_models()
    _keep_released_format()
    reset_caches_after_reload(support.MODEL_TYPE)
    after_config_check(support.MODEL_TYPE, _choose_worker)


def _keep_released_format() -> None:
    """vLLM renames it to `mxfp4`, which vllm-ascend refuses, although it reads it as compressed-tensors."""
    from vllm.model_executor.models.config import KimiK3ForConditionalGenerationConfig

    KimiK3ForConditionalGenerationConfig.verify_and_update_model_config = staticmethod(lambda config: None)


def _register_models() -> None:
    from vllm import ModelRegistry

    for architecture, name in _MODELS.items():
        ModelRegistry.register_model(architecture, f"{__name__}.models:{name}")


def _fall_back(reason: str, vllm_config: Any) -> None:
    from vllm_ascend_k3.logger import logger

    if named := support.named_layers():
        raise support.cannot_serve(named, reason)
    logger.warning_once("vllm-ascend-k3 leaves all layers to vllm-ascend, because %s", reason)


def _choose_worker(vllm_config: Any) -> None:
    if reason := support.other_model(vllm_config.model_config.hf_text_config):
        _fall_back(reason, vllm_config)
        return
    envs.trial_timeout()  # Refuses a bad setting before any worker starts.
    parallel = vllm_config.parallel_config
    if vllm_config.cache_config.use_replayssm and parallel.pipeline_parallel_size > 1:
        # vLLM refuses this too, in a check that vllm-ascend replaces.
        raise ValueError(
            "Leave out --use-replayssm, because it gives wrong outputs with pipeline parallelism: a stage"
            " takes other steps before it learns which drafts were accepted, and these overwrite the records"
        )
    if parallel.worker_cls == _STOCK_WORKER:
        parallel.worker_cls = _WORKER
    if parallel.worker_cls == _WORKER:
        add_middleware("vllm_ascend_k3.platforms.metrics.Metrics")
