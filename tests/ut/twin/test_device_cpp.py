"""The twin refuses the C++ that the device's compiler would. See docs/source/device-cpp.md."""

import functools
import importlib.metadata
import re
import shutil
from pathlib import Path

import pytest
import torch

from vllm_ascend_k3 import twin
from vllm_ascend_k3.ops import ascendc
from vllm_ascend_k3.twin import device_cpp
from vllm_ascend_k3.twin.compiler import including

HERE = Path(__file__).resolve().parent
FOLDER = HERE / "device_cpp"
CSRC = HERE.parents[2] / "csrc"
ARCHITECTURES = {"a3": 2201, "a5": 3510}
FILES = [("refused.cpp", "a3"), ("refused.cpp", "a5"), ("mistyped.cpp", "a5")]


def marked(file, soc):
    lines = enumerate((FOLDER / file).read_text().splitlines(), 1)
    marks = {line: re.search(r"\S +// ([\w ]+)(?:, (a\d))?$", text) for line, text in lines}
    return {(line, mark[1]) for line, mark in marks.items() if mark and mark[2] in (None, soc)}


def error_of(path, **options):
    with pytest.raises(twin.CompileError) as caught:
        twin.Kernels(path, **options)
    return str(caught.value)


@functools.cache
def reported(file, soc):
    text = error_of(FOLDER / file, soc=soc)
    firsts = [line.removeprefix(f"{FOLDER / file}:") for line in text.splitlines() if line[0] != " "]
    return {(int(line), rule) for line, rule, _ in (first.split(": ", 2) for first in firsts)}


@pytest.mark.parametrize(
    ("file", "soc", "rule"),
    sorted({(file, soc, rule) for file, soc in FILES for _, rule in marked(file, soc)}),
)
def test_each_line_that_breaks_a_rule_is_named(file, soc, rule):
    assert {mark for mark in marked(file, soc) if mark[1] == rule} <= reported(file, soc)


@pytest.mark.parametrize(("file", "soc"), FILES)
def test_no_other_line_is_named(file, soc):
    assert reported(file, soc) <= marked(file, soc)


@pytest.mark.long
@pytest.mark.parametrize(("file", "soc"), FILES)
def test_gcc_alone_takes_those_files(file, soc):
    assert twin.Kernels(FOLDER / file, soc=soc, check_cpp=False).names


def test_what_the_device_takes_compiles_and_runs():
    device_cpp.check(including(FOLDER / "accepted.cpp"), [], ARCHITECTURES["a5"], wrapped=True)
    y = torch.empty(8)
    kernels = twin.Kernels(FOLDER / "accepted.cpp", checks=False)
    kernels.launch("accepted", {"x": torch.tensor([9.0])}, {"y": y})
    assert y.tolist() == [10.25, 24, 5.5, 14, 29, 27, 18.5, 13]


@pytest.mark.parametrize(
    ("kernel", "soc"),
    [
        pytest.param(path, soc, id=f"{path.stem}-{soc}")
        for path in sorted(CSRC.glob("*/op_kernel/*.cpp"))
        for soc in ascendc.socs_of(path.parents[1].name)
    ],
)
def test_our_operators_keep_the_rules(kernel, soc):
    flags = [f"-I{CSRC}", "-DNO_OVERLAP_IN_MULTI_REPEAT"]
    device_cpp.check(including(kernel), flags, ARCHITECTURES[soc], wrapped=True)


def test_a_fault_deep_in_one_of_our_operators_is_traced_to_its_kernel(tmp_path):
    csrc = shutil.copytree(CSRC, tmp_path / "csrc", ignore=shutil.ignore_patterns("twin"))
    header, kernel = csrc / "common/chip.h", csrc / "kda_gate_cumsum/op_kernel/kda_gate_cumsum_k3.cpp"
    header.write_text(header.read_text().replace("return a < b ? a : b;", "return a < b + 0.5 ? a : b;"))
    first, *callers = error_of(kernel, include=[csrc]).splitlines()
    assert re.match(rf"{re.escape(str(header))}:\d+: double: ", first)
    assert callers[-1].startswith(f"  from {kernel}:")


@pytest.fixture(scope="module")
def scale_folder(tmp_path_factory):
    return shutil.copytree(HERE / "scale", tmp_path_factory.mktemp("operator") / "scale")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tiling) {", "tiling) { throw 1;", "exception"),
        ("tiling) {", "tiling) { try { } catch (...) { }", "exception"),
        # CANN's wrapper passes a GM_ADDR for each.
        ("GM_ADDR workspace", "uint8_t* workspace", "address space"),
    ],
)
def test_an_operator_is_checked_at_its_first_call(scale_folder, old, new, message):
    kernel, text = scale_folder / "op_kernel/scale.cpp", (HERE / "scale/op_kernel/scale.cpp").read_text()
    kernel.write_text(text.replace(old, new))
    line = 1 + text.count("\n", 0, text.index(old))
    scale = twin.Operator(scale_folder, "Scale")
    with pytest.raises(twin.CompileError, match=f"^{re.escape(str(kernel))}:{line}: {message}: "):
        scale([torch.ones(1, 8)], [torch.empty(1, 8)], factor=1)


def test_a_kernel_is_checked_again_only_when_what_it_includes_changes(tmp_path, monkeypatch):
    from vllm_ascend_k3.twin.device_cpp import kernel

    parses, errors_in = [], kernel.errors_in
    monkeypatch.setattr(kernel, "errors_in", lambda *arguments: parses.append(1) or errors_in(*arguments))
    (header := tmp_path / "número $1.h").write_text("using Number = float;")
    source = f'#include "kernel_operator.h"\n{including(header)}__aicore__ void F(Number x) {{ x *= x; }}'
    for _ in range(2):
        device_cpp.check(source, [], ARCHITECTURES["a3"], wrapped=False)
    assert len(parses) == 1
    header.write_text("using Number = double;")
    with pytest.raises(twin.CompileError, match=":3: double: "):
        device_cpp.check(source, [], ARCHITECTURES["a3"], wrapped=False)


@pytest.mark.long
def test_deep_nesting_is_followed_to_its_end(tmp_path):
    branches = " else ".join(f"if (x[0] == {i}) x[1] = 0;" for i in range(1200))
    body = f"{branches}\nelse x[1] = 0.5 * x[0]{' + x[1]' * 1200};"
    (tmp_path / "deep.cpp").write_text(f"__global__ __aicore__ void deep(GM_ADDR x) {{ {body} }}")
    assert error_of(tmp_path / "deep.cpp").startswith(f"{tmp_path / 'deep.cpp'}:2: double: ")


def test_without_clang_nothing_passes_unchecked(monkeypatch):
    def missing(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", missing)
    assert "pip install 'libclang-ng" in error_of(FOLDER / "accepted.cpp")
