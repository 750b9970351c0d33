"""Our KDA layer, with one launch from its input to its output in a step that only decodes."""

from typing import Any

from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.forward_context import get_forward_context
from vllm.models.common.ops.sequence_parallel import sp_reduce_scatter
from vllm_ascend.attention.utils import maybe_save_kv_layer_to_connector, wait_for_kv_layer_from_connector
from vllm_ascend.models.kimi_k3.kimi_k3 import AscendKimiK3DeltaAttention
from vllm_ascend.ops.linear_op import KimiOProjMMReduceScatterOp

from vllm_ascend_k3 import ops
from vllm_ascend_k3.layers.kda_step import KdaStep
from vllm_ascend_k3.platforms.ascend import backends, kda, kda_step, patches, rules
from vllm_ascend_k3.platforms.ascend.features import features_of
from vllm_ascend_k3.platforms.ascend.linear import weight_kind


class Sublayer(kda.DeltaAttention):
    most_tokens: int

    def forward(self, hidden_states: Tensor, positions: Tensor) -> Tensor:
        step = self.fused_step(len(hidden_states))
        if step is None or step.decodes is None:
            separate: Tensor = super().forward(hidden_states, positions)
            return separate
        core, decodes = self.core(), step.decodes
        wait_for_kv_layer_from_connector(self.prefix)
        term = ops.npu_kda_sublayer(
            hidden_states, **self.projections(), conv_weight=core.conv_weight, norm_weight=core.norm_weight,
            A_log=core.A_log, dt_bias=core.dt_bias, conv_pool=core.conv_pool, state_pool=core.state_pool,
            cu_seqlens=decodes.cu_seqlens, state_indices=decodes.slots, num_accepted_tokens=decodes.accepted,
            lower_bound=core.lower_bound, epsilon=core.epsilon, null_slot=step.null_slot,
        )  # fmt: skip
        maybe_save_kv_layer_to_connector("", [])
        return self.reduce(term)

    def fused_step(self, tokens: int) -> KdaStep | None:
        """None for a step that keeps the separate launches."""
        context = get_forward_context()
        # A piecewise graph is captured once for steps of all kinds.
        if context.attn_metadata is None or context.cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE:
            return None
        batch = context.attn_metadata[self.prefix]
        return None if batch.num_prefills or tokens > self.most_tokens else kda_step.translate(batch)

    def projections(self) -> dict[str, Any]:
        """Views of vllm-ascend's own weights. After a reload, `HeldTensors` refills the scales."""
        packed, heads, channels = self.in_proj_qkvgfab, self.local_num_heads, self.local_projection_size
        if self.uses_mixed_projection:
            # Between b and g lies the product of f_b and f_a. Its factors are a sixth of the bytes, or less.
            gates, qkv, scales = self.fused_bfg_proj, packed.weight, packed.weight_scale_fp32
            b, _, g = gates.weight.split([heads, channels, channels])
            f_a, f_b = gates.f_a_weight, gates.f_b_weight
        else:
            sizes = [3 * channels, channels, self.head_dim, heads, self.in_proj_padding]
            (qkv, g, f_a, b, _), f_b, scales = packed.weight.split(sizes), self.f_b_proj.weight, None
        weights = {"qkv": qkv, "g": g, "f_a": f_a, "f_b": f_b, "b": b, "o": self.o_proj.weight}
        return {f"{name}_weight": weight for name, weight in weights.items()} | {"qkv_scales": scales}

    def reduce(self, term: Tensor) -> Any:
        """What `o_proj` does after its product. It fuses that with its ReduceScatter only for prompts."""
        if self.o_proj.custom_op is not None:
            return sp_reduce_scatter(term)
        sums_here = self.o_proj.reduce_results and self.o_proj.tp_size > 1
        return tensor_model_parallel_all_reduce(term) if sums_here else term


def install(layer: AscendKimiK3DeltaAttention, config: VllmConfig) -> rules.Outcome:
    """After the layer `kda`. Puts ours in if it applies, and says so."""
    features = features_of(
        config,
        fine_grained_tp=layer.qkv_layout is not None,
        o_proj_tp=type(layer.o_proj.custom_op) not in (type(None), KimiOProjMMReduceScatterOp),
        kda_projections=_projections(layer),
    )
    if (ruled := rules.outcome("kda_sublayer", features)) != rules.OURS:
        return ruled
    tokens = rules.KDA_SUBLAYER_TOKENS[features.chip][features.kda_projections]
    spec = kda.specs(layer, config)["kda_decode"]
    spec |= {"tokens": tokens, "hidden": layer.hidden_size, "heads": layer.local_num_heads}
    if reason := backends.fallback_reason(config, layer.A_log.device.type, {"kda_sublayer": spec}):
        return rules.stock(reason)
    if not isinstance(layer, kda.DeltaAttention):
        return rules.stock(rules.NEEDS_KDA)
    patches.swap_class(layer, Sublayer)
    layer.most_tokens = tokens
    return rules.OURS


def _projections(layer: Any) -> str:
    def is_plain(name: str) -> bool:
        return weight_kind(getattr(layer, name)) == "plain"

    if not layer.uses_mixed_projection:
        return "plain" if all(map(is_plain, ("in_proj_qkvgfab", "f_b_proj", "o_proj"))) else "other"
    return "int8" if weight_kind(layer.in_proj_qkvgfab) == "int8" and is_plain("o_proj") else "other"
