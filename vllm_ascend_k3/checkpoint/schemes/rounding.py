"""The roundings that weights and activations share: integers by row, and microscaled blocks."""

import math

import torch
from torch import Tensor

from vllm_ascend_k3.checkpoint.schemes.base import MX_BLOCK

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


def to_integers(x: Tensor, largest: int = 127) -> tuple[Tensor, Tensor]:
    """int8 [..., K] and float32 scales [..., 1] that put each row's peak at `largest`."""
    x = x.float()
    scales = x.abs().amax(dim=-1, keepdim=True) / largest
    scales.masked_fill_(scales < torch.finfo(scales.dtype).tiny, 1)
    # A NaN stays in its row's scale.
    return (x / scales).nan_to_num_(0).round_().to(torch.int8), scales


def to_mx_blocks(x: Tensor, largest: float) -> tuple[Tensor, Tensor]:
    """`x` [N, K] over its blocks' scales, saturated but not rounded, and those scales as E8M0 [N, K / 32].

    A scale puts its block's peak in the binade of `largest`, as the OCP MX standard has it.
    """
    blocks = x.float().unflatten(-1, (-1, MX_BLOCK))
    # float32's exponent field has the bias of E8M0.
    field = blocks.abs().amax(dim=-1).view(torch.int32) >> 23 & 255
    exponents = (field - int(math.log2(largest))).clamp_(min=0).to(torch.uint8)
    return (blocks / _powers(exponents)).clamp_(-largest, largest).flatten(-2), exponents


def to_mxfp8(x: Tensor) -> tuple[Tensor, Tensor]:
    elements, exponents = to_mx_blocks(x, FP8_MAX)
    return elements.to(FP8), exponents


def from_mx_blocks(elements: Tensor, exponents: Tensor) -> Tensor:
    """The float32 values of `elements` [N, K]. `exponents` [N, K / 32] may have padding at its right."""
    blocks = elements.float().unflatten(1, (-1, MX_BLOCK))
    return (blocks * _powers(exponents[:, : blocks.shape[1]])).flatten(1)


def _powers(exponents: Tensor) -> Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()[..., None]
