"""One call into the twin's library, through the C API of csrc/twin/src/direct.cpp.

Importing the twin does not load torch, so that `twin run` can watch a script from before its first line.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_ascend_k3.errors import CommandError
from vllm_ascend_k3.twin.installation import NOT_BUILT, RUNTIME
from vllm_ascend_k3.twin.reports import with_source_lines

if TYPE_CHECKING:
    from torch import Tensor

Attribute = bool | int | float | str | Sequence[int]

# In the order of twin::Pipe.
PIPES = ("S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX")
# The values of ge::DataType.
_DTYPES = {
    "torch.float32": 0,
    "torch.float16": 1,
    "torch.int8": 2,
    "torch.int32": 3,
    "torch.uint8": 4,
    "torch.int16": 6,
    "torch.uint16": 7,
    "torch.uint32": 8,
    "torch.int64": 9,
    "torch.uint64": 10,
    "torch.bool": 12,
    "torch.bfloat16": 27,
    "torch.float8_e5m2": 35,
    "torch.float8_e4m3fn": 36,
    "torch.float8_e8m0fnu": 37,
}
_SIGNATURES = {
    "aclGetRecentErrMsg": (c_char_p,),
    "twinNewCall": (c_void_p,),
    "twinFreeCall": (None, c_void_p),
    "twinAddTensor": (None, c_void_p, c_bool, c_char_p, c_int, c_int, c_void_p, c_void_p),
    "twinSetBool": (None, c_void_p, c_char_p, c_bool),
    "twinSetInt": (None, c_void_p, c_char_p, c_int64),
    "twinSetFloat": (None, c_void_p, c_char_p, c_float),
    "twinSetString": (None, c_void_p, c_char_p, c_char_p),
    "twinSetInts": (None, c_void_p, c_char_p, c_void_p, c_size_t),
    "twinTile": (c_char_p, c_void_p, c_void_p, c_char_p, c_int),
    "twinPlan": (None, c_void_p, c_uint32, c_uint64, c_char_p, c_size_t, c_uint64, c_bool),
    "twinSetAutoSync": (None, c_void_p, c_bool),
    "twinUseOnCubeCores": (None, c_void_p, c_void_p),
    "twinLaunch": (c_int, c_void_p, c_void_p, c_char_p, c_bool),
}


class TwinError(RuntimeError):
    """The host code refused a call, or a kernel broke a rule of the hardware. The message has the reports."""

    @property
    def reports(self) -> list[str]:
        """Each begins with its kind, and goes on with indented lines that say where."""
        return [text.replace("\0", "\n ") for text in str(self).replace("\n ", "\0").splitlines()]


class Observer:
    """Sees what `Kernels` and `Operator` do. `twin run` puts one of its own in `observer`."""

    def soc(self, named: str) -> str:
        """The chip for a program that names this one."""
        return named

    def tiling(self) -> AbstractContextManager:
        return nullcontext()

    def launching(self, call: Call, kernels: int, name: str, checks: bool) -> AbstractContextManager:
        return nullcontext()


observer = Observer()


@functools.cache
def library() -> ctypes.CDLL:
    if not RUNTIME.exists():
        raise CommandError(NOT_BUILT)
    twin = ctypes.CDLL(str(RUNTIME))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(twin, name)
        function.restype, function.argtypes = result, arguments
    return twin


def open_package(path: Path) -> int:
    """The address of a compiled library's list of operators and kernels."""
    library()
    package = ctypes.CDLL(str(path)).twinPackage
    package.restype = c_void_p
    return package()


def _is_accepted(x: object) -> bool:
    from torch import Tensor

    return isinstance(x, Tensor) and x.is_cpu and x.is_contiguous() and str(x.dtype) in _DTYPES


class Call:
    """Takes its tensors and attributes, is tiled or planned, and then is launched once."""

    def __init__(self, soc: str) -> None:
        self.soc = soc
        self.shapes: list[tuple[int, ...]] = []
        # The attributes, or the plan.
        self.settings: list[object] = []
        self._twin = library()
        self._call = self._twin.twinNewCall()
        weakref.finalize(self, self._twin.twinFreeCall, self._call)

    def add_tensors(self, tensors: Iterable[tuple[str, Tensor | None]], *, output: bool) -> None:
        for name, x in tensors:
            if x is None:
                self._twin.twinAddTensor(self._call, output, name.encode(), 0, -1, None, None)
                continue
            if not _is_accepted(x):
                raise ValueError(f"{name}: expected a contiguous CPU tensor, of a dtype that Ascend has")
            self.shapes.append(tuple(x.shape))
            described = _DTYPES[str(x.dtype)], x.dim(), (c_int64 * x.dim())(*x.shape), x.data_ptr()
            self._twin.twinAddTensor(self._call, output, name.encode(), *described)

    def set_attribute(self, name: str, value: Attribute) -> None:
        self.settings.append((name, value))
        twin, target = self._twin, (self._call, name.encode())
        if isinstance(value, bool):
            twin.twinSetBool(*target, value)
        elif isinstance(value, int):
            twin.twinSetInt(*target, value)
        elif isinstance(value, float):
            twin.twinSetFloat(*target, value)
        elif isinstance(value, str):
            twin.twinSetString(*target, value.encode())
        else:
            twin.twinSetInts(*target, (c_int64 * len(value))(*value), len(value))

    def tile(self, hosts: int, operator_type: str, architecture: int) -> list[str]:
        """Returns the names of the kernel and of its file, and the source to put before it for this call."""
        with observer.tiling():
            text = self._twin.twinTile(self._call, hosts, operator_type.encode(), architecture)
        self._check(text is not None)
        return text.decode().split("\n", 2)

    def use_on_cube_cores(self, kernels: int) -> None:
        self._twin.twinUseOnCubeCores(self._call, kernels)

    def plan(self, blocks: int, workspace: int, tiling: bytes, tiling_key: int, batch_schedule: bool) -> None:
        self.settings += blocks, workspace, tiling, tiling_key, batch_schedule
        self._twin.twinPlan(self._call, blocks, workspace, tiling, len(tiling), tiling_key, batch_schedule)

    def set_auto_sync(self, on: bool) -> None:
        self.settings.append(("auto_sync", on))
        self._twin.twinSetAutoSync(self._call, on)

    def launch(self, kernels: int, name: str, checks: bool) -> None:
        arguments = self._call, kernels, name.encode(), checks
        with observer.launching(self, kernels, name, checks):
            self._check(self._twin.twinLaunch(*arguments) == 0)

    def _check(self, succeeded: bool) -> None:
        text = self._twin.aclGetRecentErrMsg() or b"the host code failed, and logged no reason"
        if not succeeded:
            raise TwinError(with_source_lines(text.decode(errors="replace")))
