"""vLLM's two DSpark drafts for K3, without their CUDA kernels.

A draft caches keys for the target's hidden states, its context, and then runs a block of queries on them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.layers.rotary_embedding.deepseek_scaling_rope import yarn_get_mscale
from vllm.model_executor.models.qwen3_dspark import Qwen3DSparkForCausalLM
from vllm.models.kimi_k3.amd.linear import KimiMLAAttention, KimiMLP
from vllm.models.kimi_k3.nvidia.dspark_mla import K3DSparkForCausalLM

from vllm_ascend_k3.platforms.host.loading import Weights
from vllm_ascend_k3.platforms.vllm_patches import mla_draft_built_from

Slots = Tensor | list[Tensor] | None  # For all layers, for each, or none in a profiling run.

# A draft may leave these to the target, or go without.
_OPTIONAL = ("embed_tokens", "lm_head", "confidence_head")


class RotaryLatentAttention(KimiMLAAttention):
    """K3's MLA with RoPE, which the target lacks, and without its output gate."""

    def __init__(
        self, *, config: Any, use_rope: bool, non_causal_multi_token_decode: bool, **sizes: Any
    ) -> None:
        super().__init__(config, use_nope=True, **sizes)
        rope, wrapper = dict(config.rope_parameters), self.mla_attn
        if rope["rope_type"] != "default":
            scaled = rope.get("attention_factor") != 1.0
            rope["rope_type"] = "deepseek_yarn" if scaled else "deepseek_llama_scaling"
            if scaled:
                wrapper.mla_attn.impl.scale *= (
                    yarn_get_mscale(rope["factor"], rope.get("mscale_all_dim", 0)) ** 2
                )
        wrapper.rotary_emb = get_rope(
            self.qk_rope_head_dim, config.max_position_embeddings, is_neox_style=False, rope_parameters=rope
        )
        self.layer_name = wrapper.mla_attn.layer_name

    def store_context(self, projected: Tensor, positions: Tensor, slots: Tensor) -> None:
        latent, key = projected.split([self.kv_lora_rank, self.qk_rope_head_dim], dim=-1)
        _, key = self.mla_attn.rotary_emb(positions, key[:, None].clone(), key[:, None].clone())
        attention = self.mla_attn.mla_attn
        attention.impl.do_kv_cache_update(self.kv_a_layernorm(latent), key, attention.kv_cache, slots)


class MlaDSpark(K3DSparkForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        with mla_draft_built_from(K3DSparkAttention=RotaryLatentAttention, KimiMLP=KimiMLP):
            super().__init__(vllm_config=vllm_config, prefix=prefix)

    def precompute_and_store_context_kv(
        self, context: Tensor, positions: Tensor, slots: Slots = None
    ) -> None:
        if slots is None:
            return
        layers = self.model.layers
        parts = self.model.context_kv_proj(context).chunk(len(layers), dim=-1)
        for layer, projected, own in zip(layers, parts, _each(slots, layers), strict=True):
            layer.self_attn.store_context(projected, positions, own)

    def load_weights(self, weights: Weights) -> None:
        _load_completely(self, super().load_weights, weights)

    def process_weights_after_loading(self) -> None:
        """The base gathers what its CUDA kernels need."""


class GqaDSpark(Qwen3DSparkForCausalLM):
    def forward(self, *args: Any, intermediate_tensors: None = None, **kwargs: Any) -> Tensor:
        """vLLM warns at every start of a Qwen3 model that cannot take a pipeline's keywords."""
        hidden: Tensor = super().forward(*args, **kwargs)
        return hidden

    def precompute_and_store_context_kv(
        self, context: Tensor, positions: Tensor, slots: Slots = None
    ) -> None:
        if slots is None:
            return
        context, layers = self.model.hidden_norm(context), self.model.layers
        for layer, own in zip(layers, _each(slots, layers), strict=True):
            block = layer.self_attn
            heads = block.qkv_proj(context)[0][:, block.q_size :].unflatten(1, (2, -1, block.head_dim))
            key, _ = block.rotary_emb(positions, block.k_norm(heads[:, 0]), None)
            value = heads[:, 1] * (block.v_scale or 1)
            block.attn.impl.do_kv_cache_update(block.attn, key, value, block.attn.kv_cache, own)

    def context_kv_modules(self) -> list[nn.Module]:
        """With `prefill_context_kv_only`, vLLM frees the weights of all other modules."""
        blocks = [layer.self_attn for layer in self.model.layers]
        return [*super().context_kv_modules(), *(part for x in blocks for part in (x.qkv_proj, x.k_norm))]

    def load_weights(self, weights: Weights) -> None:
        tensors, size = dict(weights), self.config.draft_vocab_size
        # vLLM goes on without these, with an empty head or with tokens that mean others.
        required = {"lm_head.weight": size != self.target_vocab_size, "d2t": size < self.config.vocab_size}
        if missing := [name for name, is_required in required.items() if is_required and name not in tensors]:
            raise ValueError(f"The draft has draft_vocab_size={size}, and lacks {' and '.join(missing)}")
        _load_completely(self, super().load_weights, tensors.items())


def _each(slots: Tensor | list[Tensor], layers: nn.ModuleList) -> list[Tensor]:
    return slots if isinstance(slots, list) else [slots] * len(layers)


def _load_completely(draft: nn.Module, load: Callable[[Weights], object], weights: Weights) -> None:
    """vLLM does not notice a missing part of a fused weight, and the draft would merely never be right."""
    needed = {
        name: parameter.data.fill_(torch.nan)
        for name, parameter in draft.named_parameters()
        if parameter.is_floating_point() and not any(part in name for part in (*_OPTIONAL, "mask_embedding"))
    }
    load(weights)
    if unfilled := [name for name, weight in needed.items() if weight.isnan().any()]:
        raise ValueError(f"The draft's checkpoint does not fill {', '.join(unfilled)}")
