"""RMSNorm, with a residual before it and a gate after it. A program is ROWS tokens of one head."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from vllm_ascend_k3.ops.backends.triton.activations import sigmoid
from vllm_ascend_k3.ops.backends.triton.launch import dense, run, strided, warps_for
from vllm_ascend_k3.ops.backends.triton.numbers import inverse_root, rounded
from vllm_ascend_k3.ops.backends.triton.settings import settings_for
from vllm_ascend_k3.ops.operands import Norm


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
