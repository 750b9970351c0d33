"""vllm-ascend's K3 and its drafts. Each builds as it does there, then gets our layers where they apply."""

from collections.abc import Iterable

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm_ascend.models.kimi_k3.kimi_k3 import (
    AscendKimiK3DeltaAttention,
    AscendKimiLinearForCausalLM,
    AscendKimiMLAAttention,
)
from vllm_ascend.models.kimi_k3.kimi_k3_dspark import AscendK3DSparkForCausalLM
from vllm_ascend.models.kimi_k3.kimi_k3_mtp import AscendKimiK3MTP
from vllm_ascend.ops.fused_moe.routed_experts import AscendRoutedExperts

from vllm_ascend_k3.platforms.ascend import kda, mla, mla_decode, residual, router, situ, state, support
from vllm_ascend_k3.platforms.ascend.mla_norms import use_published_eps

# vLLM prints only the loggers below its own.
logger = init_logger("vllm.ascend_k3")

# By the names in `support.LAYERS`: the module to look for, and what puts ours into it.
_INSTALLERS = {
    "kda": (AscendKimiK3DeltaAttention, kda.install),
    "mla_prolog": (AscendKimiMLAAttention, mla.install),
    "state_copy": (AscendKimiLinearForCausalLM, state.install),
    "attn_residual": (AscendKimiLinearForCausalLM, residual.install),
    "situ": (AscendRoutedExperts, situ.install),
    "router": (AscendRoutedExperts, router.install),
    "mla_decode": (AscendKimiMLAAttention, mla_decode.install),
}


def install_layers(model: nn.Module, config: VllmConfig) -> None:
    """Runs before any weight is read, and logs one line for each kind of layer and outcome."""
    drafts = config.speculative_config
    target = config.model_config if drafts is None else drafts.target_model_config
    if reason := support.other_model(target.hf_text_config):
        logger.info_once("vllm-ascend-k3 leaves all layers to vllm-ascend, because %s", reason)
        return
    use_published_eps(model)
    if isinstance(model, AscendKimiLinearForCausalLM):
        state.guard_placeholders(model, config)
    for name in support.wanted_layers():
        kind, install = _INSTALLERS[name]
        for module in model.modules():
            if isinstance(module, kind):
                logger.info_once("%s of %s: %s", name, type(model).__name__, install(module, config))


class K3ForCausalLM(AscendKimiLinearForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        install_layers(self, vllm_config)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """vLLM would refuse a plain checkpoint for lack of a parameter that vllm-ascend derives later."""
        derived = {name for name, _ in self.named_parameters() if name.endswith(".ascend_conv1d_weight")}
        return {*super().load_weights(weights), *derived}


class K3MTP(AscendKimiK3MTP):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        install_layers(self, vllm_config)


class K3DSpark(AscendK3DSparkForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        install_layers(self, vllm_config)
