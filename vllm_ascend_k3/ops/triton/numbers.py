"""Arithmetic that kernels share. Triton's interpreter takes some help with rounding and 16-bit products."""

import math

import torch
import triton
import triton.language as tl
from triton.language import tensor

_INTERPRETED = tl.constexpr(not isinstance(tl.zeros, triton.JITFunction))
LOG2_E = tl.constexpr(math.log2(math.e))
_SMALLEST = tl.constexpr(torch.finfo(torch.float32).tiny)
_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


@triton.jit
def inverse_root(squares: tensor) -> tensor:
    """Squares that left float32's range give NaN, and not a row of zeros or of wrong digits."""
    return tl.where((squares >= _SMALLEST) & (squares <= _LARGEST), tl.rsqrt(squares), float("nan"))


@triton.jit
def rounded(x: tensor, dtype: tl.constexpr) -> tensor:
    """Float32 `x`, rounded to the nearest `dtype`."""
    if _INTERPRETED and dtype == tl.bfloat16:
        # The interpreter would cut the last bits off.
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
        y = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        y = x.to(dtype)
    return y


@triton.jit
def split(x: tensor, dtype: tl.constexpr) -> tuple:
    """Two parts whose sum holds twice the digits of `dtype`."""
    DROPPED: tl.constexpr = 16 if dtype == tl.bfloat16 else 13
    high = (x.to(tl.int32, bitcast=True) & -(1 << DROPPED)).to(tl.float32, bitcast=True)
    return high.to(dtype), rounded(x - high, dtype)


@triton.jit
def dot(a: tensor, b: tensor, total: tensor = None) -> tensor:
    """`total + a @ b`, summed in float32."""
    if _INTERPRETED:
        # It would multiply the bits of bfloat16 as integers.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b) if total is None else tl.dot(a, b, total)


@triton.jit
def sigmoid(x: tensor) -> tensor:
    return 1 / (1 + tl.exp2(x * -LOG2_E))
