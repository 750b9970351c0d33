"""What a user hands to the twin: an operator's folder, or a file of kernels."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_ascend_k3.twin import device_cpp, runtime
from vllm_ascend_k3.twin.compiler import build_library, including
from vllm_ascend_k3.twin.runtime import Attribute, Call, open_package
from vllm_ascend_k3.twin.sources import kernels_in

if TYPE_CHECKING:
    from torch import Tensor

PathLike = str | os.PathLike[str]

_ARCHITECTURES = {"a3": 2201, "a5": 3510}
KERNEL_FLAGS = ("-O1", "-g1")


def architecture_of(soc: str) -> int:
    if soc not in _ARCHITECTURES:
        raise ValueError(f"soc: got {soc!r}, expected one of {', '.join(_ARCHITECTURES)}")
    return _ARCHITECTURES[soc]


class _Program:
    def __init__(self, soc: str, include: Iterable[PathLike], checks: bool, check_cpp: bool) -> None:
        architecture_of(soc)
        self.soc = soc = runtime.observer.soc(soc)
        self.checks = checks
        self._check_cpp = check_cpp
        self._architecture = _ARCHITECTURES[soc]
        self._include = [f"-I{Path(folder).resolve()}" for folder in include]

    def _compile_kernels(self, path: Path, names: Iterable[str], preamble: str, *, wrapped: bool) -> int:
        source = '#include "kernel_operator.h"\n' + preamble + including(path)
        if self._check_cpp:
            device_cpp.check(source, self._include, self._architecture, wrapped=wrapped)
        source += "".join(f"TWIN_KERNEL({name});\n" for name in names)
        flags = (*KERNEL_FLAGS, "-fno-exceptions", f"-D__NPU_ARCH__={self._architecture}", *self._include)
        return open_package(build_library([source], flags))


class Operator(_Program):
    """Runs an operator from its source folder: its shape inference, its tiling and its kernel.

    No aclnn code is needed. The kernel is compiled at the first call with each combination of dtypes.

    Args:
        folder: It has CANN's layout, with `op_host/*.cpp` and `op_kernel/<type in snake case>.cpp`.
        operator_type: The name in the operator's `OP_ADD`.
        soc: The chip, "a3" or "a5".
        include: Further folders with headers.
        sources: Host source files that lie outside `folder`.
        checks: Whether the twin's slower checks run too.
        check_cpp: Whether the kernel is first checked against the C++ rules of the device compiler.
        auto_sync: Whether the kernel gets the synchronisation that `--cce-auto-sync` inserts.
    """

    def __init__(
        self,
        folder: PathLike,
        operator_type: str,
        *,
        soc: str = "a3",
        include: Iterable[PathLike] = (),
        sources: Iterable[PathLike] = (),
        checks: bool = True,
        check_cpp: bool = True,
        auto_sync: bool = False,
    ) -> None:
        self._folder, self._type = Path(folder).resolve(), operator_type
        super().__init__(soc, include, checks, check_cpp)
        self.auto_sync = auto_sync
        hosts = [path for path in sorted(self._folder.glob("op_host/*.cpp")) if path.name[:6] != "aclnn_"]
        if not hosts:
            raise FileNotFoundError(f"{self._folder} has no op_host/*.cpp")
        hosts += [Path(path).resolve() for path in sources]
        # CANN's templates let host code include the kernel's tiling struct by its bare name.
        flags = (*self._include, f"-iquote{self._folder / 'op_kernel'}")
        self._hosts = open_package(build_library([including(path) for path in hosts], flags))
        self._kernels: dict[str, int] = {}

    def __call__(
        self, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor | None], /, **attributes: Attribute
    ) -> None:
        """Runs the operator once, on contiguous CPU tensors.

        Args:
            inputs: In the order of the definition. None leaves out an optional one.
            outputs: In the order of the definition. The kernel writes into them.
            attributes: The operator's attributes, by name.

        Raises:
            TwinError: The host code refused the call, or the kernel broke a rule of the hardware.
        """
        call = Call(self.soc)
        call.set_auto_sync(self.auto_sync)
        call.add_tensors(((f"input {i}", x) for i, x in enumerate(inputs)), output=False)
        call.add_tensors(((f"output {i}", x) for i, x in enumerate(outputs)), output=True)
        for name, value in attributes.items():
            call.set_attribute(name, value)
        kernel, preamble = call.tile(self._hosts, self._type, self._architecture)
        if preamble not in self._kernels:
            path = self._folder / "op_kernel" / f"{kernel}.cpp"
            self._kernels[preamble] = self._compile_kernels(path, [kernel], preamble, wrapped=True)
        call.launch(self._kernels[preamble], kernel, self.checks)


class Kernels(_Program):
    """Compiles the `__global__` functions of one file, which need no host code.

    Args:
        path: The source file.
        soc: The chip, "a3" or "a5".
        include: Further folders with headers.
        defines: Macros for the compiler, with their values.
        checks: Whether the twin's slower checks run too.
        check_cpp: Whether the file is first checked against the C++ rules of the device compiler.
        auto_sync: Whether the kernel gets the synchronisation that `--cce-auto-sync` inserts.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        soc: str = "a3",
        include: Iterable[PathLike] = (),
        defines: Mapping[str, object] | None = None,
        checks: bool = True,
        check_cpp: bool = True,
        auto_sync: bool = False,
    ) -> None:
        super().__init__(soc, include, checks, check_cpp)
        self.auto_sync = auto_sync
        self._include += [f"-D{name}={value}" for name, value in (defines or {}).items()]
        path = Path(path).resolve()
        self._qualifiers = kernels_in(path.read_text())
        self.names: list[str] = list(self._qualifiers)
        types = "".join(
            f"TWIN_KERNEL_TYPE({name}, {x.type});\n" for name, x in self._qualifiers.items() if x.type
        )
        self._kernels = self._compile_kernels(path, self.names, types, wrapped=False)

    def launch(
        self,
        name: str,
        inputs: Mapping[str, Tensor | None],
        outputs: Mapping[str, Tensor | None],
        *,
        blocks: int = 1,
        workspace: int = 0,
        tiling: bytes = b"",
        tiling_key: int = 0,
        batch_schedule: bool = False,
    ) -> None:
        """Runs one kernel. It takes the inputs and the outputs, and may then take the workspace and tiling.

        Args:
            name: The kernel's function.
            inputs: Contiguous CPU tensors, in the kernel's order. Their names appear in the reports.
            outputs: The tensors that the kernel writes, in the same form.
            blocks: The block dimension, from 1 to 65535.
            workspace: The size in bytes of the memory that `GetUserWorkspace` gives.
            tiling: The bytes of the tiling struct.
            tiling_key: The value that `TILING_KEY_IS` tests.
            batch_schedule: Whether all cores start together, as after CANN's `SetScheduleMode(1)`.

        Raises:
            TwinError: The kernel broke a rule of the hardware.
        """
        if not (1 <= blocks <= 65535 and 0 <= workspace < 2**48):
            raise ValueError(
                f"expected 1 to 65535 blocks and a workspace's size, got {blocks} and {workspace}"
            )
        call = Call(self.soc)
        call.set_auto_sync(self.auto_sync)
        call.add_tensors(inputs.items(), output=False)
        call.add_tensors(outputs.items(), output=True)
        batch_schedule |= name in self._qualifiers and self._qualifiers[name].batch_schedule
        call.plan(blocks, workspace, tiling, tiling_key, batch_schedule)
        call.launch(self._kernels, name, self.checks)
