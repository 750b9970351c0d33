"""Argument checks. Each error names the argument, what came and what is accepted."""

from collections.abc import Iterable

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FLOAT32 = (torch.float32,)
STATE_DTYPES = (torch.float32, torch.bfloat16)
INDICES = (torch.int32, torch.int64)
# Every backend computes in float32, where a number outside these is infinite or has lost its digits.
LARGEST, SMALLEST = torch.finfo(torch.float32).max, torch.finfo(torch.float32).tiny


def invalid(name: str, got: object, accepted: str) -> ValueError:
    return ValueError(f"{name}: got {got}, expected {accepted}")


def tensor(
    name: str, x: Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device, *shapes: tuple[int, ...]
) -> None:
    """`x` has one of `dtypes`, lies on `device` and, if any are given, has one of `shapes`."""
    if x.dtype not in dtypes:
        raise invalid(name, f"dtype {x.dtype}", " or ".join(map(str, dtypes)))
    if x.device != device:
        raise invalid(name, f"a tensor on {x.device}", f"one on {device}, with the other inputs")
    if shapes and x.shape not in shapes:
        raise invalid(name, f"shape {list(x.shape)}", " or ".join(str(list(shape)) for shape in shapes))


def output(out: Tensor | None, x: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    """The caller's buffer for a result, or else a new one. It has the dtype of `x` unless one is given."""
    if out is None:
        return x.new_empty(shape, dtype=dtype)
    tensor("out", out, (dtype or x.dtype,), x.device, shape)
    if not out.is_contiguous():
        raise invalid("out", f"strides {list(out.stride())}", "a contiguous tensor")
    return out


def apart(name: str, x: Tensor, others: Iterable[tuple[str, object]]) -> None:
    """One core may write `x` while another still reads the `others`, so none of them may reach into it."""
    storage = x.untyped_storage().data_ptr()
    for other_name, other in others:
        if isinstance(other, Tensor) and other.untyped_storage().data_ptr() == storage and other.numel():
            (start, end), (other_start, other_end) = addresses(x), addresses(other)
            if start < other_end and other_start < end:
                raise invalid(name, f"a tensor that overlaps {other_name}", "one with memory of its own")


def addresses(x: Tensor) -> tuple[int, int]:
    """Of the first byte of `x`, and of the one after its last."""
    reach = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + reach * x.itemsize


def finite(name: str, value: float) -> None:
    if not abs(value) <= LARGEST:
        raise invalid(name, value, "a finite number in float32's range")


def absent(reason: str, **tensors: Tensor | None) -> None:
    for name, x in tensors.items():
        if x is not None:
            raise invalid(name, "a tensor", f"None {reason}")


def unused(name: str, value: object, default: object, reason: str) -> None:
    """An option that this call would ignore has its default."""
    if value != default:
        raise invalid(name, repr(value), f"{default!r} {reason}")


def float_rows(name: str, x: Tensor, axes: str) -> None:
    """`x` holds floats, along the `axes` that are named, and its rows are not empty."""
    tensor(name, x, FLOATS, x.device)
    if x.dim() == 0 or x.shape[-1] == 0 or ("..." not in axes and x.dim() != len(axes.split())):
        raise invalid(name, f"shape {list(x.shape)}", f"[{axes}] with {axes.split()[-1]} > 0")


def writable_rows(name: str, pool: Tensor) -> None:
    """A kernel can update `pool` in place."""
    if pool.shape[-1] > 1 and pool.stride(-1) != 1:
        raise invalid(name, f"strides {list(pool.stride())}", "a last stride of 1")
    no_overlap(name, pool)


def no_overlap(name: str, pool: Tensor) -> None:
    """Entries that share memory would be updated by several cores at once."""
    reach = 1
    for stride, size in sorted(zip(pool.stride(), pool.shape, strict=True)):
        if size > 1 and stride < reach:
            raise invalid(name, f"strides {list(pool.stride())}", "strides under which no entries overlap")
        reach += (size - 1) * stride
