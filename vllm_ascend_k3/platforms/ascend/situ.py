"""The routed experts' SiTU and its quantisation as our operator, after a plain grouped matmul."""

from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm_ascend.quantization.methods.w4a8.w4a8 import AscendW4A8DynamicFusedMoEMethod
from vllm_ascend.quantization.methods.w4a8.w4a8_mxfp4 import AscendW4A8MXFPDynamicFusedMoEMethod

from vllm_ascend_k3 import ops
from vllm_ascend_k3.platforms.ascend import backends, patches, rules
from vllm_ascend_k3.platforms.ascend.features import features_of

# `group_list_type`: each expert's rows, not their running sum.
COUNTS = 1


def bounds_of(holder: Any) -> dict[str, Any]:
    """SiTU's, from the model's configuration or from a step's work."""
    return {
        "beta": holder.activation_situ_beta or 1.0,
        "linear_beta": holder.activation_situ_linear_beta or 0.0,
    }


def _situ(work: Any) -> dict[str, Any]:
    return bounds_of(work) | {"activate_left": True}


class Int8Experts(AscendW4A8DynamicFusedMoEMethod):
    def supports_fused_activation(self, activation: Any) -> bool:
        return True

    def apply_gmm1_act_quant(self, mlp_compute_input: Any) -> tuple[Tensor, Tensor]:
        work = mlp_compute_input
        # With the counts, the rows of other ranks' experts are not even read.
        counts = work.group_list if work.group_list_type == COUNTS else None
        return ops.npu_dequant_situ_quant(self.apply_gmm1(work), group_index=counts, **_situ(work))


class Mxfp8Experts(AscendW4A8MXFPDynamicFusedMoEMethod):
    def apply_gmm1_act_quant(self, mlp_compute_input: Any) -> tuple[Tensor, Tensor]:
        return ops.npu_situ_mx_quant(self.apply_gmm1(mlp_compute_input), **_situ(mlp_compute_input))


_OURS = {
    AscendW4A8DynamicFusedMoEMethod: ("w4a8", Int8Experts, "dequant_situ_quant"),
    AscendW4A8MXFPDynamicFusedMoEMethod: ("mxfp4", Mxfp8Experts, "situ_mx_quant"),
}


def install(experts: Any, config: VllmConfig) -> rules.Outcome:
    """Puts ours in if it applies, and says so."""
    scheme, model = getattr(experts.quant_method, "quant_method", None), config.model_config.hf_text_config
    is_known = type(scheme) in _OURS and model.hidden_act == "situ"
    kind, subclass, operator = _OURS[type(scheme)] if is_known else ("other", object, "")
    if (ruled := rules.outcome("situ", features_of(config, experts=kind))) != rules.OURS:
        return ruled
    if reason := backends.fallback_reason(
        config, next(experts.parameters()).device.type, {operator: bounds_of(model)}
    ):
        return rules.stock(reason)
    patches.swap_class(scheme, subclass)
    return rules.OURS
