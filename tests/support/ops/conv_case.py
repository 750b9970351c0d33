"""Inputs of the causal convolution, and its float64 definition."""

import torch
import torch.nn.functional as F


def definition(tape, weight):
    """Of a sequence that follows its conv state on `tape`."""
    return F.silu(F.conv1d(tape.double().T, weight.double().T[:, None], groups=tape.shape[1]).T)


def inputs(tokens, channels, slots, taps=4, dtype=torch.bfloat16):
    """Views, with a spare row in each slot and NaN between the rows of x."""
    torch.manual_seed(0)
    x = torch.full((tokens, channels + 7), torch.nan, dtype=dtype)[:, 3:-4].normal_()
    pool = torch.randn(slots, taps + 2, channels + 5).to(dtype)[:, 1:-1, 5:]
    return x, torch.randn(taps, channels), pool
