"""vllm-ascend's choice of experts, by our router."""

from functools import partial
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm_ascend.ops.fused_moe.router.fused_topk_router import AscendFusedTopKRouter

from vllm_ascend_k3 import ops
from vllm_ascend_k3.platforms.ascend import backends, patches, rules
from vllm_ascend_k3.platforms.ascend.features import features_of


def _route(router: AscendFusedTopKRouter, logits: Tensor) -> tuple[Tensor, Tensor]:
    options = {"renormalize": router.renormalize, "scale": router.routed_scaling_factor}
    return ops.npu_moe_route(logits, router.e_score_correction_bias, router.top_k, **options)


def unsupported_reason(router: Any) -> str:
    """Why our operators do not choose as this router does, or ""."""
    if type(router) is not AscendFusedTopKRouter:
        return "its own fused router does not apply either"
    reasons: dict[str, object] = {
        "the scores are not a sigmoid": router.scoring_func != "sigmoid",
        "the experts are chosen by group": router.num_expert_group not in (None, 1),
    }
    return rules.first(reasons)


def install(experts: Any, config: VllmConfig) -> rules.Outcome:
    """Puts ours in if it applies, and says so."""
    router, device = experts.router, next(experts.parameters()).device.type
    specs = {"moe_route": {"width": router.global_num_experts}}
    reason = rules.outcome("router", features_of(config, eplb=router.eplb_state is not None)).reason
    reason = reason or unsupported_reason(router)
    if reason := reason or backends.fallback_reason(config, device, specs, breaks_graphs=False):
        return rules.stock(reason)
    patches.replace_routing(router, partial(_route, router))
    return rules.OURS
