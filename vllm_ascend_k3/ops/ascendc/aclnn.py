"""Calls an aclnn function with torch's tensors."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from vllm_ascend_k3.ops.ascendc import npu, twin
from vllm_ascend_k3.twin.reports import with_source_lines

_ACL_DTYPES = {
    torch.float32: 0,
    torch.float16: 1,
    torch.int8: 2,
    torch.int32: 3,
    torch.int64: 9,
    torch.bool: 12,
    torch.bfloat16: 27,
    torch.float8_e5m2: 35,
    torch.float8_e4m3fn: 36,
    torch.float8_e8m0fnu: 37,
}
_INT32 = torch.iinfo(torch.int32)
_PLAIN = frozenset((type(None), bool, int, float, tuple))


class Flat:
    """A strided view, passed as the storage from its first element to its last, so that nothing is copied."""

    __slots__ = ("view",)

    def __init__(self, view: Tensor) -> None:
        self.view = view


def dense(x: Tensor | None) -> Tensor | None:
    """Contiguous, and with indices as int32."""
    if x is not None and x.dtype == torch.int64:
        # Clamped, so that a slot far outside the pool cannot wrap into it.
        x = x.clamp(_INT32.min, _INT32.max).int()
    return None if x is None else x.contiguous()


def memory(start: int, end: int, dtype: torch.dtype) -> tuple[int, int, tuple[int]]:
    """All between two addresses as one flat operand, for a kernel that works on several tensors there."""
    return start, _ACL_DTYPES[dtype], ((end - start) // dtype.itemsize,)


def _describe(argument: object) -> object:
    if type(argument) is Flat:
        x = argument.view
        return x.data_ptr(), _ACL_DTYPES[x.dtype], x.shape, x.stride()
    # Asking Tensor's metaclass about each number would take longer than all the rest.
    if type(argument) in _PLAIN or not isinstance(argument, Tensor):
        return argument
    assert argument.is_contiguous()
    return argument.data_ptr(), _ACL_DTYPES[argument.dtype], argument.shape


@functools.cache
def _bind_twin(soc: str, operator_type: str) -> Callable[..., None]:
    from vllm_ascend_k3.twin import _launcher

    return _launcher.bind(str(twin.library_path(soc)), operator_type)


def call(operator_type: str, device: torch.device, *arguments: object) -> None:
    """`arguments` are those of `aclnn<operator_type>GetWorkspaceSize`, less its last two."""
    launch = _bind_twin(twin.soc(), operator_type) if device.type == "cpu" else npu.bind(operator_type)
    allocate = functools.partial(torch.empty, dtype=torch.uint8, device=device)
    try:
        launch(device.index or 0, allocate, *map(_describe, arguments))
    except RuntimeError as error:
        # Torch's subclasses, such as that for a full device, must reach the caller as they are.
        if type(error) is not RuntimeError:
            raise
        raise RuntimeError(with_source_lines(str(error))) from None
