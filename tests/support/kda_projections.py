"""The inputs of a small KDA layer's core."""

import torch

HEADS, DIM = 3, 128


def projections(tokens, dtype):
    """qkv, the gate, beta and the output gate as views of one matmul's output."""
    widths = [3 * HEADS * DIM, HEADS * DIM, HEADS, HEADS * DIM, 13]
    qkv, gate, beta, output_gate, _ = torch.randn(tokens, sum(widths)).to(dtype).split(widths, 1)
    return qkv, gate.unflatten(1, (HEADS, DIM)), beta, output_gate.unflatten(1, (HEADS, DIM))
