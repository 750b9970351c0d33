import struct
from pathlib import Path

import pytest
import torch

from vllm_ascend_k3 import twin

HERE = Path(__file__).parent
FILL = """
#include "kernel_operator.h"
#include "value.h"
extern "C" __global__ __aicore__ void fill(GM_ADDR y, GM_ADDR workspace, GM_ADDR tiling) {
  GET_TILING_DATA_WITH_STRUCT(int32_t, step, tiling);
  AscendC::InitSocState();
  AscendC::GlobalTensor<int32_t> target;
  target.SetGlobalBuffer(reinterpret_cast<__gm__ int32_t*>(y) + 16 * AscendC::GetBlockIdx());
  for (int i = 0; i < 16; ++i) target.SetValue(i, kValue + step * AscendC::GetBlockIdx());
}
"""


@pytest.fixture(scope="module")
def scale():
    return twin.Operator(HERE / "scale", "Scale")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("offset", [{}, {"offset": 0.5}])
def test_a_folder_runs_for_each_dtype_and_tiling_key(scale, dtype, offset):
    x, y = torch.randn(3, 48).to(dtype), torch.empty(3, 48, dtype=dtype)
    scale([x], [y], factor=3, **offset)
    assert torch.equal(y, 3 * x + offset.get("offset", 0))


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ([torch.ones(1, 8)], {}, "attribute factor is required"),
        ([torch.ones(1, 8)], {"factor": 1, "bias": 1}, "no attribute bias"),
        ([torch.ones(1, 8)], {"factor": "two"}, "factor is not of its defined type"),
        ([torch.ones(1, 8)], {"factor": 1, "offset": -1}, "no branch for tiling key 3"),
        ([torch.ones(1, 8).half()], {"factor": 1}, "not defined for these dtypes"),
        ([torch.ones(0, 8)], {"factor": 1}, "on 0 blocks"),
        ([None], {"factor": 1}, "x is required"),
        ([], {"factor": 1}, "got 0 inputs where 1 are defined"),
    ],
)
def test_a_call_is_held_to_its_definition(scale, inputs, attributes, message):
    with pytest.raises(twin.TwinError, match=message):
        scale(inputs, [torch.empty(1, 8)], **attributes)


def test_bad_programs_and_tensors_are_named(scale, tmp_path):
    x = torch.ones(1, 8)
    with pytest.raises(ValueError, match="input 0: expected a contiguous"):
        scale([torch.ones(8, 8).T], [x], factor=1)
    with pytest.raises(twin.TwinError, match="not defined for ascend950"):
        twin.Operator(HERE / "scale", "Scale", soc="a5")([x], [x], factor=1)
    with pytest.raises(twin.TwinError, match="defines no operator Shift"):
        twin.Operator(HERE / "scale", "Shift")([x], [x])
    with pytest.raises(FileNotFoundError, match="has no op_host"):
        twin.Operator(tmp_path, "Scale")
    (tmp_path / "fill.cpp").write_text(FILL)
    with pytest.raises(twin.CompileError, match=r"fill.cpp:3.*value.h"):
        twin.Kernels(tmp_path / "fill.cpp")


def test_a_kernel_is_compiled_again_only_when_what_it_includes_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_K3_CACHE", str(tmp_path / "cache"))
    (folder := tmp_path / "a $b #c").mkdir()
    (folder / "fill.cpp").write_text(FILL)
    objects = []
    for value in (5, 7, 5):
        (folder / "value.h").write_text(f"constexpr int kValue = {value};")
        y = torch.empty(2, 16, dtype=torch.int32)
        twin.Kernels(folder / "fill.cpp").launch("fill", {}, {"y": y}, blocks=2, tiling=struct.pack("i", 10))
        assert y.tolist() == [[value] * 16, [value + 10] * 16]
        objects.append({path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*.o")})
    assert len(objects[0]) == 1 and len(objects[1]) == 2 and objects[2] == objects[1]
