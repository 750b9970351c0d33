"""vLLM's KDA layer, with its weights and cache, on our operators."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.utils import refill_derived
from vllm.models.kimi_k3.amd.kda import KimiK3DeltaAttention
from vllm.v1.attention.backend import AttentionBackend

from vllm_ascend_k3.layers.kda import CHUNK_SIZE, KdaCore
from vllm_ascend_k3.platforms.host.models.kda_metadata import KdaBackend


class DeltaAttention(KimiK3DeltaAttention):
    def __init__(self, config: Any, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(config, vllm_config, prefix)
        self.record_pool = None
        if self.cache_config.use_kda_recoverssm:
            # Records last from a step until its tokens are sampled, so each row of a batch has one set.
            rows, steps = vllm_config.scheduler_config.max_num_seqs, 1 + self.num_spec
            shape = (rows, self.local_num_heads, 3, steps, self.head_dim)
            self.record_pool = torch.empty(shape, dtype=torch.float32)

    def get_attn_backend(self) -> type[AttentionBackend]:
        return KdaBackend

    def get_cache_checkpoint_alignment(self) -> int:
        return CHUNK_SIZE

    def process_weights_after_loading(self) -> None:
        """The operators take both small weights in float32, and the convolution's tap by tap."""
        refill_derived(self, "conv_taps", self.conv1d.weight.squeeze(1).T.float().contiguous())
        refill_derived(self, "norm_weight", self.o_norm.weight.float().clone())

    def forward(self, hidden_states: Tensor, positions: Tensor) -> Tensor:
        heads, width = self.local_num_heads, self.local_projection_size
        projected, _ = self.in_proj_qkvgfab(hidden_states)
        qkv, output_gate, f_a, beta, _ = projected.split(
            [3 * width, width, self.head_dim, heads, self.in_proj_padding], dim=-1
        )
        gate = self.f_b_proj(f_a)[0].unflatten(-1, (heads, -1))

        batches = get_forward_context().attn_metadata
        if batches is None:  # A profiling run, before there is a cache.
            out = torch.zeros_like(gate)
        else:
            out = self.core()(qkv, gate, beta, output_gate.view_as(gate), batches[self.prefix].step)
        return self.o_proj(out.flatten(1))[0]

    def core(self) -> KdaCore:
        conv_pool, state_pool = self.kv_cache
        return KdaCore(
            conv_weight=self.conv_taps,
            norm_weight=self.norm_weight,
            epsilon=self.layer_norm_epsilon,
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            lower_bound=self.gate_lower_bound,
            conv_pool=conv_pool.mT if is_conv_state_dim_first() else conv_pool,
            state_pool=state_pool,
            record_pool=self.record_pool,
        )
