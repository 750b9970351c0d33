"""E4M3 weights, with a float scale for each tile or an E8M0 exponent for each 32 inputs."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING, ClassVar

from vllm_ascend_k3.checkpoint.schemes.base import MX_BLOCK, Activations, Field, Scheme, Tensors

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class Mxfp8(Scheme):
    name: str = "W8A8_MXFP8"
    activations: Activations = Activations.MXFP8

    @property
    def tile(self) -> tuple[int, int]:
        return 1, MX_BLOCK

    def fields(self, rows: int, columns: int) -> dict[str, Field]:
        return {
            self.codes: Field((rows, columns), ("float8_e4m3fn",)),
            self.scales: Field((rows, columns // MX_BLOCK), ("uint8",)),
        }

    def encode(self, weight: Tensor) -> Tensors:
        from vllm_ascend_k3.checkpoint.schemes.rounding import to_mxfp8

        elements, exponents = to_mxfp8(weight)
        return {self.codes: elements, self.scales: exponents}

    def decode(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        from vllm_ascend_k3.checkpoint.schemes.rounding import from_mx_blocks

        return from_mx_blocks(tensors[self.codes], tensors[self.scales]).to(dtype)


@dataclass(frozen=True)
class Fp8Blocks(Scheme):
    """`quant_method: fp8`. The last block of an axis may be short. Despite its name, the scale multiplies."""

    name: str = "FP8"
    scales: ClassVar[str] = "weight_scale_inv"
    block: tuple[int, int] = (128, 128)

    def fields(self, rows: int, columns: int) -> dict[str, Field]:
        blocks = ceil(rows / self.block[0]), ceil(columns / self.block[1])
        return {
            self.codes: Field((rows, columns), ("float8_e4m3fn",)),
            self.scales: Field(blocks, ("float32", "bfloat16")),
        }

    def encode(self, weight: Tensor) -> Tensors:
        from torch.nn.functional import max_pool2d

        from vllm_ascend_k3.checkpoint.schemes.rounding import FP8, FP8_MAX

        peaks = max_pool2d(weight.float().abs()[None], self.block, ceil_mode=True)[0]
        scales = (peaks / FP8_MAX).where(peaks > 0, 1)
        elements = (weight / self._spread(scales, weight.shape)).clamp_(-FP8_MAX, FP8_MAX)
        return {self.codes: elements.to(FP8), self.scales: scales}

    def decode(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        elements = tensors[self.codes]
        return (elements.float() * self._spread(tensors[self.scales], elements.shape)).to(dtype)

    def _spread(self, scales: Tensor, shape: torch.Size) -> Tensor:
        import torch

        rows, columns = (torch.arange(size) // block for size, block in zip(shape, self.block, strict=True))
        return scales[rows][:, columns].float()
