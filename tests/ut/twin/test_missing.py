"""A part of AscendC that the twin lacks costs one line, and the manual lists the parts that it has."""

from pathlib import Path

import pytest

from docs import generate
from vllm_ascend_k3 import twin

pytestmark = pytest.mark.slow

KERNEL = """#include "kernel_operator.h"
using namespace AscendC;
__global__ __aicore__ void kernel(GM_ADDR x) {
  LocalTensor<float> a;
  AscendC::Sort32(a, a, a, 1);
  AscendC::Sort32(a, a, a, 2);
  AscendC::Reg::Squeeze(a, a);
  a.SetUserTag(1);
  MrgSort4Info info;
  Duplicate(a, a, 8);
  TQue<TPosition::VECIN, 0> queue;
}
"""


@pytest.mark.parametrize("check_cpp", [True, False], ids=["clang", "g++"])
def test_each_missing_name_gets_one_line(tmp_path, check_cpp):
    (path := tmp_path / "kernel.cpp").write_text(KERNEL)
    with pytest.raises(twin.CompileError) as caught:
        twin.Kernels(path, check_cpp=check_cpp)
    assert str(caught.value).splitlines() == [
        f"{path}:5: the twin does not have AscendC::Sort32",
        f"{path}:7: the twin does not have AscendC::Reg::Squeeze",
        f"{path}:8: the twin does not have AscendC::LocalTensor::SetUserTag",
        f"{path}:9: MrgSort4Info is not declared; if it is part of AscendC, the twin does not have it",
        f"{path}:10: the twin has no form of Duplicate that takes these arguments",
        f"{path}:11: the twin has no in-place queues",
    ]


def test_the_table_of_calls_is_current():
    page = (Path(generate.__file__).with_name("source") / "twin-calls.md").read_text()
    assert "`ReduceSum`" in page and page == generate.regenerated(page), "run `make docs`"
