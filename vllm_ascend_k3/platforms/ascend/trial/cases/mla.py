"""The trial's calls of the MLA operators."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_k3 import ops
from vllm_ascend_k3.layers.mla_prolog import MlaProlog
from vllm_ascend_k3.platforms.ascend.trial.cases.inputs import EPSILON, PAGE, Calls, ints, random


def _prolog(weights: dict[str, Any], **step: Any) -> object:
    return MlaProlog(**weights)(**step)


def mla_prolog_v3(layers: list[dict[str, Any]], dtype: str) -> Calls:
    for layer in layers:
        yield from _prolog_calls(**layer, dtype=dtype)


def _prolog_calls(widths: list[int], rotates: bool, int8: bool, dtype: str) -> Calls:
    hidden, q_rank, kv_rank, heads, nope_dim, rope_dim = widths

    def rows(count: int, depth: int, scale: float) -> tuple[Tensor, Tensor | None]:
        if not int8:
            return random(count, depth, dtype=dtype, scale=scale), None
        return torch.randint(-127, 128, (count, depth), dtype=torch.int8), (
            1 + torch.rand(count)
        ) * scale / 100

    shapes = (q_rank, hidden), (kv_rank + rope_dim, hidden), (heads * (nope_dim + rope_dim), q_rank)
    (q_a, kv_a, q_b), scales = zip(*(rows(*shape, shape[1] ** -0.5) for shape in shapes), strict=True)
    up_k = random(heads, nope_dim, kv_rank, dtype=dtype, scale=nope_dim**-0.5)
    gammas = random(q_rank, dtype=dtype), random(kv_rank, dtype=dtype)
    weights = vars(MlaProlog.pack(q_a, kv_a, q_b, up_k, *gammas, EPSILON, *scales))
    # The kernel splits a few tokens' work in another way than many.
    for tokens, index, packed in ((3, torch.int32, False), (150, torch.int64, True)):
        kv, kr = random(2, PAGE, 1, kv_rank + rope_dim, dtype=dtype).split([kv_rank, rope_dim], dim=-1)
        slots = torch.randperm(2 * PAGE, dtype=index)[:tokens]
        slots[1] = -1
        step: dict[str, Any] = {"weights": weights, "kv_cache": kv, "kr_cache": kr, "slots": slots}
        step["hidden"], step["hidden_scales"] = rows(tokens, hidden, 1.0)
        step["packed"] = packed
        if rotates:
            angles = random(tokens, rope_dim // 2).repeat(1, 2)
            step |= {"sin": angles.sin().to(kv.dtype), "cos": angles.cos().to(kv.dtype)}
        yield _prolog, step


def mla_decode(heads: int, widths: list[int], requests: int, steps: int, dtype: str) -> Calls:
    """The largest batch takes the most programs, and the most of the UB."""
    query, query_rope = (random(requests * steps, heads, width, dtype=dtype) for width in widths)
    kv, kr = random(8, PAGE, 1, sum(widths), dtype=dtype).split(widths, dim=-1)
    lengths = [3 * PAGE + 7, steps, PAGE, *[0] * requests][:requests]
    arguments = {
        "query": query,
        "query_rope": query_rope,
        "kv_cache": kv,
        "kr_cache": kr,
        "block_table": torch.randint(8, (requests, 4), dtype=torch.int32),
        "seq_lens": torch.tensor(lengths),
        "scale": sum(widths) ** -0.5,
        "cu_seqlens_q": ints(range(0, len(query) + 1, steps)) if steps > 1 else None,
        "max_seqlen_q": steps,
        "cu_seqlens_k": torch.tensor([0, *accumulate(lengths)]),
    }
    yield ops.npu_mla_decode, arguments
