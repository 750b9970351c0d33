"""compressed-tensors' `pack-quantized` int4, as Kimi-K2-Thinking ships its experts.

An int32 holds eight inputs, each plus 8, from its low nibble up. A group of inputs shares a float scale.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm_ascend_k3.checkpoint.errors import CheckpointError
from vllm_ascend_k3.checkpoint.schemes.base import Field, Scheme, Tensors

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_BITS = 4
_PER_WORD = 8


@dataclass(frozen=True)
class Int4Groups(Scheme):
    name: str = "W4A16"
    codes: str = "weight_packed"
    group: int = 32

    @property
    def tile(self) -> tuple[int, int]:
        return 1, self.group

    def fields(self, rows: int, columns: int) -> dict[str, Field]:
        return {
            self.codes: Field((rows, columns // _PER_WORD), ("int32",)),
            self.scales: Field((rows, columns // self.group)),
            "weight_shape": Field((2,), ("int64", "int32")),
        }

    def encode(self, weight: Tensor) -> Tensors:
        import torch
        from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

        groups = weight.float().unflatten(1, (-1, self.group))
        # The library spreads a group over all of -8 to 7.
        scales = (groups.abs().amax(dim=-1) / 7.5).bfloat16()
        integers = (groups / scales[..., None]).nan_to_num_(0).round_().clamp_(-8, 7).to(torch.int8)
        return {
            self.codes: pack_to_int32(integers.flatten(1), _BITS),
            self.scales: scales,
            "weight_shape": torch.tensor(weight.shape),
        }

    def decode(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

        integers: Tensor = unpack_from_int32(tensors[self.codes], _BITS, self._shape(tensors))
        groups = integers.unflatten(1, (-1, self.group))
        return (groups * tensors[self.scales].to(dtype)[..., None]).flatten(1)

    def check_values(self, matrix: str, tensors: Tensors) -> None:
        if (stated := tensors["weight_shape"].tolist()) != (shape := self._shape(tensors)):
            raise CheckpointError(f"{matrix}.weight_shape is {stated}, and the packed matrix is {shape}")

    def _shape(self, tensors: Tensors) -> list[int]:
        rows, words = tensors[self.codes].shape
        return [rows, words * _PER_WORD]
