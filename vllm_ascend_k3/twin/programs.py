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
# What the vendor's compiler defines for each kind of core.
_CORE_MACROS = {
    "AIV": ("__DAV_VEC__", "__DAV_C{}_VEC__"),
    "AIC": ("__DAV_CUBE__", "__DAV_C{}_CUBE__"),
}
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
        self._flags: tuple[str, ...] = KERNEL_FLAGS
        self._architecture = _ARCHITECTURES[soc]
        self._include = [f"-I{Path(folder).resolve()}" for folder in include]

    def _compile_kernels(
        self, path: Path, names: Iterable[str], preamble: str, *, wrapped: bool, ending: str = ""
    ) -> int:
        source = preamble + '#include "kernel_operator.h"\n' + including(path)
        if self._check_cpp:
            device_cpp.check(source, self._include, self._architecture, wrapped=wrapped)
        source += "".join(f"TWIN_KERNEL({name});\n" for name in names) + ending
        flags = (*self._flags, "-fno-exceptions", f"-D__NPU_ARCH__={self._architecture}", *self._include)
        return open_package(build_library([source], flags))


class Operator(_Program):
    """Runs an operator from its source folder: its shape inference, its tiling and its kernel.

    No aclnn code is needed. The kernel is compiled at the first call with each tiling key and set of dtypes.

    Args:
        folder: It has CANN's layout, with `op_host/*.cpp` and `op_kernel/<type in snake case>.cpp`.
        operator_type: The name in the operator's `OP_ADD`.
        soc: The chip, "a3" or "a5".
        include: Further folders with headers.
        sources: Host source files that lie outside `folder`.
        defines: Macros for the compiler, with their values.
        split_cores: Whether the kernel is compiled once for each kind of core, as on a device. It must be,
            if it uses `g_coreType` as a constant or tests a macro such as `__DAV_CUBE__`.
        flags: Further options for g++ when it compiles the kernel.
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
        defines: Mapping[str, object] | None = None,
        split_cores: bool = False,
        flags: Iterable[str] = (),
        checks: bool = True,
        check_cpp: bool = True,
        auto_sync: bool = False,
    ) -> None:
        self._folder, self._type = Path(folder).resolve(), operator_type
        super().__init__(soc, include, checks, check_cpp)
        self.auto_sync = auto_sync
        self._include += [f"-D{name}={value}" for name, value in (defines or {}).items()]
        self._flags += tuple(flags)
        self._cores = [self._macros_of(core) for core in _CORE_MACROS] if split_cores else [""]
        hosts = [path for path in sorted(self._folder.glob("op_host/*.cpp")) if path.name[:6] != "aclnn_"]
        if not hosts:
            raise FileNotFoundError(f"{self._folder} has no op_host/*.cpp")
        hosts += [Path(path).resolve() for path in sources]
        # CANN's templates let host code include the kernel's tiling struct by its bare name.
        flags = (*self._include, f"-iquote{self._folder / 'op_kernel'}")
        self._hosts = open_package(build_library([including(path) for path in hosts], flags))
        self._kernels: dict[str, list[int]] = {}

    def _macros_of(self, core: str) -> str:
        names = [name.format(310 if self._architecture == 3510 else 220) for name in _CORE_MACROS[core]]
        return f"#define TWIN_CORE_TYPE {core}\n" + "".join(f"#define {name} 1\n" for name in names)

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
        kernel, file, preamble = call.tile(self._hosts, self._type, self._architecture)
        if preamble not in self._kernels:
            path = self._folder / "op_kernel" / f"{file}.cpp"
            # CANN generates no tiling struct for a kernel that registers one.
            own = "#define TWIN_OWN_TILING\n" * (b"REGISTER_TILING_DEFAULT" in path.read_bytes())
            self._kernels[preamble] = [
                self._compile_kernels(path, [kernel], core + own + preamble, wrapped=True)
                for core in self._cores
            ]
        kernels, *for_cubes = self._kernels[preamble]
        if for_cubes:
            call.use_on_cube_cores(*for_cubes)
        call.launch(kernels, kernel, self.checks)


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
        self._kernels = self._compile_kernels(path, self.names, "", wrapped=False, ending=types)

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
