"""Compiles C++ against the twin's headers, and keeps each result under a hash of all that went into it."""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vllm_ascend_k3.envs import cache_folder
from vllm_ascend_k3.twin import missing
from vllm_ascend_k3.twin.installation import HEADERS, NOT_BUILT, RUNTIME

# Those of CMakeLists.txt. A report leaves out the lines that lie under twin/include.
_FLAGS = (
    *("-std=c++20", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-strict-aliasing"),
    f"-ffile-prefix-map={HEADERS}=twin/include",
)


class CompileError(RuntimeError):
    """A source does not compile, or it breaks a C++ rule of the device compiler. The message says where."""


def build_library(sources: Sequence[str], flags: Sequence[str]) -> Path:
    """A shared library of these translation units, each given as text."""
    # No rpath: the twin's library is open before this one is.
    return _build(sources, flags, ["-shared", "-Wl,--no-undefined"], ".so")


def build_executable(sources: Sequence[str], flags: Sequence[str]) -> Path:
    return _build(sources, flags, ["-pie", "-Xlinker", f"-rpath={RUNTIME.parent}"], "")


def including(path: Path) -> str:
    if re.search(r'["\n]', str(path)):
        raise ValueError(f"C++ cannot include a path with a quote or a newline: {str(path)!r}")
    return f'#include "{path}"\n'


def named_as(path: Path) -> str:
    """The line that makes the text after it count as this file's."""
    return including(path).replace("#include", "#line 1", 1).replace("\\", "\\\\")


def cached(command: object, suffix: str, make: Callable[[Path], list[str]]) -> Path:
    """The file that `make` writes, now or earlier. `make` returns the files that it read."""
    cache = _twin_cache()
    # The files that this command read last time tell, by their content, whether its result still holds.
    key = _digest(_version(), command)
    listing = cache / f"{key}.files"

    def result_for(files: list[str]) -> Path:
        return cache / f"{_digest(key, *(Path(file).read_bytes() for file in files))}{suffix}"

    with contextlib.suppress(FileNotFoundError):
        if (known := result_for(listing.read_text().splitlines())).exists():
            return known
    with _scratch(cache) as scratch:
        files = make(scratch / "result")
        (scratch / "listing").write_text("\n".join(files))
        result = (scratch / "result").replace(result_for(files))
        (scratch / "listing").replace(listing)
        return result


@functools.cache
def system_folders() -> list[str]:
    """Where the compiler finds the standard headers."""
    # Only the indented lines between the two headings are folders, in any language.
    listed = _run("-E", "-Wp,-v", "-x", "c++", "-").stderr.partition("<...>")[2]
    return [line.strip() for line in listed.splitlines() if line.startswith(" /")]


def _twin_cache() -> Path:
    if not (RUNTIME.exists() and HEADERS.is_dir()):
        raise CompileError(NOT_BUILT)
    (cache := cache_folder() / "twin").mkdir(exist_ok=True)
    return cache


def _build(sources: Sequence[str], flags: Sequence[str], link_flags: Sequence[str], suffix: str) -> Path:
    cache = _twin_cache()
    flags = (*_FLAGS, *flags, f"-I{HEADERS}")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(lambda source: _build_object(source, flags), sources))
    linked = cache / f"{_digest(RUNTIME, *objects)}{suffix}"
    if not linked.exists():
        with _scratch(cache) as scratch:
            _run(*link_flags, *objects, RUNTIME, "-o", scratch / "linked")
            (scratch / "linked").replace(linked)
    return linked


def _build_object(source: str, flags: Sequence[str]) -> Path:
    def compile_to(built: Path) -> list[str]:
        rule = built.with_name("rule")
        _run(*flags, "-MMD", "-MF", rule, "-MT", "x", "-c", "-x", "c++", "-", "-o", built, source=source)
        words = re.findall(r"(?:\\[ #]|\S)+", rule.read_text().replace("\\\n", " "))[1:]
        return [re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in words]

    return cached((source, flags), ".o", compile_to)


def _run(*arguments: str | Path, source: str = "") -> subprocess.CompletedProcess[str]:
    compiler = os.environ.get("CXX") or "g++"
    if shutil.which(compiler) is None:
        raise CompileError(f"{compiler} is needed to compile for the twin, and is not on PATH")
    done = subprocess.run([compiler, *arguments], input=source, capture_output=True, text=True, check=False)
    if done.returncode:
        raise CompileError(missing.in_brief(done.stderr))
    return done


@functools.cache
def _version() -> str:
    return _run("--version").stdout


@contextlib.contextmanager
def _scratch(cache: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        yield Path(folder)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
