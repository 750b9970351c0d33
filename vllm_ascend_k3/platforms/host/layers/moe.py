"""K3's routed experts in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, RoutedExperts, UnquantizedFusedMoEMethod

from vllm_ascend_k3 import ops
from vllm_ascend_k3.platforms.host.layers.packed_ffn import Ffn, feed_forward
from vllm_ascend_k3.platforms.host.layers.packed_matrix import Matrix


def route(layer: RoutedExperts, router_logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's weights and experts, [T, top_k]. The bias only steers the choice."""
    options = dict(renormalize=layer.renormalize, scale=layer.routed_scaling_factor)
    return ops.npu_moe_route(router_logits, layer.e_score_correction_bias, layer.top_k, **options)


class TorchExperts:
    """Routes the tokens and sorts them by expert. A format supplies the experts themselves."""

    moe: FusedMoEConfig
    # vLLM's routers call CUDA kernels; a monolithic method does its own routing.
    is_monolithic = True
    supports_eplb = False

    def ffn(self, layer: RoutedExperts, expert: int) -> Ffn:
        """By the expert's number on this rank."""
        raise NotImplementedError

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        """The weights are used in the checkpoint's layout."""

    def apply_monolithic(
        self, layer: RoutedExperts, x: Tensor, router_logits: Tensor, **unused: Any
    ) -> Tensor:
        weights, experts = route(layer, router_logits)
        if layer.expert_map is not None:  # With expert parallelism, other ranks' experts become -1.
            experts = layer.expert_map[experts]
        sizes, tokens, rows = ops.npu_moe_group(experts, layer.local_num_experts)
        counts = {expert: size for expert, size in enumerate(sizes.tolist()) if size}
        if not counts:
            return torch.zeros_like(x)
        ffns = [self.ffn(layer, expert) for expert in counts]
        betas = self.moe.activation_situ_beta, self.moe.activation_situ_linear_beta
        y = feed_forward(x[tokens[: sum(counts.values())]], ffns, list(counts.values()), *betas)
        return ops.npu_moe_combine(y, rows, weights, **getattr(layer, "latent_norm", {}))


class PlainExperts(TorchExperts, UnquantizedFusedMoEMethod):
    def ffn(self, layer: RoutedExperts, expert: int) -> Ffn:
        return Ffn([Matrix.plain(layer.w13_weight[expert])], Matrix.plain(layer.w2_weight[expert]))
