"""vllm-ascend's KDA layer, with its projections and cache, on our operators."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.utils import refill_derived
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID
from vllm_ascend.attention.utils import maybe_save_kv_layer_to_connector, wait_for_kv_layer_from_connector
from vllm_ascend.models.kimi_k3.kimi_k3 import AscendKimiK3DeltaAttention

from vllm_ascend_k3 import ops
from vllm_ascend_k3.layers.kda import CHUNK_SIZE, KdaCore
from vllm_ascend_k3.layers.kda_step import KdaStep
from vllm_ascend_k3.platforms.ascend import backends, kda_step, patches, replay, rules
from vllm_ascend_k3.platforms.ascend.features import features_of
from vllm_ascend_k3.platforms.ascend.kda_gates import GateFactors


class DeltaAttention(patches.WholeKdaCore):
    record_pool: Tensor | None = None
    factors_gate = False
    gate_factors: GateFactors | None = None

    def process_weights_after_loading(self, act_dtype: torch.dtype | None = None) -> None:
        """The operators take both small weights in float32, and the convolution's tap by tap."""
        super().process_weights_after_loading(act_dtype)
        refill_derived(self, "conv_taps", self.conv1d.weight.squeeze(1).T.float().contiguous())
        refill_derived(self, "norm_weight", self.o_norm.weight.float().clone())
        if self.gate_factors is not None:
            self.gate_factors.refill()
        elif self.factors_gate:
            self.gate_factors = GateFactors(self.fused_bfg_proj, self.local_num_heads)

    def project_gates(self, hidden: Tensor) -> Tensor:
        factors = self.gate_factors
        return super().project_gates(hidden) if factors is None else factors.project(hidden)

    def split_gates(self, projected: Tensor) -> tuple[Tensor, ...]:
        factors = self.gate_factors
        return super().split_gates(projected) if factors is None else factors.split(projected)

    def attend(self, qkv: Tensor, gate: Tensor, beta: Tensor, output_gate: Tensor, out: Tensor) -> None:
        batches = get_forward_context().attn_metadata
        if batches is None:  # A profiling run, before there is a cache.
            out.zero_()
            return
        core, step = self.translate(batches[self.prefix])
        wait_for_kv_layer_from_connector(self.prefix)
        core(qkv, gate, beta, output_gate, step, out)
        maybe_save_kv_layer_to_connector("", [])  # As vllm-ascend's connectors expect of a state.

    def translate(self, batch: Any) -> tuple[KdaCore, KdaStep]:
        if self.record_pool is None or not batch.num_spec_decodes:
            return self.core(), kda_step.translate(batch)
        return self.core(self.record_pool), replay.translate(batch, self)

    def core(self, record_pool: Tensor | None = None) -> KdaCore:
        conv_pool, state_pool = self.kv_cache
        return KdaCore(
            conv_weight=self.conv_taps,
            norm_weight=self.norm_weight,
            epsilon=self.o_norm.eps,
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            lower_bound=self.gate_lower_bound,
            conv_pool=conv_pool,
            state_pool=state_pool,
            record_pool=record_pool,
        )


class ChunkDeltaAttention(patches.ChunkKdaOnly):
    def prefill(
        self, tokens: tuple[Tensor, ...], cu_seqlens: list[int], slots: Tensor, has_initial_state: Tensor
    ) -> Tensor:
        q, k, v, gate, beta = tokens
        out, _ = ops.npu_chunk_kda_fwd(
            q, k, v, gate, beta, self.head_dim**-0.5, CHUNK_SIZE, "BSND", cu_seqlens=cu_seqlens,
            use_qk_l2norm_in_kernel=True, use_gate_in_kernel=True, A_log=self.A_log, dt_bias=self.dt_bias,
            safe_gate=self.gate_lower_bound is not None, lower_bound=self.gate_lower_bound,
            state_pool=self.kv_cache[1], state_indices=slots, has_initial_state=has_initial_state,
            null_slot=NULL_BLOCK_ID,
        )  # fmt: skip
        return out


def install(layer: AscendKimiK3DeltaAttention, config: VllmConfig) -> rules.Outcome:
    """Puts in as much of ours as applies, and says what that is."""
    dtype, device = config.model_config.dtype, layer.A_log.device.type
    features = features_of(config, fine_grained_tp=layer.qkv_layout is not None)
    ruled = rules.outcome("kda", features)
    if ruled.served_by == "vllm-ascend's":
        return ruled
    chunk = {"dtype": dtype, "k_dim": layer.head_dim, "v_dim": layer.head_dim}
    # A kernel that goes wrong on this device casts doubt on those that share its code.
    related = "causal_conv1d", "kda_decode"
    reason = backends.fallback_reason(config, device, {"chunk_kda_fwd": chunk})
    if reason := reason or backends.failed_trial(related):
        return rules.stock(reason)

    commits_across_blocks = layer.use_recoverssm and config.cache_config.enable_prefix_caching
    copy = {"state_copy": None} if commits_across_blocks else {}
    if ruled == rules.OURS and (
        reason := backends.fallback_reason(config, device, specs(layer, config))
        or backends.fallback_reason(config, device, copy, breaks_graphs=False)
    ):
        ruled = rules.prefill_only(reason)
    patches.swap_class(layer, DeltaAttention if ruled == rules.OURS else ChunkDeltaAttention)
    if ruled == rules.OURS and layer.uses_mixed_projection:
        layer.factors_gate = not rules.first(rules.hidden_weights(features))
    if ruled == rules.OURS and layer.use_recoverssm:
        replay.install(layer, config.scheduler_config.max_num_seqs)
    return ruled


def specs(layer: AscendKimiK3DeltaAttention, config: VllmConfig) -> dict[str, dict[str, Any]]:
    """By operator, for those that the whole layer needs beyond the chunk kernel."""
    dtypes = config.model_config.dtype, layer.get_state_dtype()[0]
    channels = 3 * layer.local_projection_size
    conv = {"dtypes": dtypes, "taps": layer.conv_size, "channels": channels, "channels_last": True}
    return {
        "causal_conv1d": conv,
        "kda_decode": {"head_dim": layer.head_dim, "steps": layer.num_spec + 1, **conv},
    }
