"""The attention residual and the norm after it. A program is one token.

The softmax is kept as a running maximum and sum, so that each entry of the bank is read once.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from vllm_ascend_k3.ops.backends.triton.launch import dense, run, strided, warps_for
from vllm_ascend_k3.ops.backends.triton.norm import normalised
from vllm_ascend_k3.ops.backends.triton.numbers import inverse_root, rounded
from vllm_ascend_k3.ops.backends.triton.settings import settings_for
from vllm_ascend_k3.ops.operands import Norm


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
