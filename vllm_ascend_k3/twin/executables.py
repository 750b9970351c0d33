"""A whole AscendC program, with its `main` and its launches, as the vendor's examples are written."""

import re
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path

from vllm_ascend_k3.twin import sources
from vllm_ascend_k3.twin.compiler import CompileError, build_executable, named_as
from vllm_ascend_k3.twin.programs import KERNEL_FLAGS, PathLike, architecture_of
from vllm_ascend_k3.twin.reports import with_source_lines
from vllm_ascend_k3.twin.runtime import TwinError

# csrc/twin/src/program.cpp marks each line of a report so.
_REPORT = re.compile(r"\[twin\] (.*\n)")


class Program:
    """Compiles a program that allocates with `aclrtMalloc`, and launches its kernels with `<<<>>>`.

    Args:
        paths: Its source files. Those that end in `.asc` are AscendC, and the others plain C++.
        soc: The chip, "a3" or "a5".
        include: Further folders with headers.
        defines: Macros for the compiler, with their values.
        checks: Whether the twin's slower checks run too.
        auto_sync: Whether the kernels get the synchronisation that the vendor's compiler inserts by default.

    Attributes:
        executable: The compiled program. It writes the twin's reports to its standard error.
    """

    def __init__(
        self,
        *paths: PathLike,
        soc: str = "a3",
        include: Iterable[PathLike] = (),
        defines: Mapping[str, object] | None = None,
        checks: bool = True,
        auto_sync: bool = True,
    ) -> None:
        if not paths:
            raise ValueError("paths: expected at least one source file")
        files = [Path(path).resolve() for path in paths]
        flags = [*KERNEL_FLAGS, f"-D__NPU_ARCH__={architecture_of(soc)}"]
        flags += (f"-iquote{folder}" for folder in dict.fromkeys(file.parent for file in files))
        flags += (f"-I{Path(folder).resolve()}" for folder in include)
        flags += (f"-D{name}={value}" for name, value in (defines or {}).items())
        self.executable: Path = build_executable([_plain(file, checks, auto_sync) for file in files], flags)

    def run(self, *arguments: str, cwd: PathLike | None = None) -> subprocess.CompletedProcess[str]:
        """Runs the program to its end, and returns its exit status and what it printed.

        Raises:
            TwinError: A kernel broke a rule of the hardware.
        """
        command = [str(self.executable), *arguments]
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, errors="replace", check=False)
        if reports := "".join(_REPORT.findall(done.stderr)):
            raise TwinError(with_source_lines(reports.rstrip()))
        return done


def _plain(path: Path, checks: bool, auto_sync: bool) -> str:
    text = path.read_text(errors="replace")
    if path.suffix != ".asc":
        return named_as(path) + text
    kernels = sources.kernels_in(sources.with_local_headers(path))
    try:
        text = sources.with_plain_launches(text, kernels, checks=checks, auto_sync=auto_sync)
    except CompileError as error:
        raise CompileError(f"{path}, {error}") from None
    return '#include "kernel_operator.h"\n#include "twin/program.h"\n' + named_as(path) + text
