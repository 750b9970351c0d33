"""The routed experts of one rank in W4A8. It holds 56 experts at EP16, and 14 at EP64."""

import random
from collections import Counter
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from vllm_ascend_k3 import ops
from vllm_ascend_k3.bench.cases.work import Case, Tensors, Work, size_of

HIDDEN, INTERMEDIATE = 3584, 3072


def routed(experts: int, tokens: int, skewed: bool = False) -> list[int]:
    """Each expert's tokens, drawn at random. If `skewed`, the n-th most popular gets 1 / n of the first's."""
    draw = random.Random(0)
    popularity = [1 / (1 + rank * skewed) for rank in draw.sample(range(experts), experts)]
    counts = Counter(draw.choices(range(experts), popularity, k=tokens))
    return [counts[expert] for expert in range(experts)]


def work(counts: Sequence[int], new: Tensors, hidden: int = HIDDEN, intermediate: int = INTERMEDIATE) -> Work:
    """Only the experts with a token count, and an operation in W4A8 counts as half of one in 16 bits."""
    experts, tokens = len(counts), sum(counts)

    def integers(*shape: int) -> Tensor:
        if new.filled:
            return torch.randint(-128, 128, shape, dtype=torch.int8, device=new.device)
        return new(*shape, dtype=torch.int8)

    def factors(*shape: int, size: float) -> Tensor:
        values = new(*shape, dtype=torch.float32)
        return values * size if new.filled else values

    weights = {}
    for name, depth, width in (("w13", hidden, 2 * intermediate), ("w2", intermediate, hidden)):
        weights[name] = integers(experts, depth // 64, width, 32)
        weights[f"{name}_scale"] = factors(experts, width, size=0.2 * depth**-0.5)
        weights[f"{name}_scale_bias"] = factors(experts, width, size=8)
    rows = {"x": integers(tokens, hidden), "x_scale": factors(tokens, size=0.01)}
    rows["group_list"] = torch.tensor(counts, device=new.device)
    of_expert = size_of(*weights.values()) // experts
    compulsory = size_of(*rows.values()) + 2 * tokens * hidden + of_expert * sum(map(bool, counts))
    return Work(ops.npu_expert_ffn, rows | weights, compulsory, 3 * tokens * hidden * intermediate)


def _routed_work(experts: int, tokens: int, skewed: bool, new: Tensors) -> Work:
    return work(routed(experts, tokens, skewed), new)


CASES = [
    Case("expert_ffn", f"e{e}_t{t}{'_skewed' * skewed}", partial(_routed_work, e, t, skewed))
    for e, t, skewed in (
        (1, 8, False),
        (14, 8, False),
        (14, 64, False),
        (14, 2048, False),
        (14, 8192, False),
        (56, 6700, False),
        (56, 6700, True),
    )
]
