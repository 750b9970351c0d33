"""What every launch shares. Nothing is read back, so a graph can capture any of them.

An operator changes state only in its last kernel. So it has changed nothing if any of them cannot start.
"""

import math
import traceback
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor
from triton.runtime.errors import InterpreterError

from vllm_ascend_k3.ops.errors import NotLaunchedError, TooLargeError
from vllm_ascend_k3.ops.triton.settings import settings_for


def run(kernel: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any, **constants: Any) -> None:
    if math.prod(grid) > (most := settings_for(device).most_programs):
        raise TooLargeError(f"its kernel {kernel.__name__} would need more than {most:,} programs")
    # Triton launches on the current device. Its interpreter would warn of overflows in unused entries.
    context = (
        np.errstate(all="ignore") if device.type == "cpu" else getattr(torch, device.type).device(device)
    )
    try:
        with context:
            kernel[grid](*arguments, **constants)
    except Exception as error:
        if not _from_the_compiler(error):
            raise
        raise NotLaunchedError(f"its kernel {kernel.__name__} does not compile: {error}") from error


def _from_the_compiler(error: Exception) -> bool:
    if isinstance(error, triton.TritonError):
        return not isinstance(error, InterpreterError)
    # A pass that crashes raises the same RuntimeError as a failed launch.
    return any(frame.f_code is triton.compile.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))


def dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def strided(x: Tensor | None, axes: int) -> tuple[Any, ...]:
    """`x` with a dense last axis, and the strides of the `axes` before that."""
    if x is None:
        return None, *[0] * axes
    if x.dim() > axes and x.stride(-1) != 1:
        x = x.contiguous()
    return x, *x.stride()[:axes]


def describable(x: Tensor) -> bool:
    """Whether a descriptor can take `x`. Its dense rows must start at multiples of 16 bytes."""
    return x.data_ptr() % 16 == 0 and all(
        size > 0 and size * x.itemsize % 16 == 0 for size in x.stride()[:-1]
    )


def described(x: Tensor, *tile: int) -> Any:
    """A descriptor, through which a kernel loads tiles of this shape."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor.from_tensor(x, list(tile))


def padded(count: int, least: int = 32) -> int:
    """Room for a count that changes from step to step. Each size is compiled apart, so they grow fourfold."""
    while least < count:
        least *= 4
    return least


def warps_for(elements: int, per_warp: int) -> dict[str, int]:
    """A `per_warp` of 0 is for a device without warps."""
    return {"num_warps": min(max(elements // per_warp, 1), 16)} if per_warp else {}


def row_unsupported_reason(width: int) -> str | None:
    """The limit of a kernel whose programs each hold a whole row."""
    return f"a row has {width} entries, and its kernel takes up to 16384" if width > 16384 else None
