"""MXFP4, the released experts' scheme: two E2M1 values a byte, low nibble first, and one E8M0 exponent for
each 32 inputs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from vllm_ascend_k3.checkpoint.schemes.base import MX_BLOCK, Field, Scheme, Tensors

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_E2M1_MAX = 6.0


@dataclass(frozen=True)
class Mxfp4(Scheme):
    name: str = "MXFP4"
    codes: str = "weight_packed"

    @property
    def tile(self) -> tuple[int, int]:
        return 1, MX_BLOCK

    def fields(self, rows: int, columns: int) -> dict[str, Field]:
        return {
            self.codes: Field((rows, columns // 2), ("uint8",)),
            self.scales: Field((rows, columns // MX_BLOCK), ("uint8",)),
        }

    def encode(self, weight: Tensor) -> Tensors:
        from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8

        from vllm_ascend_k3.checkpoint.schemes.rounding import to_mx_blocks

        elements, exponents = to_mx_blocks(weight, _E2M1_MAX)
        # E2M1 counts in halves below 2, in ones below 4, and then in twos.
        step = (elements.abs().clamp(min=1).log2().floor() - 1).exp2()
        return {self.codes: pack_fp4_to_uint8((elements / step).round() * step), self.scales: exponents}

    def decode(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        return dequantize(tensors[self.codes], tensors[self.scales], dtype)


def dequantize(packed: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Expand `packed` [N, K / 2] and `scale` [N, K / 32] to [N, K]."""
    from torch.nn.functional import embedding

    pairs, powers = _tables(dtype, packed.device)
    groups = embedding(packed.int(), pairs).view(*scale.shape, MX_BLOCK)
    return groups.mul_(embedding(scale.int(), powers)).flatten(-2)


@cache
def _tables(dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """What compressed-tensors makes of each byte, as two weights and as a scale.

    Experts are expanded at every use, and one look-up is much faster than its unpacking.
    """
    import torch
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    every_byte = torch.arange(256, device="cpu").to(torch.uint8)[:, None]
    pairs = unpack_fp4_from_uint8(every_byte, 256, 2, dtype)
    return pairs.to(device), decompress_mx_scale(every_byte).to(device, dtype)
