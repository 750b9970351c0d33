"""The shared experts' SiTU as one kernel of ours, and their int8 input quantised before it is gathered."""

from typing import Any, Literal

from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.activation import SituAndMul
from vllm_ascend.ascend_forward_context import _EXTRA_CTX
from vllm_ascend.ops.fused_moe.shared_experts import (
    AscendSharedExperts,
    SharedExpertMLPPath,
    SharedExpertParallelMode,
)

from vllm_ascend_k3 import ops
from vllm_ascend_k3.platforms.ascend import backends, patches, rules
from vllm_ascend_k3.platforms.ascend.features import features_of

# From this many tokens on, a step gathers int8 rows and their scales. That is one collective more, but half
# the bytes, and each rank quantises only its own rows.
FEWEST_TOKENS_IN_INT8 = 2048

_KINDS: dict[Any, Literal["int8", "mxfp8"]] = {
    SharedExpertMLPPath.A8_INT_FUSED: "int8",
    SharedExpertMLPPath.A8_MXFP_FUSED: "mxfp8",
}


def _bounds(activation: SituAndMul) -> dict[str, Any]:
    return {"beta": activation.beta, "linear_beta": activation.linear_beta or 0.0}


class Situ(SituAndMul):
    def forward(self, x: Tensor) -> Tensor:
        return ops.npu_situ_and_mul(x, **_bounds(self))


class Int8SharedExperts(AscendSharedExperts):
    """Each of these private methods is one stage of vllm-ascend's forward pass."""

    def _gathers_int8(self) -> bool:
        """With a second stream, vllm-ascend has started the gather before any of these stages."""
        return (
            _EXTRA_CTX.num_tokens >= FEWEST_TOKENS_IN_INT8
            and not self.multistream_overlap
            and self.parallel_mode() is SharedExpertParallelMode.SEQUENCE_PARALLEL_ONLY
            and self._select_mlp_path() is SharedExpertMLPPath.A8_INT_FUSED
        )

    def _gather_sp_input(self, hidden_states: Tensor) -> Tensor:
        return hidden_states if self._gathers_int8() else super()._gather_sp_input(hidden_states)

    def _prepare_gate_up_input(self, hidden_states: Tensor) -> Any:
        quantized = super()._prepare_gate_up_input(hidden_states)
        return tuple(map(super()._gather_sp_input, quantized)) if self._gathers_int8() else quantized

    def _run_a8_int_mlp(self, submitted_gate_up: Any, milestones: Any) -> Tensor:
        import torch_npu

        gate_up, down = self.layer.gate_up_proj, self.layer.down_proj

        def wait_for(milestone: str) -> None:
            self._wait_for_routed_stage(milestones, getattr(milestones, milestone), milestone)

        wait_for("shared_activation_overlap_start")
        h, h_scale = ops.npu_dequant_situ_quant(
            submitted_gate_up.gate_up,
            weight_scale=gate_up.weight_scale_fp32,
            activation_scale=submitted_gate_up.gate_up_input_scale,
            **_bounds(self.situ_activation),
        )
        wait_for("routed_combine_start")
        dtype = submitted_gate_up.hidden_states.dtype
        out: Tensor = torch_npu.npu_quant_matmul(
            h, down.weight, down.weight_scale, pertoken_scale=h_scale, bias=None, output_dtype=dtype
        )
        return out


def install(runner: Any, config: VllmConfig) -> rules.Outcome:
    """Puts ours in if it applies, and says so."""
    shared = runner.ascend_shared_experts
    if shared is None:
        return rules.Outcome("unused", "the model has no shared experts")
    if (
        type(shared.situ_activation) is not SituAndMul
        or getattr(shared.layer, "expert_gate", None) is not None
    ):
        return rules.stock("the shared experts are not a plain MLP with SiTU")
    kind = _KINDS.get(shared._select_mlp_path(), "plain")
    width = shared.layer.down_proj.input_size_per_partition
    features = features_of(config, shared_experts=kind, shared_width=width)
    if (ruled := rules.outcome("shared_experts", features)) != rules.OURS:
        return ruled
    bounds, device = _bounds(shared.situ_activation), next(shared.layer.parameters()).device.type
    specs = (
        {"dequant_situ_quant": bounds}
        if kind == "int8"
        else {"situ_and_mul": bounds | {"dtype": config.model_config.dtype}}
    )
    if reason := backends.fallback_reason(config, device, specs, breaks_graphs=False):
        return rules.stock(reason)
    if kind == "int8":
        patches.swap_class(shared, Int8SharedExperts)
    else:
        patches.swap_class(shared.situ_activation, Situ)
    return rules.OURS
