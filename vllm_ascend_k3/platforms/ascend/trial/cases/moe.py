"""The trial's calls of the operators from the attention's residual to the MoE's tail."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_k3 import ops
from vllm_ascend_k3.ops.experts.int4 import BLOCK_INPUTS
from vllm_ascend_k3.platforms.ascend.trial.cases.inputs import EPSILON, Calls, as_served, int8s, random


def attn_res_fwd(width: int, dtype: str) -> Calls:
    """A layer's call, in which some cores take two tokens, and the model's last."""
    new = partial(random, dtype=dtype)
    weights = {
        "proj_weight": new(1, width, scale=width**-0.5),
        "norm_weight": new(width),
        "norm_eps": EPSILON,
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
    x = random(100, 2 * width, dtype=dtype, scale=4)
    yield ops.npu_situ_and_mul, {"x": x, "beta": beta, "linear_beta": linear_beta}


def dequant_situ_quant(width: int, shared_width: int, beta: float, linear_beta: float) -> Calls:
    arguments = {
        "x": random(100, 2 * width, dtype="bfloat16", scale=4),
        "beta": beta,
        "linear_beta": linear_beta,
    }
    yield ops.npu_dequant_situ_quant, arguments | {"group_index": torch.tensor([40, 0, 57])}
    # The shared experts hand it their integer sums.
    sums = {"x": random(100, 2 * shared_width, scale=4000).int(), "activation_scale": 1 + torch.rand(100)}
    yield (
        ops.npu_dequant_situ_quant,
        arguments | sums | {"weight_scale": random(2 * shared_width, scale=1e-3)},
    )


def _situ_in_mxfp8(**arguments: Any) -> Tensor:
    """As values, since a block near a power of two may take either of two scales."""
    values, scales = (x.cpu().float() for x in ops.npu_situ_mx_quant(**arguments, activate_left=True))
    return values * scales.flatten(1).repeat_interleave(32, dim=1)[:, : values.shape[1]]


def situ_mx_quant(width: int, beta: float, linear_beta: float) -> Calls:
    x = random(100, 2 * width, dtype="bfloat16", scale=4)
    yield _situ_in_mxfp8, {"x": x, "beta": beta, "linear_beta": linear_beta}


def _packed_experts(w13: Tensor, w2: Tensor, **arguments: Any) -> Tensor:
    """A server packs the weights on the device too."""
    return ops.npu_expert_ffn(w13=ops.pack_int4(w13), w2=ops.pack_int4(w2), **arguments)


def expert_ffn(hidden: int | None, width: int, beta: float, linear_beta: float) -> Calls:
    """Enough tiles to use the workspace twice, an expert without tokens, and rows that belong to none."""
    if not hidden or hidden % BLOCK_INPUTS or width % BLOCK_INPUTS:
        return
    counts, tokens = torch.tensor([400, 0, 3]), 405
    arguments = {"x": int8s(tokens, hidden), "x_scale": torch.rand(tokens) / 64, "group_list": counts}
    for name, inputs, outputs in (("w13", hidden, 2 * width), ("w2", width, hidden)):
        arguments[name] = int8s(len(counts), outputs // 2, inputs)
        arguments[f"{name}_scale"] = torch.rand(len(counts), outputs) * inputs**-0.5
        arguments[f"{name}_scale_bias"] = random(len(counts), outputs, scale=16)
    out = random(tokens, hidden, dtype="bfloat16")
    yield _packed_experts, arguments | {"beta": beta, "linear_beta": linear_beta, "out": out}


def moe_route(experts: int, top_k: int) -> Calls:
    """No two scores are so close that rounding could choose between them."""
    logits = torch.linspace(-3, 3, experts)[torch.rand(33, experts).argsort()]
    yield ops.npu_moe_route, {"logits": logits, "bias": torch.randint(2, (experts,)).float(), "top_k": top_k}


def _front(down_weight: Tensor, bias: Tensor, **arguments: Any) -> tuple[Tensor, ...]:
    """Rounding may choose between two experts, so the choice is held to the call's own logits."""
    results = ops.npu_moe_front(down_weight=as_served(down_weight), bias=bias, **arguments)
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
    new = partial(random, dtype=dtype)
    arguments: dict[str, Any] = {name: new(width) for name in ("norm_weight", "out_weight")}
    arguments |= {"proj_weight": new(width, scale=width**-0.5), "bias": random(experts, scale=0.1)}
    arguments |= {"gate_weight": new(experts, width, scale=width**-0.5), "top_k": top_k}
    downs = [{"down_weight": new(latent, width).T}]
    if is_quantized:
        integers = torch.randint(-127, 128, (width, latent), dtype=torch.int8)
        downs.append({"down_weight": integers, "down_scales": random(latent)})
    for down in downs:
        for tokens, blocks in ((1, 1), (19, 6)):
            rows = {"running_sum": new(tokens, width), "bank": new(tokens, 8, width), "blocks": blocks}
            yield _front, arguments | down | rows | {"delta": new(tokens, width) if tokens > 1 else None}


def _tail(weight: Tensor, **arguments: Any) -> Tensor:
    return ops.npu_moe_tail(weight=as_served(weight), **arguments)


def moe_tail(widths: list[int], is_quantized: bool, dtype: str) -> Calls:
    width, _, latent = widths
    if not latent:
        return
    ups = [{"weight": random(width, latent, dtype=dtype).T}]
    if is_quantized:
        integers = torch.randint(-127, 128, (latent, width), dtype=torch.int8)
        ups.append({"weight": integers, "weight_scale": random(width)})
    for up in ups:
        for tokens in (1, 11):
            rows = {"x": random(tokens, latent, dtype=dtype), "norm_weight": random(latent, dtype=dtype)}
            yield _tail, up | rows
