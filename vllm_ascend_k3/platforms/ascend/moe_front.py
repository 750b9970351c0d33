"""vllm-ascend's decoder layer, with one launch between its attention and its experts.

Its own code still runs the layer, with its streams and collectives. Where that code asks for the MoE's
attention residual, `npu_moe_front` runs. The gate, the down projection and the router hand on the results.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm_ascend.models.kimi_k3.kimi_k3 import AscendKimiDecoderLayer, AscendKimiK3RoutedLinear
from vllm_ascend.ops.fused_moe.gate_linear import AscendGateLinear

from vllm_ascend_k3 import ops
from vllm_ascend_k3.ops.moe.front import FrontResults, FrontSizes
from vllm_ascend_k3.platforms.ascend import backends, patches, residual, router, rules
from vllm_ascend_k3.platforms.ascend.features import features_of
from vllm_ascend_k3.platforms.ascend.linear import weight_and_scales, weight_kind


@dataclass
class Ahead:
    """What the operator has computed for a layer's MoE. It is empty outside that layer's step."""

    results: FrontResults | None = None
    scale: float = 1.0

    def route(self, of_router: Any, logits: Tensor) -> tuple[Tensor, Tensor] | None:
        """None if the rows have since been padded, split or gathered, or MegaMoE wants another scale."""
        if self.results is None or of_router.routed_scaling_factor != self.scale:
            return None
        ours = self.results.logits
        is_unchanged = (logits.data_ptr(), logits.shape) == (ours.data_ptr(), ours.shape)
        return (self.results.weights, self.results.experts) if is_unchanged else None


class Gate(AscendGateLinear):
    ahead: Ahead

    def forward(self, x: Tensor) -> Any:
        results = self.ahead.results
        return super().forward(x) if results is None else (results.logits, None)


class DownProjection(AscendKimiK3RoutedLinear):
    ahead: Ahead

    def forward(self, x: Tensor) -> Any:
        results = self.ahead.results
        return super().forward(x) if results is None else (results.latent, None)

    def prepare_moe_overlap_input(self, x: Tensor) -> Any:
        """Without a quantised input, the runner calls `forward`."""
        return super().prepare_moe_overlap_input(x) if self.ahead.results is None else None


class DecoderLayer(AscendKimiDecoderLayer):
    ahead: Ahead
    most_rows: int

    def forward_attn_residual(
        self, positions: Tensor, hidden_states: Tensor, *others: Any, **options: Any
    ) -> Any:
        forward = partial(super().forward_attn_residual, positions, hidden_states, *others, **options)
        if len(hidden_states) > self.most_rows:
            return forward()
        try:
            with patches.replacing_residual(self.mlp_res_proj.weight, self.front):
                return forward()
        finally:
            self.ahead.results = None

    def front(
        self,
        prefix_sum: Tensor,
        addend: Tensor | None,
        block_residual: Tensor,
        proj_weight: Tensor,
        norm_weight: Tensor,
        norm_eps: float,
        num_valid_blocks: int,
        output_norm_weight: Tensor,
        output_norm_eps: float,
    ) -> tuple[Tensor, Tensor, None]:
        """Under the signature of `attn_res_fwd`."""
        gate, down, routing = self.mlp.gate, self.mlp.routed_expert_down_proj, self.mlp.experts.router
        weight, scales = weight_and_scales(down)
        self.ahead.scale = routing.routed_scaling_factor
        results = ops.npu_moe_front(
            prefix_sum, block_residual, num_valid_blocks, norm_weight, proj_weight[0], output_norm_weight,
            gate.weight, gate.e_score_correction_bias, weight, routing.top_k, delta=addend,
            down_scales=scales, epsilon=norm_eps, out_epsilon=output_norm_eps,
            renormalize=routing.renormalize, scale=self.ahead.scale,
        )  # fmt: skip
        self.ahead.results = FrontResults(*results)
        return self.ahead.results.hidden, self.ahead.results.total, None


def install(model: Any, config: VllmConfig) -> rules.Outcome:
    """Puts ours into all layers with experts if it applies, and says so."""
    layers = [x for x in model.modules() if isinstance(x, AscendKimiDecoderLayer) and x.is_moe_layer]
    features, entries = features_of(config), residual.bank_entries(model)
    for layer in layers:
        if reason := _unsupported_reason(layer.mlp, entries, features, config):
            return rules.stock(reason)
    for layer in layers:
        moe, ahead = layer.mlp, Ahead()
        for module, ours in (
            (layer, DecoderLayer),
            (moe.gate, Gate),
            (moe.routed_expert_down_proj, DownProjection),
        ):
            patches.extend(module, ours)
            module.ahead = ahead
        layer.most_rows = rules.MOE_FRONT_ROWS[features.chip]
        patches.replace_routing(moe.experts.router, partial(ahead.route, moe.experts.router))
    return rules.OURS


def _unsupported_reason(moe: Any, entries: int, features: rules.Features, config: VllmConfig) -> str:
    down, routing = moe.routed_expert_down_proj, moe.experts.router
    if down is None:
        return "the experts have no latent"
    features = replace(features, eplb=routing.eplb_state is not None, latent_projections=weight_kind(down))
    sizes = FrontSizes(down.input_size, entries, moe.n_routed_experts, down.output_size, routing.top_k)
    spec = {"moe_front": {"dtype": moe.gate.weight.dtype, "sizes": sizes}}
    return (
        rules.outcome("moe_front", features).reason
        or router.unsupported_reason(routing)
        or backends.fallback_reason(config, down.weight.device.type, spec, breaks_graphs=False)
    )
