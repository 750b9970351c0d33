"""The weighted sum of each token's experts, and the latent norm. A program is one token."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from vllm_ascend_k3.ops.norm.operators import Norm
from vllm_ascend_k3.ops.norm.triton import normalised
from vllm_ascend_k3.ops.triton.launch import dense, row_unsupported_reason, run, strided, warps_for
from vllm_ascend_k3.ops.triton.numbers import rounded
from vllm_ascend_k3.ops.triton.settings import settings_for


@triton.jit(do_not_specialize=["y_rows"])
def combine(
    y: tensor, y_row: tensor, y_rows: tensor, rows: tensor, weights: tensor, norm_weight: tensor,
    epsilon: tensor, out: tensor, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        row = tl.load(rows + token * TOP_K + choice).to(tl.int64)
        held = (row >= 0) & (row < y_rows)
        weight = tl.where(held, tl.load(weights + token * TOP_K + choice).to(tl.float32), 0.0)
        real = channels < tl.where(held, WIDTH, 0)
        total += weight * tl.load(y + row * y_row + channels, real, other=0.0).to(tl.float32)
    if norm_weight is not None:
        total = normalised(total, norm_weight, channels, epsilon, WIDTH)
    tl.store(out + token * WIDTH + channels, rounded(total, out.dtype.element_ty), channels < WIDTH)


moe_combine_unsupported_reason = row_unsupported_reason


def moe_combine(y: Tensor, rows: Tensor, weights: Tensor, norm: Norm, out: Tensor) -> None:
    tokens, width = out.shape
    block = triton.next_power_of_2(width)
    settings = settings_for(y.device)
    per_warp = settings.per_warp.get("moe_combine", 0)
    if tokens <= settings.processors:
        per_warp //= 4  # With a multiprocessor to itself, a token gains from more loads in flight.
    run(
        combine, (tokens,), y.device, *strided(y, 1), y.shape[0], dense(rows), dense(weights),
        dense(norm.weight), norm.epsilon, out, TOP_K=rows.shape[1], WIDTH=width, BLOCK=block,
        **warps_for(block, per_warp),
    )  # fmt: skip
