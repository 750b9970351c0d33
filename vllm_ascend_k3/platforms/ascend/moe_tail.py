"""vllm-ascend's way from the routed experts' latent back to the hidden width, in one launch."""

from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm_ascend.models.kimi_k3.kimi_k3 import AscendKimiRoutedOutputTransform

from vllm_ascend_k3 import ops
from vllm_ascend_k3.platforms.ascend import backends, patches, rules
from vllm_ascend_k3.platforms.ascend.features import features_of
from vllm_ascend_k3.platforms.ascend.linear import weight_and_scales, weight_kind


class RoutedOutputTransform(AscendKimiRoutedOutputTransform):
    def forward(self, hidden_states: Tensor) -> Tensor:
        norm, up = self.norm, self.up_proj
        # vllm-ascend gives a norm its bias only while it loads the weights.
        if len(hidden_states) > rules.MOE_TAIL_ROWS or getattr(norm, "bias_loaded", False):
            result: Tensor = super().forward(hidden_states)
            return result
        weight, scales = weight_and_scales(up)
        return ops.npu_moe_tail(hidden_states, norm.weight, weight, scales, norm.variance_epsilon)


def projections_of(module: nn.Module) -> rules.WeightKind:
    """The kind of the first up projection in it."""
    ups = [x.up_proj for x in module.modules() if isinstance(x, AscendKimiRoutedOutputTransform)]
    return weight_kind(ups[0]) if ups else "plain"


def install(transform: Any, config: VllmConfig) -> rules.Outcome:
    """Puts ours in if it applies, and says so."""
    up = transform.up_proj
    if transform.norm is None:
        return rules.stock("the experts' latent has no norm")
    spec = {"dtype": transform.norm.weight.dtype, "latent": up.input_size, "hidden": up.output_size}
    reason = rules.outcome(
        "moe_tail", features_of(config, latent_projections=projections_of(transform))
    ).reason
    device = up.weight.device.type
    if reason := reason or backends.fallback_reason(config, device, {"moe_tail": spec}, breaks_graphs=False):
        return rules.stock(reason)
    patches.swap_class(transform, RoutedOutputTransform)
    return rules.OURS
