"""SiTU. Its two tanh and its sigmoid share one division, or a GPU's special functions would bind."""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from vllm_ascend_k3.ops.situ.operators import Situ
from vllm_ascend_k3.ops.triton.launch import run, strided, warps_for
from vllm_ascend_k3.ops.triton.numbers import rounded
from vllm_ascend_k3.ops.triton.settings import settings_for

_LN_2 = tl.constexpr(math.log(2))


@triton.jit
def _tanh(x: tensor, BOUND: tl.constexpr) -> tuple:
    """tanh(x / BOUND) as a numerator and a denominator."""
    t = x * (-2 / _LN_2 / BOUND)
    e = tl.exp2(tl.minimum(t, 30.0))
    # Where 1 - e would lose its digits, the series takes over. A NaN goes that way too.
    return tl.where(tl.abs(t) > 0.01, 1 - e, t * (t * (-0.5 * _LN_2 * _LN_2) - _LN_2)), 1 + e


@triton.jit(do_not_specialize=["tokens"])
def activate(
    x: tensor, x_token: tensor, out: tensor, tokens: tensor,
    BETA: tl.constexpr, LINEAR_BETA: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    rows = tl.program_id(0) // BLOCKS * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    token, real = rows.to(tl.int64), (rows < tokens) & (channels < WIDTH)
    gate = tl.load(x + token * x_token + channels, real, other=0.0).to(tl.float32)
    up = tl.load(x + token * x_token + WIDTH + channels, real, other=0.0).to(tl.float32)
    above, below = _tanh(gate, BETA)
    below *= 1 + tl.exp2(gate * (-1 / _LN_2))
    if LINEAR_BETA > 0:
        up, divisor = _tanh(up, LINEAR_BETA)
        y = above * up * (BETA * LINEAR_BETA) / (below * divisor)
    else:
        y = above * BETA / below * up
    tl.store(out + token * WIDTH + channels, rounded(y, out.dtype.element_ty), real)


def situ_and_mul(x: Tensor, situ: Situ, out: Tensor) -> None:
    (tokens, width), settings = out.shape, settings_for(x.device)
    block = min(max(width & -width, 128), settings.tile)
    rows = settings.tile // block
    run(
        activate, (triton.cdiv(tokens, rows) * triton.cdiv(width, block),), x.device,
        *strided(x, 1), out, tokens,
        BETA=situ.beta, LINEAR_BETA=situ.linear_beta, WIDTH=width, ROWS=rows, BLOCK=block,
        **warps_for(settings.tile, settings.per_warp.get("situ_and_mul", 0)),
    )  # fmt: skip
