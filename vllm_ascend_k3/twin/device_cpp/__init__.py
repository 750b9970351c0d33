"""Refuses the C++ that g++ takes and the device's compiler does not. See docs/source/device-cpp.md."""

import importlib.metadata
from collections.abc import Sequence
from pathlib import Path

from vllm_ascend_k3.twin import missing
from vllm_ascend_k3.twin.compiler import CompileError, cached
from vllm_ascend_k3.twin.installation import HEADERS

LIBCLANG = "libclang-ng"


def check(source: str, flags: Sequence[str], architecture: int, *, wrapped: bool) -> None:
    """Raises `CompileError`, with a line for each rule that the translation unit breaks.

    `flags` are its -I and -D options. `wrapped` says that CANN's wrapper calls the kernel, as in an operator.
    """
    try:
        version = importlib.metadata.version(LIBCLANG)
    except importlib.metadata.PackageNotFoundError:
        raise CompileError(
            f"clang is needed to check a kernel against the device's C++: pip install '{LIBCLANG}>=22,<23'"
        ) from None
    flags = (*flags, f"-D__NPU_ARCH__={architecture}", f"-I{HEADERS}")

    def read(passed: Path) -> list[str]:
        from vllm_ascend_k3.twin.device_cpp.kernel import errors_in

        errors, files = errors_in(source, flags, architecture, wrapped)
        # No list of files would show that a missing header has appeared, so errors are not kept.
        if errors:
            raise CompileError(missing.in_brief("\n".join(errors)))
        passed.touch()
        return files

    rules = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    cached((version, rules, source, flags, wrapped), ".passed", read)
