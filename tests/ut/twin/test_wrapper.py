"""What the code that CANN generates around a kernel asks of the kernel and its tiling."""

import pytest
import torch

from vllm_ascend_k3 import twin

HOST = """
#include "register/op_def_registry.h"
static ge::graphStatus Tile(gert::TilingContext* context) {
  context->GetWorkspaceSizes(1)[0] = *context->GetAttrs()->GetInt(0);
  return context->SetBlockDim(1);
}
namespace ops {
struct Mixed : OpDef {
  explicit Mixed(const char* name) : OpDef(name) {
    Input("x").DataType({ge::DT_FLOAT});
    Attr("workspace").Int();
    AICore().SetTiling(Tile).AddConfig("ascend910_93").AddConfig("ascend950");
  }
};
OP_ADD(Mixed);
}
"""
KERNEL = """
#include "lib/matmul_intf.h"
extern "C" __global__ __aicore__ void mixed(GM_ADDR x, GM_ADDR workspace, GM_ADDR tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
}
"""
KEYED = """#include "kernel_operator.h"
constexpr int kOne = 1;
__global__ __aicore__ void keyed(GM_ADDR x) {
  if (TILING_KEY_IS(KEY)) return;
}
"""


@pytest.mark.parametrize(
    ("soc", "least", "message"), [("a3", 16 << 20, r"GetLibApiWorkSpaceSize\(\)"), ("a5", 1, "more than 0")]
)
def test_a_mixed_kernel_needs_a_workspace(tmp_path, soc, least, message):
    for folder, text in (("op_host", HOST), ("op_kernel", KERNEL)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "mixed.cpp").write_text(text)
    mixed = twin.Operator(tmp_path, "Mixed", soc=soc)
    with pytest.raises(twin.TwinError, match=f"must ask for a workspace of {message}"):
        mixed([torch.ones(1)], [], workspace=least - 1)
    mixed([torch.ones(1)], [], workspace=least)


def test_a_tiling_key_must_be_a_number_once_macros_are_expanded(tmp_path):
    (path := tmp_path / "keyed.cpp").write_text(KEYED)
    with pytest.raises(twin.CompileError, match=r"(?s)(?=.*keyed.cpp:4).*TILING_KEY_IS takes a number"):
        twin.Kernels(path, defines={"KEY": "kOne"})
    twin.Kernels(path, defines={"KEY": 1}).launch("keyed", {"x": torch.ones(1)}, {}, tiling_key=1)
