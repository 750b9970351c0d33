"""ModelSlim's integer schemes: one scale for each output, and int8 activations by token."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm_ascend_k3.checkpoint.errors import CheckpointError
from vllm_ascend_k3.checkpoint.schemes.base import Activations, Field, Scheme, Tensors

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_SCALES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Int8Channels(Scheme):
    name: str = "W8A8_DYNAMIC"
    activations: Activations = Activations.INT8

    def fields(self, rows: int, columns: int) -> dict[str, Field]:
        return {
            "weight": Field((rows // self.tile[0], columns), ("int8",)),
            "weight_scale": Field((rows, 1), _SCALES),
            "weight_offset": Field((rows, 1), _SCALES),
        }

    def encode(self, weight: Tensor) -> Tensors:
        from vllm_ascend_k3.checkpoint.schemes.rounding import to_integers

        codes, scales = to_integers(weight)
        return {"weight": codes, "weight_scale": scales, "weight_offset": scales.new_zeros(scales.shape)}

    def integers(self, codes: Tensor) -> Tensor:
        """One int8 for each weight."""
        return codes

    def decode(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        return (self.integers(tensors["weight"]) * tensors["weight_scale"].float()).to(dtype)

    def check_values(self, matrix: str, tensors: Tensors) -> None:
        if not tensors["weight_scale"].isfinite().all():
            raise CheckpointError(f"{matrix}.weight_scale has a value that is not finite")
        if tensors["weight_offset"].any():
            raise CheckpointError(f"{matrix}.weight_offset is not zero, and {self.name} is symmetric")


@dataclass(frozen=True)
class Int4Channels(Int8Channels):
    """A byte holds two neighbouring outputs in two's complement, the even one in its low nibble.

    The NPU multiplies by each nibble of an activation in turn, the low one less 8, and adds `scale_bias`
    to make up for that: 8 times the sum of an output's weights.
    """

    name: str = "W4A8_DYNAMIC"
    # Where ranks share the inputs, the sum is stored in parts, so that each can add up its own.
    bias_parts: int = 1

    @property
    def tile(self) -> tuple[int, int]:
        return 2, 1

    def fields(self, rows: int, columns: int) -> dict[str, Field]:
        return super().fields(rows, columns) | {"scale_bias": Field((rows, self.bias_parts), _SCALES[:1])}

    def encode(self, weight: Tensor) -> Tensors:
        from vllm_ascend_k3.checkpoint.schemes.rounding import to_integers

        integers, scales = to_integers(weight, largest=7)
        return {
            "weight": integers[0::2] & 15 | integers[1::2] << 4,
            "weight_scale": scales,
            "weight_offset": scales.new_zeros(scales.shape),
            "scale_bias": self._scale_bias(integers) * scales,
        }

    def integers(self, codes: Tensor) -> Tensor:
        import torch

        return torch.stack([codes << 4 >> 4, codes >> 4], dim=1).flatten(0, 1)

    def check_values(self, matrix: str, tensors: Tensors) -> None:
        super().check_values(matrix, tensors)
        # Only the NPU reads the bias, so a wrong one would pass every rehearsal.
        integers, scales = self.integers(tensors["weight"]), tensors["weight_scale"].float()
        expected = self._scale_bias(integers) * scales
        # A writer may have summed in bfloat16. The weights' L2 norm is the size of a typical sum.
        typical = (8 * self._scale_bias(integers.square())).sqrt() * scales.abs()
        if not ((tensors["scale_bias"] - expected).abs() <= 0.02 * (typical + expected.abs())).all():
            raise CheckpointError(f"{matrix}.scale_bias is not 8 times the sum of the weights")

    def _scale_bias(self, integers: Tensor) -> Tensor:
        import torch

        parts = integers.tensor_split(self.bias_parts, dim=1)
        return 8 * torch.stack([part.sum(dim=1) for part in parts], dim=1)
