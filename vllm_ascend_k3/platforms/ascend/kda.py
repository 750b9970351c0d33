"""vllm-ascend's KDA layer, with its projections and cache, on our operators."""

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.utils import refill_derived
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID
from vllm_ascend.attention.utils import maybe_save_kv_layer_to_connector, wait_for_kv_layer_from_connector
from vllm_ascend.models.kimi_k3.kimi_k3 import AscendKimiK3DeltaAttention

from vllm_ascend_k3 import ops
from vllm_ascend_k3.layers.kda import CHUNK_SIZE, KdaCore
from vllm_ascend_k3.platforms.ascend import backends, kda_step, patches


class DeltaAttention(patches.WholeKdaCore):
    def process_weights_after_loading(self, act_dtype: torch.dtype | None = None) -> None:
        """The operators take both small weights in float32, and the convolution's tap by tap."""
        super().process_weights_after_loading(act_dtype)
        refill_derived(self, "conv_taps", self.conv1d.weight.squeeze(1).T.float().contiguous())
        refill_derived(self, "norm_weight", self.o_norm.weight.float().clone())

    def attend(self, qkv: Tensor, gate: Tensor, beta: Tensor, output_gate: Tensor, out: Tensor) -> None:
        batches = get_forward_context().attn_metadata
        if batches is None:  # A profiling run, before there is a cache.
            out.zero_()
            return
        conv_pool, state_pool = self.kv_cache
        core = KdaCore(
            conv_weight=self.conv_taps,
            norm_weight=self.norm_weight,
            epsilon=self.o_norm.eps,
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            lower_bound=self.gate_lower_bound,
            conv_pool=conv_pool,
            state_pool=state_pool,
        )
        wait_for_kv_layer_from_connector(self.prefix)
        core(qkv, gate, beta, output_gate, kda_step.translate(batches[self.prefix]), out)
        maybe_save_kv_layer_to_connector("", [])  # As vllm-ascend's connectors expect of a state.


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


def install(layer: AscendKimiK3DeltaAttention, config: VllmConfig) -> backends.Outcome:
    """Puts in as much of ours as applies, and says what that is."""
    dtype, device = config.model_config.dtype, layer.A_log.device.type
    if layer.pcp_size > 1:
        return backends.stock("prefill context parallelism is on")
    chunk = {"dtype": dtype, "k_dim": layer.head_dim, "v_dim": layer.head_dim}
    # A kernel that goes wrong on this device casts doubt on those that share its code.
    related = "causal_conv1d", "kda_decode"
    reason = backends.fallback_reason(config, device, {"chunk_kda_fwd": chunk})
    if reason := reason or backends.failed_trial(related):
        return backends.stock(reason)

    dtypes, channels = (dtype, layer.get_state_dtype()[0]), 3 * layer.local_projection_size
    conv = {"dtypes": dtypes, "taps": layer.conv_size, "channels": channels, "channels_last": True}
    decode = {"head_dim": layer.head_dim, "steps": layer.num_spec + 1, **conv}
    if reason := (
        _decode_unsupported_reason(layer)
        or backends.fallback_reason(config, device, {"causal_conv1d": conv, "kda_decode": decode})
    ):
        patches.swap_class(layer, ChunkDeltaAttention)
        return backends.Outcome("partly ours", f"{reason}. Only the prefill's recurrence is ours")
    patches.swap_class(layer, DeltaAttention)
    return backends.OURS


def _decode_unsupported_reason(layer: AscendKimiK3DeltaAttention) -> str:
    if layer.use_recoverssm:
        return "its runner commits replay records in a form of its own"
    if layer.qkv_layout is not None:
        return "fine-grained TP overlaps its exchanges with the separate kernels"
    if is_conv_state_dim_first():
        return "VLLM_SSM_CONV_STATE_LAYOUT is DS"
    return ""
