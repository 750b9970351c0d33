"""Moves a float32 state between memory and a Hopper warpgroup's products, without shared memory in between.

A load gives a thread four neighbours, and a product wants two pairs that lie eight columns apart. So the
kernels keep the state's channels in another order, and give the other factors that order too:

    column of the tile     0  1  2  3  4  5  6  7  8  9 10 11 12 13 14 15      and so on for each 16
    channel in memory      0  1  4  5  8  9 12 13  2  3  6  7 10 11 14 15

The values are the same on any device, and without WARPGROUP nothing is reordered.
"""

import triton
import triton.language as tl
from triton.language import tensor


@triton.jit
def entries_of(row: tensor, ROWS: tl.constexpr, K: tl.constexpr, WARPGROUP: tl.constexpr) -> tensor:
    """Where the entries of ROWS rows lie, in the shape to load and store them. A warp takes 16 rows."""
    if WARPGROUP:
        line = tl.arange(0, ROWS * K // 16)
        rows = (line & 7) | (line % (ROWS // 2) // 8 * 16) | (line % ROWS // (ROWS // 2) * 8)
        entries = (rows.to(tl.int64) * row + line // ROWS * 16)[:, None] + tl.arange(0, 16)[None, :]
    else:
        entries = tl.arange(0, ROWS).to(tl.int64)[:, None] * row + tl.arange(0, K)[None, :]
    return entries


@triton.jit
def as_loaded(x: tensor, WARPGROUP: tl.constexpr) -> tensor:
    """What was loaded from `entries_of`, as a tile of 128 columns."""
    if WARPGROUP:
        ROWS: tl.constexpr = x.shape[0] // 8
        x = x.reshape(8, 2, ROWS // 16, 8, 4, 2, 2).permute(2, 1, 3, 0, 5, 4, 6).reshape(ROWS, 128)
    return x


@triton.jit
def as_stored(x: tensor, WARPGROUP: tl.constexpr) -> tensor:
    """Undoes `as_loaded`."""
    if WARPGROUP:
        ROWS: tl.constexpr = x.shape[0]
        x = x.reshape(ROWS // 16, 2, 8, 8, 2, 4, 2).permute(3, 1, 0, 2, 5, 4, 6).reshape(8 * ROWS, 16)
    return x


@triton.jit
def loaded_place(channel: tensor, WARPGROUP: tl.constexpr) -> tensor:
    """The column of each channel."""
    if WARPGROUP:
        channel = (channel & ~14) | ((channel & 2) << 2) | ((channel & 12) >> 1)
    return channel
