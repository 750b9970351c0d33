"""vLLM's MLA layer, with its weights and cache, on our prolog."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.models.kimi_k3.amd.mla import KimiK3MultiHeadLatentAttentionWrapper

from vllm_ascend_k3.checkpoint.schemes.base import PLAIN, Activations
from vllm_ascend_k3.checkpoint.schemes.integer import Int8Channels
from vllm_ascend_k3.layers.mla_prolog import INNER_NORM_EPS, MlaProlog
from vllm_ascend_k3.logger import logger
from vllm_ascend_k3.ops.mla.ascendc import mla_prolog_v3_unsupported_reason
from vllm_ascend_k3.ops.mla.operands import PrologWidths
from vllm_ascend_k3.platforms.host.layers.packed_linear import matrices, release
from vllm_ascend_k3.platforms.host.layers.packed_matrix import Matrix, Rounded

# The schemes of q_a, kv_a and q_b, by the operator's `weight_quant_mode`.
_PROLOG_MODES = [(PLAIN,) * 3, (PLAIN, PLAIN, Int8Channels()), (Int8Channels(),) * 3]


class LatentAttention(KimiK3MultiHeadLatentAttentionWrapper):
    """Needs an attention backend that takes every token in the absorbed form."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.q_a_layernorm.variance_epsilon = INNER_NORM_EPS
        self.kv_a_layernorm.variance_epsilon = INNER_NORM_EPS
        self.prolog: MlaProlog | None = None

    def process_weights_after_loading(self) -> None:
        """Packs the prolog's weights, and frees those that they were made from."""
        if self.prolog is not None:
            raise RuntimeError("MLA's weights are packed once, so a reload builds a new layer")
        projections = [*matrices(self.fused_qkv_a_proj)[:2], *matrices(self.q_b_proj)]
        if reason := self._unsupported_reason(projections):
            logger.info_once("MLA keeps vLLM's prolog in place of MlaPrologV3, because %s", reason)
            return
        attention = self.mla_attn
        q_a, kv_a, q_b = (m.tensors["weight"] if m.scheme is PLAIN else m.integers for m in projections)
        scales = (None if m.scheme is PLAIN else m.channel_scales for m in projections)
        gammas = self.q_a_layernorm.weight.data, self.kv_a_layernorm.weight.data
        self.prolog = MlaProlog.pack(q_a, kv_a, q_b, attention.W_UK_T.data, *gammas, INNER_NORM_EPS, *scales)

        # Both were views of kv_b_proj's weight.
        attention.W_UK_T.data, attention.W_UV.data = self.prolog.up_k, attention.W_UV.data.clone()
        release(self.fused_qkv_a_proj, 2)  # The gate is left.
        release(self.q_b_proj)
        release(self.kv_b_proj)

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        if self.prolog is None:
            out: Tensor = super().forward(positions, hidden_states)
            return out
        gate = self.fused_qkv_a_proj(hidden_states)[0]
        batch, attention, cache, slots = get_attention_context(self.mla_attn.layer_name)
        values = torch.zeros_like(gate)
        if batch is not None:  # A profiling run has no cache yet.
            tokens = batch.num_actual_tokens
            kv, kr = cache.unsqueeze(2).split([self.kv_lora_rank, self.qk_rope_head_dim], dim=-1)
            kind = Activations.FLOAT if self.prolog.down_q_scales is None else Activations.INT8
            x, scales = Rounded.of(hidden_states[:tokens], kind)
            queries = self.prolog(x, kv, kr, slots[:tokens], hidden_scales=scales)
            latents, _ = attention.impl.forward_mqa(queries, cache, batch, attention)
            values[:tokens] = torch.bmm(latents.transpose(0, 1), attention.W_UV).transpose(0, 1).flatten(1)
        out = self.o_proj(values * gate.sigmoid())[0]
        return out

    def _unsupported_reason(self, projections: list[Matrix]) -> str:
        schemes = tuple(matrix.scheme for matrix in projections)
        if schemes not in _PROLOG_MODES:
            return f"its projections are {', '.join(scheme.name for scheme in schemes)}"
        heads = self.num_heads, self.qk_nope_head_dim, self.qk_rope_head_dim
        widths = PrologWidths(self.hidden_size, self.q_lora_rank, self.kv_lora_rank, *heads)
        # Only the widths decide, since the torch backend serves another dtype.
        return mla_prolog_v3_unsupported_reason(torch.bfloat16, widths, _PROLOG_MODES.index(schemes)) or ""
