"""The trial's calls of the KDA operators."""

import math
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_k3 import ops
from vllm_ascend_k3.layers.kda import CHUNK_SIZE
from vllm_ascend_k3.layers.state_copy import StateCopy
from vllm_ascend_k3.ops.kda.commit import RecordPools
from vllm_ascend_k3.platforms.ascend.trial.cases.inputs import (
    PAGE,
    Calls,
    as_served,
    ints,
    random,
)

_NULL_SLOT = 0
# Several chunks and a tail, one token, a chunk and a tail, and padding.
_PROMPTS, _PROMPT_SLOTS = (300, 1, 67, 5), (3, 1, 4, _NULL_SLOT)
_TOKENS = sum(_PROMPTS)


def _pool(slots: int, *shape: int, dtype: str, scale: float = 1.0) -> Tensor:
    """A page of the cache is longer than its state, and the rest belongs to others."""
    size = math.prod(shape)
    return random(slots, size + 512, dtype=dtype, scale=scale)[:, 256 : 256 + size].unflatten(1, shape)


def _prompts() -> dict[str, Any]:
    return {
        "cu_seqlens": ints([0, *accumulate(_PROMPTS)]),
        "state_indices": ints(_PROMPT_SLOTS),
        "has_initial_state": torch.tensor([True, True, False, False]),
        "null_slot": _NULL_SLOT,
    }


def _gate(heads: int, dim: int, lower_bound: float | None) -> dict[str, Any]:
    """With that bias, some channels remember a whole chunk."""
    return {
        "A_log": random(heads, scale=0.5),
        "dt_bias": random(heads * dim) - 3,
        "lower_bound": lower_bound,
    }


def chunk_kda_fwd(
    heads: int, dim: int, dtype: str, taps: int, state_dtype: str, lower_bound: float | None
) -> Calls:
    q, k, v, g, output_gate = random(_TOKENS, 5, heads, dim, dtype=dtype).unbind(1)
    tokens = {"q": q, "k": k, "v": v, "g": g, "beta": random(_TOKENS, heads, dtype=dtype)}
    others = _prompts() | _gate(heads, dim, lower_bound)
    others |= {"scale": dim**-0.5, "chunk_size": CHUNK_SIZE, "safe_gate": lower_bound is not None}
    others |= {"use_gate_in_kernel": True, "use_qk_l2norm_in_kernel": True}
    others["state_pool"] = _pool(6, heads, dim, dim, dtype=state_dtype, scale=0.1)
    norm = {"output_gate": output_gate, "norm_weight": random(dim)}
    channels = 3 * heads * dim
    conv = {"conv_weight": random(taps, channels), "conv_pool": _pool(6, taps, channels, dtype=dtype)}
    yield (
        ops.npu_chunk_kda_fwd,
        tokens | others | norm | conv | {"layout": "TND", "use_beta_sigmoid_in_kernel": True},
    )
    # Beside vllm-ascend's decode, its layer has taken the sigmoid, and has the lengths on the host.
    tokens = {name: x[None] for name, x in tokens.items()} | {"beta": torch.rand(1, _TOKENS, heads)}
    yield (
        ops.npu_chunk_kda_fwd,
        tokens | others | {"layout": "BSND", "cu_seqlens": [0, *accumulate(_PROMPTS)]},
    )


def causal_conv1d(heads: int, dim: int, dtype: str, taps: int) -> Calls:
    channels = 3 * heads * dim
    x, pool = (
        random(_TOKENS, channels + dim, dtype=dtype)[:, :channels],
        _pool(6, taps, channels, dtype=dtype),
    )
    yield ops.npu_causal_conv1d, {"x": x, "weight": random(taps, channels), "conv_pool": pool, **_prompts()}


def kda_decode(
    heads: int,
    dim: int,
    dtype: str,
    taps: int,
    state_dtype: str,
    lower_bound: float | None,
    steps: int,
    replay: bool = False,
) -> Calls:
    """With 6 heads, 13 requests are more tasks than a chip has cores. The last one is padding."""
    requests, channels = 13, 3 * heads * dim
    for most in sorted({1, steps}):
        lengths = [most - request % most for request in range(requests)]
        slots = (torch.randperm(requests * most, dtype=torch.int32) + 1).view(requests, most)
        slots[-1] = _NULL_SLOT
        packed = random(sum(lengths), 5, heads, dim, dtype=dtype)
        arguments: dict[str, Any] = {
            "qkv": packed[:, :3].flatten(1),
            "gate": packed[:, 3],
            "beta": random(sum(lengths), heads, dtype=dtype),
            "output_gate": packed[:, 4],
            "conv_weight": random(taps, channels, scale=0.5),
            "norm_weight": random(dim),
            "conv_pool": _pool(slots.numel() + 1, taps - 2 + steps, channels, dtype=dtype),
            "state_pool": _pool(slots.numel() + 1, heads, dim, dim, dtype=state_dtype, scale=0.1),
            "cu_seqlens": ints([0, *accumulate(lengths)]),
            "state_indices": slots if most > 1 else slots[:, 0],
            "num_accepted_tokens": ints(lengths[::-1]) if most > 1 else None,
            "out": random(sum(lengths) + 1, heads, dim, dtype=dtype)[:-1],
            "null_slot": _NULL_SLOT,
        }
        arguments |= _gate(heads, dim, lower_bound)
        if not replay or most == 1:
            yield ops.npu_kda_decode, arguments
            continue
        # A step leaves records. Then one launch commits the accepted ones in two layers.
        records = random(requests, heads, 3, steps, dim, scale=dim**-0.5)
        records[:, :, 2].sigmoid_()  # The decays.
        rows = torch.stack([slots[:, 0], ints(range(requests))], dim=1)
        arguments |= {"record_pool": records, "state_indices": rows}
        yield ops.npu_kda_decode, arguments | {"num_accepted_tokens": ints([0] * requests)}
        conv, states = arguments["conv_pool"], arguments["state_pool"]
        pools = [
            [conv, _pool(*conv.shape, dtype=dtype)],
            [states, _pool(*states.shape, dtype=state_dtype, scale=0.1)],
            [records, records.flip(0)],
        ]
        yield (
            _commit,
            {"pools": pools, "taps": taps, "slots": rows, "accepted": arguments["num_accepted_tokens"]},
        )


def _commit(pools: list[list[Tensor]], taps: int, slots: Tensor, accepted: Tensor) -> None:
    conv_pools, state_pools, record_pools = pools
    RecordPools(conv_pools, state_pools, record_pools, taps).commit(slots, accepted, _NULL_SLOT)


def _sublayer(qkv_weight: Tensor, **arguments: Any) -> Tensor:
    return ops.npu_kda_sublayer(qkv_weight=as_served(qkv_weight), **arguments)


def kda_sublayer(hidden: int, is_quantized: bool, heads: int, dim: int, dtype: str, **decode: Any) -> Calls:
    """Whether the checkpoint's q, k and v are plain or int8 is not known until its layers are built."""
    *_, (_, arguments) = kda_decode(heads, dim, dtype, **decode)
    tokens, channels = len(arguments["qkv"]), heads * dim
    arguments = {x: arguments[x] for x in arguments.keys() - {"qkv", "gate", "beta", "output_gate", "out"}}
    rows = {"qkv_weight": 3 * channels, "g_weight": channels, "f_a_weight": dim, "b_weight": heads}
    packed = random(sum(rows.values()), hidden, dtype=dtype, scale=hidden**-0.5)
    arguments |= dict(zip(rows, packed.split(list(rows.values())), strict=True))
    arguments |= {"f_b_weight": random(channels, dim, dtype=dtype, scale=dim**-0.5)}
    arguments |= {
        "o_weight": random(hidden, channels, dtype=dtype),
        "x": random(tokens, hidden, dtype=dtype),
    }
    yield _sublayer, arguments
    if is_quantized:
        integers = torch.randint(-127, 128, (hidden, 3 * channels), dtype=torch.int8)
        scales = (1 + torch.rand(3 * channels)) * hidden**-0.5 / 100
        yield _sublayer, arguments | {"qkv_weight": integers, "qkv_scales": scales}


def _save_block_ends(pools: list[list[Tensor]], **step: Tensor) -> None:
    conv_pools, state_pools, tables = pools
    StateCopy(conv_pools, state_pools, tables, PAGE, _NULL_SLOT).save_block_ends(**step)


def state_copy(heads: int, dim: int, dtype: str, taps: int, state_dtype: str, steps: int) -> Calls:
    """Of three requests, one enters a column, one stays in its own, and one is not in the step."""
    table = (torch.arange(3 * (steps + 1), dtype=torch.int32) + 1).view(3, -1)
    slots = table.numel() + 1
    arguments = {
        "conv_pools": [_pool(slots, taps - 2 + steps, 3 * heads * dim, dtype=dtype) for _ in range(2)],
        "state_pools": [_pool(slots, heads, dim, dim, dtype=state_dtype) for _ in range(2)],
        "block_tables": [table, table.flip(0)],
        "requests": torch.tensor([2, 0]),
        "source_columns": ints([0, 0, 0]),
        "target_columns": ints([steps, 1, 0]),
        "accepted_drafts": ints([steps // 2, 0, steps - 1]),
        "null_slot": _NULL_SLOT,
    }
    for in_place in (False, True):
        yield ops.npu_state_copy, arguments | {"in_place": in_place}
    # After a step, all three have reached the end of column 0, and one of them has left that column.
    step = {
        "pools": [arguments[name] for name in ("conv_pools", "state_pools", "block_tables")],
        "requests": torch.tensor([2, -1, 0]),  # As a pipeline stage leaves a row out.
        "columns": ints([1, 0, 0]),
        "accepted": ints([steps] * 3),
        "computed": ints([PAGE + steps // 2] * 3),
    }
    yield _save_block_ends, step
