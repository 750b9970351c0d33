"""The trial's calls, on CPU tensors. Each function has its operator's name, and takes its entry of a plan.

They have what a step has and a kernel can get wrong: ragged lengths, padding, views of a packed projection,
and pools with gaps between their slots.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_k3 import ops
from vllm_ascend_k3.layers.kda import CHUNK_SIZE
from vllm_ascend_k3.layers.mla_prolog import MlaProlog
from vllm_ascend_k3.layers.state_copy import StateCopy
from vllm_ascend_k3.ops.ascendc.weights import ACL_FRACTAL_NZ
from vllm_ascend_k3.ops.experts.int4 import BLOCK_INPUTS
from vllm_ascend_k3.ops.kda.commit import RecordPools

# A function, and its keywords.
Calls = Iterator[tuple[Callable[..., object], dict[str, Any]]]

_NULL_SLOT = 0
_EPSILON = 1e-5
_PAGE = 128
# Several chunks and a tail, one token, a chunk and a tail, and padding.
_PROMPTS, _PROMPT_SLOTS = (300, 1, 67, 5), (3, 1, 4, _NULL_SLOT)
_TOKENS = sum(_PROMPTS)


def _random(*shape: int, dtype: str = "float32", scale: float = 1.0) -> Tensor:
    return (scale * torch.randn(shape)).to(getattr(torch, dtype))


def _int8(*shape: int) -> Tensor:
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def _ints(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _pool(slots: int, *shape: int, dtype: str, scale: float = 1.0) -> Tensor:
    """A page of the cache is longer than its state, and the rest belongs to others."""
    size = math.prod(shape)
    return _random(slots, size + 512, dtype=dtype, scale=scale)[:, 256 : 256 + size].unflatten(1, shape)


def _prompts() -> dict[str, Any]:
    return {
        "cu_seqlens": _ints([0, *accumulate(_PROMPTS)]),
        "state_indices": _ints(_PROMPT_SLOTS),
        "has_initial_state": torch.tensor([True, True, False, False]),
        "null_slot": _NULL_SLOT,
    }


def _gate(heads: int, dim: int, lower_bound: float | None) -> dict[str, Any]:
    """With that bias, some channels remember a whole chunk."""
    return {
        "A_log": _random(heads, scale=0.5),
        "dt_bias": _random(heads * dim) - 3,
        "lower_bound": lower_bound,
    }


def chunk_kda_fwd(heads: int, dim: int, dtype: str, state_dtype: str, lower_bound: float | None) -> Calls:
    q, k, v, g, output_gate = _random(_TOKENS, 5, heads, dim, dtype=dtype).unbind(1)
    tokens = {"q": q, "k": k, "v": v, "g": g, "beta": _random(_TOKENS, heads, dtype=dtype)}
    others = _prompts() | _gate(heads, dim, lower_bound)
    others |= {"scale": dim**-0.5, "chunk_size": CHUNK_SIZE, "safe_gate": lower_bound is not None}
    others |= {"use_gate_in_kernel": True, "use_qk_l2norm_in_kernel": True}
    others["state_pool"] = _pool(6, heads, dim, dim, dtype=state_dtype, scale=0.1)
    norm = {"output_gate": output_gate, "norm_weight": _random(dim)}
    yield (
        ops.npu_chunk_kda_fwd,
        tokens | others | norm | {"layout": "TND", "use_beta_sigmoid_in_kernel": True},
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
        _random(_TOKENS, channels + dim, dtype=dtype)[:, :channels],
        _pool(6, taps, channels, dtype=dtype),
    )
    yield ops.npu_causal_conv1d, {"x": x, "weight": _random(taps, channels), "conv_pool": pool, **_prompts()}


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
        packed = _random(sum(lengths), 5, heads, dim, dtype=dtype)
        arguments: dict[str, Any] = {
            "qkv": packed[:, :3].flatten(1),
            "gate": packed[:, 3],
            "beta": _random(sum(lengths), heads, dtype=dtype),
            "output_gate": packed[:, 4],
            "conv_weight": _random(taps, channels, scale=0.5),
            "norm_weight": _random(dim),
            "conv_pool": _pool(slots.numel() + 1, taps - 2 + steps, channels, dtype=dtype),
            "state_pool": _pool(slots.numel() + 1, heads, dim, dim, dtype=state_dtype, scale=0.1),
            "cu_seqlens": _ints([0, *accumulate(lengths)]),
            "state_indices": slots if most > 1 else slots[:, 0],
            "num_accepted_tokens": _ints(lengths[::-1]) if most > 1 else None,
            "out": _random(sum(lengths) + 1, heads, dim, dtype=dtype)[:-1],
            "null_slot": _NULL_SLOT,
        }
        arguments |= _gate(heads, dim, lower_bound)
        if not replay or most == 1:
            yield ops.npu_kda_decode, arguments
            continue
        # A step leaves records. Then one launch commits the accepted ones in two layers.
        records = _random(requests, heads, 3, steps, dim, scale=dim**-0.5)
        records[:, :, 2].sigmoid_()  # The decays.
        rows = torch.stack([slots[:, 0], _ints(range(requests))], dim=1)
        arguments |= {"record_pool": records, "state_indices": rows}
        yield ops.npu_kda_decode, arguments | {"num_accepted_tokens": _ints([0] * requests)}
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
    return ops.npu_kda_sublayer(qkv_weight=_as_served(qkv_weight), **arguments)


def kda_sublayer(hidden: int, is_quantized: bool, heads: int, dim: int, dtype: str, **decode: Any) -> Calls:
    """Whether the checkpoint's q, k and v are plain or int8 is not known until its layers are built."""
    *_, (_, arguments) = kda_decode(heads, dim, dtype, **decode)
    tokens, channels = len(arguments["qkv"]), heads * dim
    arguments = {x: arguments[x] for x in arguments.keys() - {"qkv", "gate", "beta", "output_gate", "out"}}
    rows = {"qkv_weight": 3 * channels, "g_weight": channels, "f_a_weight": dim, "b_weight": heads}
    packed = _random(sum(rows.values()), hidden, dtype=dtype, scale=hidden**-0.5)
    arguments |= dict(zip(rows, packed.split(list(rows.values())), strict=True))
    arguments |= {"f_b_weight": _random(channels, dim, dtype=dtype, scale=dim**-0.5)}
    arguments |= {
        "o_weight": _random(hidden, channels, dtype=dtype),
        "x": _random(tokens, hidden, dtype=dtype),
    }
    yield _sublayer, arguments
    if is_quantized:
        integers = torch.randint(-127, 128, (hidden, 3 * channels), dtype=torch.int8)
        scales = (1 + torch.rand(3 * channels)) * hidden**-0.5 / 100
        yield _sublayer, arguments | {"qkv_weight": integers, "qkv_scales": scales}


def _prolog(weights: dict[str, Any], **step: Any) -> object:
    return MlaProlog(**weights)(**step)


def mla_prolog_v3(layers: list[dict[str, Any]], dtype: str) -> Calls:
    for layer in layers:
        yield from _prolog_calls(**layer, dtype=dtype)


def _prolog_calls(widths: list[int], rotates: bool, int8: bool, dtype: str) -> Calls:
    hidden, q_rank, kv_rank, heads, nope_dim, rope_dim = widths

    def rows(count: int, depth: int, scale: float) -> tuple[Tensor, Tensor | None]:
        if not int8:
            return _random(count, depth, dtype=dtype, scale=scale), None
        return torch.randint(-127, 128, (count, depth), dtype=torch.int8), (
            1 + torch.rand(count)
        ) * scale / 100

    shapes = (q_rank, hidden), (kv_rank + rope_dim, hidden), (heads * (nope_dim + rope_dim), q_rank)
    (q_a, kv_a, q_b), scales = zip(*(rows(*shape, shape[1] ** -0.5) for shape in shapes), strict=True)
    up_k = _random(heads, nope_dim, kv_rank, dtype=dtype, scale=nope_dim**-0.5)
    gammas = _random(q_rank, dtype=dtype), _random(kv_rank, dtype=dtype)
    weights = vars(MlaProlog.pack(q_a, kv_a, q_b, up_k, *gammas, _EPSILON, *scales))
    # The kernel splits a few tokens' work in another way than many.
    for tokens, index, packed in ((3, torch.int32, False), (150, torch.int64, True)):
        kv, kr = _random(2, _PAGE, 1, kv_rank + rope_dim, dtype=dtype).split([kv_rank, rope_dim], dim=-1)
        slots = torch.randperm(2 * _PAGE, dtype=index)[:tokens]
        slots[1] = -1
        step: dict[str, Any] = {"weights": weights, "kv_cache": kv, "kr_cache": kr, "slots": slots}
        step["hidden"], step["hidden_scales"] = rows(tokens, hidden, 1.0)
        step["packed"] = packed
        if rotates:
            angles = _random(tokens, rope_dim // 2).repeat(1, 2)
            step |= {"sin": angles.sin().to(kv.dtype), "cos": angles.cos().to(kv.dtype)}
        yield _prolog, step


def _save_block_ends(pools: list[list[Tensor]], **step: Tensor) -> None:
    conv_pools, state_pools, tables = pools
    StateCopy(conv_pools, state_pools, tables, _PAGE, _NULL_SLOT).save_block_ends(**step)


def state_copy(heads: int, dim: int, dtype: str, taps: int, state_dtype: str, steps: int) -> Calls:
    """Of three requests, one enters a column, one stays in its own, and one is not in the step."""
    table = (torch.arange(3 * (steps + 1), dtype=torch.int32) + 1).view(3, -1)
    slots = table.numel() + 1
    arguments = {
        "conv_pools": [_pool(slots, taps - 2 + steps, 3 * heads * dim, dtype=dtype) for _ in range(2)],
        "state_pools": [_pool(slots, heads, dim, dim, dtype=state_dtype) for _ in range(2)],
        "block_tables": [table, table.flip(0)],
        "requests": torch.tensor([2, 0]),
        "source_columns": _ints([0, 0, 0]),
        "target_columns": _ints([steps, 1, 0]),
        "accepted_drafts": _ints([steps // 2, 0, steps - 1]),
        "null_slot": _NULL_SLOT,
    }
    for in_place in (False, True):
        yield ops.npu_state_copy, arguments | {"in_place": in_place}
    # After a step, all three have reached the end of column 0, and one of them has left that column.
    step = {
        "pools": [arguments[name] for name in ("conv_pools", "state_pools", "block_tables")],
        "requests": torch.tensor([2, -1, 0]),  # As a pipeline stage leaves a row out.
        "columns": _ints([1, 0, 0]),
        "accepted": _ints([steps] * 3),
        "computed": _ints([_PAGE + steps // 2] * 3),
    }
    yield _save_block_ends, step


def attn_res_fwd(width: int, dtype: str) -> Calls:
    """A layer's call, in which some cores take two tokens, and the model's last."""
    new = partial(_random, dtype=dtype)
    weights = {
        "proj_weight": new(1, width, scale=width**-0.5),
        "norm_weight": new(width),
        "norm_eps": _EPSILON,
    }
    in_layer = {"second_addend": new(67, width), "output_norm_weight": new(width), "block_write_idx": 3}
    for tokens, options in ((67, in_layer), (2, {})):
        rows = {
            "prefix_sum": new(tokens, width),
            "addend": new(tokens, width),
            "block_residual": new(tokens, 4, width),
        }
        yield ops.npu_attn_res_fwd, rows | weights | options | {"num_valid_blocks": 3}


def situ_and_mul(width: int, beta: float, linear_beta: float, dtype: str) -> Calls:
    x = _random(100, 2 * width, dtype=dtype, scale=4)
    yield ops.npu_situ_and_mul, {"x": x, "beta": beta, "linear_beta": linear_beta}


def dequant_situ_quant(width: int, shared_width: int, beta: float, linear_beta: float) -> Calls:
    arguments = {
        "x": _random(100, 2 * width, dtype="bfloat16", scale=4),
        "beta": beta,
        "linear_beta": linear_beta,
    }
    yield ops.npu_dequant_situ_quant, arguments | {"group_index": torch.tensor([40, 0, 57])}
    # The shared experts hand it their integer sums.
    sums = {"x": _random(100, 2 * shared_width, scale=4000).int(), "activation_scale": 1 + torch.rand(100)}
    yield (
        ops.npu_dequant_situ_quant,
        arguments | sums | {"weight_scale": _random(2 * shared_width, scale=1e-3)},
    )


def _situ_in_mxfp8(**arguments: Any) -> Tensor:
    """As values, since a block near a power of two may take either of two scales."""
    values, scales = (x.cpu().float() for x in ops.npu_situ_mx_quant(**arguments, activate_left=True))
    return values * scales.flatten(1).repeat_interleave(32, dim=1)[:, : values.shape[1]]


def situ_mx_quant(width: int, beta: float, linear_beta: float) -> Calls:
    x = _random(100, 2 * width, dtype="bfloat16", scale=4)
    yield _situ_in_mxfp8, {"x": x, "beta": beta, "linear_beta": linear_beta}


def _packed_experts(w13: Tensor, w2: Tensor, **arguments: Any) -> Tensor:
    """A server packs the weights on the device too."""
    return ops.npu_expert_ffn(w13=ops.pack_int4(w13), w2=ops.pack_int4(w2), **arguments)


def expert_ffn(hidden: int | None, width: int, beta: float, linear_beta: float) -> Calls:
    """Enough tiles to use the workspace twice, an expert without tokens, and rows that belong to none."""
    if not hidden or hidden % BLOCK_INPUTS or width % BLOCK_INPUTS:
        return
    counts, tokens = torch.tensor([400, 0, 3]), 405
    arguments = {"x": _int8(tokens, hidden), "x_scale": torch.rand(tokens) / 64, "group_list": counts}
    for name, inputs, outputs in (("w13", hidden, 2 * width), ("w2", width, hidden)):
        arguments[name] = _int8(len(counts), outputs // 2, inputs)
        arguments[f"{name}_scale"] = torch.rand(len(counts), outputs) * inputs**-0.5
        arguments[f"{name}_scale_bias"] = _random(len(counts), outputs, scale=16)
    out = _random(tokens, hidden, dtype="bfloat16")
    yield _packed_experts, arguments | {"beta": beta, "linear_beta": linear_beta, "out": out}


def moe_route(experts: int, top_k: int) -> Calls:
    """No two scores are so close that rounding could choose between them."""
    logits = torch.linspace(-3, 3, experts)[torch.rand(33, experts).argsort()]
    yield ops.npu_moe_route, {"logits": logits, "bias": torch.randint(2, (experts,)).float(), "top_k": top_k}


def _as_served(weight: Tensor) -> Tensor:
    """On a device, vllm-ascend keeps an int8 weight in torch_npu's FRACTAL_NZ, and kernels read it there."""
    if weight.device.type != "npu" or weight.dtype != torch.int8:
        return weight
    import torch_npu

    torch.get_device_module("npu").config.allow_internal_format = True
    cast: Tensor = torch_npu.npu_format_cast(weight, ACL_FRACTAL_NZ)
    return cast


def _front(down_weight: Tensor, bias: Tensor, **arguments: Any) -> tuple[Tensor, ...]:
    """Rounding may choose between two experts, so the choice is held to the call's own logits."""
    results = ops.npu_moe_front(down_weight=_as_served(down_weight), bias=bias, **arguments)
    *rows, logits, weights, experts = (x.cpu() for x in results)
    scores = logits.sigmoid()
    keys, chosen = scores + bias.cpu(), scores.gather(1, experts.long())
    shortfall = keys.topk(experts.shape[1]).values - keys.gather(1, experts.long())
    return *rows, logits, (shortfall.abs() < 1e-4).int(), weights * chosen.sum(1, keepdim=True) / chosen


def moe_front(widths: list[int], top_k: int, is_quantized: bool, dtype: str) -> Calls:
    """Whether the checkpoint's down projection is plain or int8 is not known until its layers are built."""
    width, experts, latent = widths
    if not latent:
        return
    new = partial(_random, dtype=dtype)
    arguments: dict[str, Any] = {name: new(width) for name in ("norm_weight", "out_weight")}
    arguments |= {"proj_weight": new(width, scale=width**-0.5), "bias": _random(experts, scale=0.1)}
    arguments |= {"gate_weight": new(experts, width, scale=width**-0.5), "top_k": top_k}
    downs = [{"down_weight": new(latent, width).T}]
    if is_quantized:
        integers = torch.randint(-127, 128, (width, latent), dtype=torch.int8)
        downs.append({"down_weight": integers, "down_scales": _random(latent)})
    for down in downs:
        for tokens, blocks in ((1, 1), (19, 6)):
            rows = {"running_sum": new(tokens, width), "bank": new(tokens, 8, width), "blocks": blocks}
            yield _front, arguments | down | rows | {"delta": new(tokens, width) if tokens > 1 else None}


def _tail(weight: Tensor, **arguments: Any) -> Tensor:
    return ops.npu_moe_tail(weight=_as_served(weight), **arguments)


def moe_tail(widths: list[int], is_quantized: bool, dtype: str) -> Calls:
    width, _, latent = widths
    if not latent:
        return
    ups = [{"weight": _random(width, latent, dtype=dtype).T}]
    if is_quantized:
        integers = torch.randint(-127, 128, (latent, width), dtype=torch.int8)
        ups.append({"weight": integers, "weight_scale": _random(width)})
    for up in ups:
        for tokens in (1, 11):
            rows = {"x": _random(tokens, latent, dtype=dtype), "norm_weight": _random(latent, dtype=dtype)}
            yield _tail, up | rows


def mla_decode(heads: int, widths: list[int], requests: int, steps: int, dtype: str) -> Calls:
    """The largest batch takes the most programs, and the most of the UB."""
    query, query_rope = (_random(requests * steps, heads, width, dtype=dtype) for width in widths)
    kv, kr = _random(8, _PAGE, 1, sum(widths), dtype=dtype).split(widths, dim=-1)
    lengths = [3 * _PAGE + 7, steps, _PAGE, *[0] * requests][:requests]
    arguments = {
        "query": query,
        "query_rope": query_rope,
        "kv_cache": kv,
        "kr_cache": kr,
        "block_table": torch.randint(8, (requests, 4), dtype=torch.int32),
        "seq_lens": torch.tensor(lengths),
        "scale": sum(widths) ** -0.5,
        "cu_seqlens_q": _ints(range(0, len(query) + 1, steps)) if steps > 1 else None,
        "max_seqlen_q": steps,
        "cu_seqlens_k": torch.tensor([0, *accumulate(lengths)]),
    }
    yield ops.npu_mla_decode, arguments
