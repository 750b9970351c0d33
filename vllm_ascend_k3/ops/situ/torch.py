"""SiTU, plain and with quantisation. Nothing is read back to the host."""

import math

import torch
from torch import Tensor

from vllm_ascend_k3.ops.situ.operators import MX_BLOCK, Dequantization, Situ


def _activate(x: Tensor, situ: Situ) -> Tensor:
    left, right = x.float().chunk(2, dim=-1)
    gate, up = (left, right) if situ.gate_first else (right, left)
    if situ.linear_beta:
        up = situ.linear_beta * torch.tanh(up / situ.linear_beta)
    return situ.beta * torch.tanh(gate / situ.beta) * gate.sigmoid() * up


def situ_and_mul(x: Tensor, situ: Situ, out: Tensor) -> None:
    out.copy_(_activate(x, situ))


def dequant_situ_quant(
    x: Tensor, factors: Dequantization | None, counts: Tensor | None, situ: Situ, y: Tensor, scale: Tensor
) -> None:
    rows = x.shape[0]
    ends = x.new_full((1,), rows, dtype=torch.int64) if counts is None else counts.clamp(0, rows).cumsum(0)
    row = torch.arange(rows, device=x.device)
    if factors is not None:
        group = torch.searchsorted(ends[:-1], row, right=True) if len(ends) > 1 else row[:1]
        x = x * factors.weight_scale[group] * factors.activation_scale[:, None]
        if factors.bias is not None:
            x += factors.bias[group]
    values = _activate(x, situ).masked_fill_((row >= ends[-1])[:, None], 0)
    torch.div(values.abs().amax(-1), 127, out=scale)
    scale.masked_fill_(scale < torch.finfo(scale.dtype).tiny, 1)
    y.copy_((values / scale[:, None]).nan_to_num_(0).round_())


def situ_mx_quant(x: Tensor, situ: Situ, y: Tensor, mxscale: Tensor) -> None:
    rows, width = y.shape
    largest = torch.finfo(y.dtype).max
    padded = torch.nn.functional.pad(_activate(x, situ), (0, -width % (2 * MX_BLOCK)))
    blocks = padded.view(*mxscale.shape, MX_BLOCK)
    # float32's exponent field has the bias of E8M0, and 255 is not finite in either.
    field = blocks.abs().amax(-1).view(torch.int32) >> 23 & 255
    code = torch.where(field == 255, field, (field - int(math.log2(largest))).clamp(min=0))
    mxscale.view(torch.uint8).copy_(code)
    inverse = (254 - code << 23).view(torch.float32)
    y.copy_((blocks * inverse[..., None]).clamp_(-largest, largest).view(rows, -1)[:, :width])
