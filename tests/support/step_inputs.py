"""Small integer tensors, as vLLM's runner gives them to its kernels."""

from itertools import accumulate

import torch

CPU = torch.device("cpu")
REQUESTS, VOCAB = 6, 70


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def bounds(*lengths):
    return ints(0, *accumulate(lengths))


def random_ints(high, *shape, dtype=torch.int32):
    return torch.randint(high, shape, dtype=dtype)
