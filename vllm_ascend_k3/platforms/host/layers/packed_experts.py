"""Routed experts that stay packed in memory. Each is expanded only while it runs."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase, RoutedExperts

from vllm_ascend_k3.checkpoint.schemes.base import Scheme
from vllm_ascend_k3.platforms.host.layers.moe import TorchExperts
from vllm_ascend_k3.platforms.host.layers.packed_ffn import Ffn
from vllm_ascend_k3.platforms.host.layers.packed_matrix import Matrix, allocate
from vllm_ascend_k3.platforms.host.loading import PackedMethod, Slot


class PackedExperts(PackedMethod, TorchExperts, FusedMoEMethodBase):
    """Keeps vLLM's two stacks: `w13` has each expert's gate and up projections, and `w2` its down one."""

    def __init__(self, moe: FusedMoEConfig, prefix: str, scheme: Scheme) -> None:
        FusedMoEMethodBase.__init__(self, moe)
        self.prefix, self.scheme = prefix, scheme

    def create_weights(
        self,
        layer: RoutedExperts,
        num_experts: int,
        hidden_size: int,
        params_dtype: torch.dtype,
        **unused: Any,
    ) -> None:
        width = self.moe.intermediate_size_per_partition_unpadded
        self.scheme.check_size(f"A rank's share of {self.prefix}.0.w1", width, hidden_size)
        self.scheme.check_size(f"A rank's share of {self.prefix}.0.w2", hidden_size, width)
        for stack, shape in {"w13": (2 * width, hidden_size), "w2": (hidden_size, width)}.items():
            for suffix, tensor in allocate(self.scheme, *shape, params_dtype, num_experts).items():
                layer.register_parameter(f"{stack}_{suffix}", nn.Parameter(tensor, requires_grad=False))

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        return None

    def slots(self, layer: RoutedExperts) -> dict[str, Slot]:
        return {
            f"{self.prefix}.{expert}.{name}": partial(self._slot, layer, expert, name)
            for expert in range(self.moe.num_experts)
            for name in ("w1", "w3", "w2")
        }

    def parameters(self, layer: RoutedExperts) -> Iterable[nn.Parameter]:
        return [p for name, p in layer.named_parameters(recurse=False) if name.startswith(("w13_", "w2_"))]

    def ffn(self, layer: RoutedExperts, expert: int) -> Ffn:
        return Ffn([self._matrix(layer, "w13", expert)], self._matrix(layer, "w2", expert))

    def _matrix(self, layer: RoutedExperts, stack: str, expert: int) -> Matrix:
        suffixes = self.scheme.codes, self.scheme.scales
        return Matrix(self.scheme, {s: getattr(layer, f"{stack}_{s}").data[expert] for s in suffixes})

    def _slot(self, layer: RoutedExperts, expert: int, name: str) -> tuple[Matrix, int] | None:
        if (local := layer.expert_map_manager.map_global_to_local(expert)) < 0:
            return None
        if name == "w2":
            return self._matrix(layer, "w2", local), self.moe.tp_rank
        both = self._matrix(layer, "w13", local).tensors
        half = {suffix: tensor.chunk(2)[name == "w3"] for suffix, tensor in both.items()}
        return Matrix(self.scheme, half), self.moe.tp_rank
