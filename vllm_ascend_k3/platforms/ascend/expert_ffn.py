"""The routed experts in W4A8 as our operator, between vllm-ascend's dispatch and combine."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm_ascend.quantization.methods.w4a8.w4a8 import AscendW4A8DynamicFusedMoEMethod
from vllm_ascend.utils import ASCEND_QUANTIZATION_METHOD, dispose_tensor

from vllm_ascend_k3 import ops
from vllm_ascend_k3.ops.experts.int4 import BLOCK_BYTES, BLOCK_INPUTS
from vllm_ascend_k3.platforms.ascend import backends, patches, rules
from vllm_ascend_k3.platforms.ascend.features import features_of
from vllm_ascend_k3.platforms.ascend.situ import COUNTS, bounds_of

_MATRICES = ("w13", "w2")
_PARTS = ("weight", "weight_scale", "scale_bias")


def _pack_in_place(weight: Tensor) -> Tensor:
    """One expert at a time, since a second copy of a layer's experts may not fit."""
    experts, pairs, inputs = weight.shape
    packed = weight.view(experts, inputs // BLOCK_INPUTS, 2 * pairs, BLOCK_BYTES)
    for expert in range(experts):
        packed[expert] = ops.pack_int4(weight[expert])
    return packed


class FusedExperts(AscendW4A8DynamicFusedMoEMethod):
    """vllm-ascend asks for the two matmuls in turn. All the work is done in the second."""

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        for matrix in _MATRICES:
            weight, scale, scale_bias = (getattr(layer, f"{matrix}_{part}") for part in _PARTS)
            weight.data = _pack_in_place(weight.data)
            scale.data = scale.data.squeeze(-1)
            # That of w2 comes in parts, so that each rank can add up those of its own inputs.
            scale_bias.data = scale_bias.data.sum(-1)

    def supports_fused_activation(self, activation: Any) -> bool:
        return True

    def apply_gmm1_act_quant(self, mlp_compute_input: Any) -> tuple[Tensor, Tensor]:
        x, scale = mlp_compute_input.hidden_states, mlp_compute_input.dynamic_scale
        if scale is None:
            import torch_npu

            x, scale = torch_npu.npu_dynamic_quant(x, dst_type=torch.int8)
        return x, scale

    def apply_gmm2(self, mlp_compute_input: Any, hidden_states: Tensor, act_out_scale: Tensor) -> Tensor:
        work, counts = mlp_compute_input, mlp_compute_input.group_list
        if work.group_list_type != COUNTS:
            counts = counts.diff(prepend=counts.new_zeros(1))
        weights = (getattr(work.layer, f"{matrix}_{part}") for matrix in _MATRICES for part in _PARTS)
        y = ops.npu_expert_ffn(hidden_states, act_out_scale, counts, *weights, **bounds_of(work))
        # As vllm-ascend does, so that the combine can use this memory.
        dispose_tensor(work.hidden_states)
        return y


def install(experts: Any, config: VllmConfig) -> rules.Outcome:
    """Puts ours in if it applies, and says so."""
    scheme: Any = getattr(experts.quant_method, "quant_method", None)
    model = config.model_config.hf_text_config
    is_w4a8 = (
        type(scheme) is AscendW4A8DynamicFusedMoEMethod
        and scheme.quant_method == ASCEND_QUANTIZATION_METHOD
        and model.hidden_act == "situ"
    )
    features = features_of(
        config, experts="w4a8" if is_w4a8 else "other", eplb=config.parallel_config.enable_eplb
    )
    if (ruled := rules.outcome("expert_ffn", features)) != rules.OURS:
        return ruled
    _, intermediate, hidden = experts.w13_weight.shape
    specs = {"expert_ffn": {"hidden": hidden, "intermediate": intermediate, **bounds_of(model)}}
    if intermediate % BLOCK_INPUTS or hidden % BLOCK_INPUTS:
        return rules.stock(f"a rank's experts are {hidden} by {intermediate}, and not multiples of 64")
    if reason := backends.fallback_reason(config, experts.w13_weight.device.type, specs):
        return rules.stock(reason)
    patches.swap_class(scheme, FusedExperts)
    return rules.OURS
