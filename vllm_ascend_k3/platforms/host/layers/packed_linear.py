"""vLLM's linear layers on packed matrices, one for each checkpoint matrix that a layer fuses."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase

from vllm_ascend_k3.checkpoint.schemes.base import Scheme
from vllm_ascend_k3.platforms.host.layers.packed_matrix import Matrix, allocate, products
from vllm_ascend_k3.platforms.host.loading import PackedMethod, Slot


class Part(nn.Module):
    def __init__(self, name: str, scheme: Scheme, rows: int, columns: int, dtype: torch.dtype) -> None:
        super().__init__()
        scheme.check_size(f"A rank's share of {name}", rows, columns)
        self.name, self.scheme = name, scheme
        for suffix, tensor in allocate(scheme, rows, columns, dtype).items():
            self.register_parameter(suffix, nn.Parameter(tensor, requires_grad=False))

    def matrix(self) -> Matrix:
        return Matrix(self.scheme, {suffix: parameter.data for suffix, parameter in self.named_parameters()})


class PackedLinear(PackedMethod, LinearMethodBase):
    def __init__(self, schemes: dict[str, Scheme]) -> None:
        """`schemes` has the checkpoint's matrices in the order of the layer's outputs."""
        self.schemes = schemes
        self.padding = 0

    def create_weights(
        self,
        layer: LinearBase,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **unused: Any,
    ) -> None:
        layer.register_parameter("weight", None)
        layer.parts = nn.ModuleList(
            Part(name, scheme, rows, input_size_per_partition, params_dtype)
            for (name, scheme), rows in zip(self.schemes.items(), output_partition_sizes, strict=False)
        )
        self.padding = sum(output_partition_sizes[len(self.schemes) :])

    def slots(self, layer: LinearBase) -> dict[str, Slot]:
        return {part.name: partial(lambda part: (part.matrix(), layer.tp_rank), part) for part in layer.parts}

    def parameters(self, layer: LinearBase) -> Iterable[nn.Parameter]:
        yield from layer.parts.parameters()

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        assert bias is None, "K3's projections have no bias"
        return pad(products(x, matrices(layer)), (0, self.padding))


def matrices(layer: LinearBase) -> list[Matrix]:
    """What a layer fuses, whether it is packed or not."""
    if isinstance(layer.quant_method, PackedLinear):
        return [part.matrix() for part in layer.parts]
    return list(map(Matrix.plain, layer.weight.data.split(layer.output_partition_sizes)))


def release(layer: LinearBase, count: int = 1) -> None:
    """Frees a layer's first matrices. It then computes only the others."""
    if isinstance(layer.quant_method, PackedLinear):
        del layer.parts[:count]
    else:
        layer.weight.data = layer.weight.data[sum(layer.output_partition_sizes[:count]) :].clone()


def follow_checkpoint(layer: LinearBase, quant_config: Any) -> None:
    """Packs a layer that vLLM has built without its quantisation config, if the checkpoint does."""
    if quant_config and isinstance(
        method := quant_config.get_quant_method(layer, layer.prefix), PackedLinear
    ):
        del layer.weight
        sizes = layer.input_size, layer.output_partition_sizes, layer.input_size, layer.output_size
        method.create_weights(layer, *sizes, layer.params_dtype)
        layer.quant_method = method
