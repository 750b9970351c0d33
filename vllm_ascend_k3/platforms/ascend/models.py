"""vllm-ascend's K3 and its drafts. Each builds as it does there, then gets our layers where they apply."""

from collections.abc import Iterable

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm_ascend.models.kimi_k3.kimi_k3 import (
    AscendKimiK3DeltaAttention,
    AscendKimiLinearForCausalLM,
    AscendKimiMLAAttention,
    AscendKimiRoutedOutputTransform,
)
from vllm_ascend.models.kimi_k3.kimi_k3_dspark import AscendK3DSparkForCausalLM
from vllm_ascend.models.kimi_k3.kimi_k3_mtp import AscendKimiK3MTP
from vllm_ascend.ops.fused_moe.fused_moe import AscendMoERunner
from vllm_ascend.ops.fused_moe.routed_experts import AscendRoutedExperts

from vllm_ascend_k3 import envs, kv_transfer
from vllm_ascend_k3.logger import logger
from vllm_ascend_k3.platforms import status
from vllm_ascend_k3.platforms.ascend import (
    expert_ffn,
    kda,
    kda_sublayer,
    mla,
    mla_decode,
    moe_front,
    moe_tail,
    residual,
    router,
    rules,
    shared_experts,
    situ,
    state,
    support,
)
from vllm_ascend_k3.platforms.ascend.features import features_of, target_of
from vllm_ascend_k3.platforms.ascend.mla_norms import use_published_eps

# By the names in `support.LAYERS`: the module to look for, and what puts ours into it.
_INSTALLERS = {
    "kda": (AscendKimiK3DeltaAttention, kda.install),
    "mla_prolog": (AscendKimiMLAAttention, mla.install),
    "state_copy": (AscendKimiLinearForCausalLM, state.install),
    "kda_sublayer": (AscendKimiK3DeltaAttention, kda_sublayer.install),
    "attn_residual": (AscendKimiLinearForCausalLM, residual.install),
    "situ": (AscendRoutedExperts, situ.install),
    "expert_ffn": (AscendRoutedExperts, expert_ffn.install),
    "router": (AscendRoutedExperts, router.install),
    "mla_decode": (AscendKimiMLAAttention, mla_decode.install),
    # After `router`, which then chooses for the steps that this one leaves.
    "moe_front": (AscendKimiLinearForCausalLM, moe_front.install),
    "shared_experts": (AscendMoERunner, shared_experts.install),
    "moe_tail": (AscendKimiRoutedOutputTransform, moe_tail.install),
}


def install_layers(model: nn.Module, config: VllmConfig) -> None:
    """Runs before any weight is read, and logs one line for each kind of layer and outcome."""
    if support.other_model(target_of(config)):
        return
    features = features_of(config, latent_projections=moe_tail.projections_of(model))
    if not features.k31:
        use_published_eps(model)
    if isinstance(model, AscendKimiLinearForCausalLM):
        state.guard_placeholders(model, config)
    asked_for = {*support.named_layers(), *support.added_layers(envs.get(envs.LAYERS))}
    for name, (kind, install) in _INSTALLERS.items():
        wanted = name in support.wanted_layers()
        modules = [module for module in model.modules() if isinstance(module, kind)]
        if wanted and name not in asked_for and (reason := rules.left_out(name, features)):
            wanted = False
            if modules:
                logger.info_once("%s of %s: off by default, because %s", name, type(model).__name__, reason)
        ruled = rules.outcome(name, features) if wanted else rules.stock("")
        outcomes = [install(module, config) if ruled.runs_ours else ruled for module in modules]
        if wanted:
            for outcome in dict.fromkeys(outcomes):
                _report(name, model, outcome)
        if kinds := {outcome.label for outcome in outcomes}:
            served_by = kinds.pop() if len(kinds) == 1 else "partly"
            status.layers[type(model).__name__, name] = served_by, wanted


def _report(name: str, model: nn.Module, outcome: rules.Outcome) -> None:
    # Not for a draft: no setting could then ask for the target's layer alone.
    is_required = name in support.named_layers() and isinstance(model, AscendKimiLinearForCausalLM)
    if is_required and outcome.served_by == "vllm-ascend's":
        raise support.cannot_serve([name], outcome.reason)
    log = logger.info_once if outcome.served_by in ("ours", "unused") else logger.warning_once
    log("%s of %s: %s", name, type(model).__name__, str(outcome))


class K3ForCausalLM(AscendKimiLinearForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        kv_transfer.prepare_ascend_model(vllm_config)
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        install_layers(self, vllm_config)

    def set_dspark_aux_capture_materialized(self, enabled: bool) -> None:
        """vllm-ascend gives all GQA drafts the mixes. vLLM gives a speculators draft the running sums."""
        draft = self.vllm_config.speculative_config.draft_model_config.hf_config
        super().set_dspark_aux_capture_materialized(enabled and draft.model_type != "speculators")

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
