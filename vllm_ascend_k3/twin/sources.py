"""The parts of AscendC's syntax that g++ cannot read: a kernel's qualifiers, and launches with `<<<>>>`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from vllm_ascend_k3.twin.compiler import CompileError

_NOT_CODE = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL)
_QUALIFIER = r"\b__\w+__(?:\s*\([^()]*\))?\s*"
_KERNEL = re.compile(rf"((?:{_QUALIFIER})*\b__global__\b[^;{{}}]*?)\bvoid\s+(\w+)\s*\(")
_MIXES = {"1,0": "MIX_AIC_1_0", "0,1": "MIX_AIV_1_0", "1,1": "MIX_AIC_1_1", "1,2": "MIX_AIC_1_2"}


class Qualifiers(NamedTuple):
    # One of the KERNEL_TYPE_ constants, if the qualifiers name one.
    type: str | None = None
    batch_schedule: bool = False


def kernels_in(text: str) -> dict[str, Qualifiers]:
    """The `__global__` functions that the text declares."""
    return {name: _read(name, before) for before, name in _KERNEL.findall(_code(text))}


def with_local_headers(path: Path) -> str:
    """The file's text, and that of the headers beside it that it includes."""
    texts: dict[Path, str] = {}
    pending = [path]
    while pending:
        if (file := pending.pop().resolve()) not in texts and (file.is_file() or not texts):
            texts[file] = file.read_text(errors="replace")
            pending += (file.parent / name for name in re.findall(r'#\s*include\s*"(.+)"', texts[file]))
    return "\n".join(texts.values())


def with_plain_launches(
    text: str, kernels: Mapping[str, Qualifiers], *, checks: bool, auto_sync: bool
) -> str:
    """Turns each `kernel<<<...>>>` into a `twin::Launcher`. All else keeps its line."""
    code, done = _code(text), 0
    parts: list[str] = []
    for launch in re.finditer(r"<<<(.*?)>>>(?=\s*\()", code, re.DOTALL):
        start, name = _callee(code, launch.start())
        if name not in kernels:
            line = 1 + code.count("\n", 0, launch.start())
            raise CompileError(
                f"line {line}: neither this file nor a header beside it declares a kernel {name}"
            )
        type_, batch_schedule = kernels[name]
        switches = ", ".join(str(on).lower() for on in (batch_schedule, checks, auto_sync))
        parts += (
            text[done:start],
            f'twin::Launcher({{"{name}", {type_ or "KERNEL_TYPE_AIV_ONLY"}, {switches}, __NPU_ARCH__, ',
            f"&twin::Declarations()}}, [&](auto... twinArguments) {{ {text[start : launch.start()]}",
            f"(twinArguments...); }}, {text[launch.start(1) : launch.end(1)]})",
        )
        done = launch.end()
    return "".join(parts) + text[done:]


def _code(text: str) -> str:
    """With spaces in place of comments and literals."""
    return _NOT_CODE.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), text)


def _read(name: str, qualifiers: str) -> Qualifiers:
    qualifiers = "".join(qualifiers.split())
    type_ = "AIC_ONLY" if "__cube__" in qualifiers else "AIV_ONLY" if "__vector__" in qualifiers else None
    if mix := re.search(r"__mix__\((.*?)\)", qualifiers):
        if mix[1] not in _MIXES:
            raise CompileError(f"{name}: got __mix__({mix[1]}), expected one of {'; '.join(_MIXES)}")
        type_ = _MIXES[mix[1]]
    return Qualifiers(type_ and f"KERNEL_TYPE_{type_}", "__schedmode__(1)" in qualifiers)


def _callee(code: str, end: int) -> tuple[int, str]:
    """Where `space::name<arguments>` starts, which ends at `end`, and the name."""
    end = len(code[:end].rstrip())
    depth = parentheses = 0
    while end and (depth or code[end - 1] == ">"):
        end -= 1
        parentheses += {")": 1, "(": -1}.get(code[end], 0)
        depth += 0 if parentheses else {">": 1, "<": -1}.get(code[end], 0)
    before = code[:end].rstrip()
    # Backwards, since a search would try every word of the file.
    found = re.match(r"(\w*)(?:::\w*)*", before[::-1])
    assert found is not None
    return len(before) - found.end(), found[1][::-1]
