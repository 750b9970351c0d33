"""Whole programs, with their own `main` and launches."""

from pathlib import Path

import pytest

from vllm_ascend_k3 import twin

pytestmark = pytest.mark.slow

PATH = Path(__file__).resolve().with_name("program.asc")


@pytest.fixture(scope="module")
def program():
    return twin.Program(PATH)


def test_a_program_runs_its_kernels_on_the_cores_that_their_qualifiers_name(program):
    done = program.run()
    *greetings, result = done.stdout.splitlines()
    assert sorted(greetings) == [
        f"[{core}] hello" for core in ("AIC Block 1/2", "AIV Block 2/4", "AIV Block 3/4")
    ]
    assert (result, done.returncode) == ("2 126", 7)


def test_a_report_has_the_lines_of_the_source(program):
    line = 1 + PATH.read_text().partition("// The race.")[0].count("\n")
    with pytest.raises(twin.TwinError) as caught:
        program.run("race")
    assert caught.value.reports[0].startswith("missing event MTE2_V")
    assert f"read by Muls on vector core 0 at {PATH}:{line}\n" in caught.value.reports[0] + "\n"


@pytest.mark.parametrize(
    ("word", "report"),
    [
        ("overrun", "out of bounds: the 256 bytes of aclrtMemcpy lie in no memory from aclrtMalloc"),
        ("no cores", "scale is launched on 0 blocks, outside 1 to 65535"),
    ],
)
def test_the_hosts_mistakes_are_reported(program, word, report):
    with pytest.raises(twin.TwinError) as caught:
        program.run(word)
    assert caught.value.reports == [report]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("int main() {\n  absent<<<1>>>();\n}", r"bad.asc, line 2: .* declares a kernel absent"),
        ("__global__ __mix__(2, 1) void wide() {}", r"wide: got __mix__\(2,1\), expected one of 1,0; "),
    ],
)
def test_a_launch_needs_a_kernel_that_a_chip_can_run(tmp_path, text, message):
    (path := tmp_path / "bad.asc").write_text(text)
    with pytest.raises(twin.CompileError, match=message):
        twin.Program(path)
