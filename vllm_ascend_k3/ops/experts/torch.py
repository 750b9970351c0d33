"""The routed experts in plain PyTorch, one after another. It reads their counts back to the host."""

import torch
from torch import Tensor

from vllm_ascend_k3.ops.experts.int4 import as_matrix
from vllm_ascend_k3.ops.experts.operators import Int4Weights
from vllm_ascend_k3.ops.situ.operators import Situ
from vllm_ascend_k3.ops.situ.torch import dequant_situ_quant


def _linear(x: Tensor, x_scale: Tensor, weights: Int4Weights, expert: int) -> Tensor:
    """float32 holds the integer sums exactly, up to a depth of 15,000."""
    sums = (x.float() - 8) @ as_matrix(weights.values[expert]).float().T
    return (sums * weights.scale[expert] + weights.scale_bias[expert]) * x_scale[:, None]


def expert_ffn(
    x: Tensor, x_scale: Tensor, counts: Tensor, gate_up: Int4Weights, down: Int4Weights, situ: Situ, y: Tensor
) -> None:
    end = 0
    for expert, count in enumerate(counts.tolist()):
        first, end = end, min(end + max(count, 0), len(x))
        if first == end:
            continue
        gate_and_up = _linear(x[first:end], x_scale[first:end], gate_up, expert)
        h = x.new_empty(end - first, gate_and_up.shape[1] // 2)
        h_scale = x.new_empty(end - first, dtype=torch.float32)
        dequant_situ_quant(gate_and_up, None, None, situ, h, h_scale)
        y[first:end] = _linear(h, h_scale, down, expert)
