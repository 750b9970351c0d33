"""The two norms in Triton.

A program of `normalise` is ROWS tokens of one head. One of `mix`, the attention residual, is one token. It
keeps the softmax as a running maximum and sum, so that each entry of the bank is read once.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from vllm_ascend_k3.ops.norm.operators import Norm
from vllm_ascend_k3.ops.triton.launch import dense, row_unsupported_reason, run, strided, warps_for
from vllm_ascend_k3.ops.triton.numbers import inverse_root, rounded, sigmoid
from vllm_ascend_k3.ops.triton.settings import settings_for


@triton.jit
def normalised(x: tensor, weight: tensor, channels: tensor, epsilon: tensor, WIDTH: tl.constexpr) -> tensor:
    """Over the last axis, where `x` is zero past WIDTH."""
    x *= inverse_root(tl.sum(x * x, -1, keep_dims=True) / WIDTH + epsilon)
    if weight is not None:
        x *= tl.load(weight + channels, channels < WIDTH, other=0.0).to(tl.float32)
    return x


@triton.jit(do_not_specialize=["tokens"])
def normalise(
    x: tensor, x_token: tensor, x_head: tensor, residual: tensor, residual_token: tensor,
    residual_head: tensor, gate: tensor, gate_token: tensor, gate_head: tensor, weight: tensor,
    epsilon: tensor, total: tensor, out: tensor, tokens: tensor,
    SILU: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    EVICTION: tl.constexpr,
) -> None:  # fmt: skip
    head = (tl.program_id(0) % HEADS).to(tl.int64)
    rows, channels = (
        tl.program_id(0) // HEADS * ROWS + tl.arange(0, ROWS)[:, None],
        tl.arange(0, BLOCK)[None, :],
    )
    token, real = rows.to(tl.int64), (rows < tokens) & (channels < WIDTH)
    x += head * x_head + token * x_token
    y = tl.load(x + channels, real, other=0.0, eviction_policy=EVICTION).to(tl.float32)
    if residual is not None:
        residual += head * residual_head + token * residual_token
        y += tl.load(residual + channels, real, other=0.0, eviction_policy=EVICTION)
    if gate is not None:
        z = tl.load(gate + head * gate_head + token * gate_token + channels, real, other=0.0).to(tl.float32)
    # Before the first store, so that it travels with the row.
    gamma = 1.0 if weight is None else tl.load(weight + channels, channels < WIDTH, other=0.0)
    results = head * WIDTH + token * (HEADS * WIDTH) + channels
    if total is not None:
        tl.store(total + results, rounded(y, total.dtype.element_ty), real)
    y = normalised(y, None, channels, epsilon, WIDTH) * gamma
    if gate is not None:
        y *= z * sigmoid(z) if SILU else sigmoid(z)
    tl.store(out + results, rounded(y, out.dtype.element_ty), real)


def _by_head(x: Tensor | None) -> tuple:
    """Any shape as [tokens, heads, width], so that a part of a packed projection needs no copy."""
    if x is not None and x.dim() != 3:
        x = x.flatten(0, -3) if x.dim() > 3 else x.reshape(-1, 1, x.shape[-1])
    return strided(x, 2)


rms_norm_unsupported_reason = row_unsupported_reason


def rms_norm(
    x: Tensor, residual: Tensor | None, norm: Norm, gate: Tensor | None, silu: bool, total: Tensor | None,
    out: Tensor,
) -> None:  # fmt: skip
    settings, inputs = settings_for(x.device), _by_head(x)
    tokens, heads, width = inputs[0].shape
    block = triton.next_power_of_2(width)
    rows = max(settings.tile // block, 1)
    run(
        normalise, (triton.cdiv(tokens, rows) * heads,), x.device, *inputs, *_by_head(residual),
        *_by_head(gate), dense(norm.weight), norm.epsilon, total, out, tokens,
        SILU=silu, HEADS=heads, WIDTH=width, ROWS=rows, BLOCK=block,
        EVICTION="" if total is None else settings.eviction,
        **warps_for(rows * block, settings.per_warp.get("rms_norm", 0)),
    )  # fmt: skip


@triton.jit
def _score(z: tensor, query: tensor, epsilon: tensor, WIDTH: tl.constexpr) -> tensor:
    return tl.sum(z * query, 0) * inverse_root(tl.sum(z * z, 0) / WIDTH + epsilon)


@triton.jit(do_not_specialize=["blocks"])
def mix(
    total: tensor, total_token: tensor, delta: tensor, delta_token: tensor,
    bank: tensor, bank_token: tensor, bank_entry: tensor, blocks: tensor, deposit: tensor,
    norm_weight: tensor, proj_weight: tensor, epsilon: tensor, out_weight: tensor, out_epsilon: tensor,
    out: tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    real = channels < WIDTH
    total += token * total_token
    bank += token * bank_token
    mixed = tl.load(total + channels, real, other=0.0).to(tl.float32)
    coming = tl.load(bank + channels, channels < tl.minimum(blocks, 1) * WIDTH, other=0.0)
    if delta is not None:
        mixed += tl.load(delta + token * delta_token + channels, real, other=0.0)
        stored = rounded(mixed, total.dtype.element_ty)
        tl.store(total + channels, stored, real)
        mixed = stored.to(tl.float32)
    if deposit is not None:
        tl.store(deposit + token * bank_token + channels, rounded(mixed, deposit.dtype.element_ty), real)

    query = tl.load(proj_weight + channels, real, other=0.0).to(tl.float32)
    if norm_weight is not None:
        query *= tl.load(norm_weight + channels, real, other=0.0)
    highest, mass = _score(mixed, query, epsilon, WIDTH), 1.0
    for entry in range(1, blocks + 1):
        z = coming.to(tl.float32)
        if entry < blocks:
            coming = tl.load(bank + tl.cast(entry, tl.int64) * bank_entry + channels, real, other=0.0)
        score = _score(z, query, epsilon, WIDTH)
        peak = tl.maximum(highest, score)
        fade, share = tl.exp(highest - peak), tl.exp(score - peak)
        mixed, mass, highest = mixed * fade + z * share, mass * fade + share, peak
    mixed *= 1 / mass
    if out_weight is not None:
        mixed = normalised(mixed, out_weight, channels, out_epsilon, WIDTH)
    tl.store(out + token * WIDTH + channels, rounded(mixed, out.dtype.element_ty), real)


attn_residual_unsupported_reason = row_unsupported_reason


def attn_residual(
    total: Tensor, delta: Tensor | None, bank: Tensor, blocks: int, deposit: Tensor | None, norm: Norm,
    proj_weight: Tensor, after: Norm, out: Tensor,
) -> None:  # fmt: skip
    tokens, width = out.shape
    block = triton.next_power_of_2(width)
    run(
        mix, (tokens,), out.device, *strided(total, 1), *strided(delta, 1), *strided(bank, 2), blocks,
        deposit, dense(norm.weight), dense(proj_weight), norm.epsilon, dense(after.weight), after.epsilon,
        out, WIDTH=width, BLOCK=block,
        **warps_for(block, settings_for(out.device).per_warp.get("attn_residual", 0)),
    )  # fmt: skip
