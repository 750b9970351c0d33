"""Our calls into the device's libraries, against the real torch_npu wheel and vllm-ascend's binary."""

import ast
import inspect
import re
import subprocess
from types import SimpleNamespace

import pytest
import torch

from tests.support.ascend.environment import REAL_TORCH_NPU, ROOT, SITE
from tests.support.ascend.npu import libraries
from vllm_ascend_k3.ops.ascendc import aclnn

pytestmark = pytest.mark.chips("a3")  # None of this depends on the chip.
HEADERS = REAL_TORCH_NPU / "include"
OP_API = HEADERS / "third_party/op-plugin/op_plugin/utils/op_api_common_base.h"
EXECUTOR = HEADERS / "torch_npu/csrc/framework/interface/AclOpCompileInterface.h"


def torch_npu_names(source):
    """The operators that a module takes from torch_npu, by any of the usual spellings."""
    nodes = list(ast.walk(ast.parse(source)))
    owners = {
        "torch_npu",
        "torch.ops.npu",
        "import_module('torch_npu')",
        "importlib.import_module('torch_npu')",
    }
    owners |= {x.asname for x in nodes if isinstance(x, ast.alias) and x.name == "torch_npu"}
    names = {x.attr for x in nodes if isinstance(x, ast.Attribute) and ast.unparse(x.value) in owners}
    imports = (x for x in nodes if isinstance(x, ast.ImportFrom) and x.module == "torch_npu")
    return (names | {alias.name for x in imports for alias in x.names}) - {"npu"}


@pytest.mark.parametrize(
    "source",
    [
        "torch_npu.npu_made_up(x)",
        "torch.ops.npu.npu_made_up(x)",
        "from torch_npu import npu_made_up as call",
        "import torch_npu as vendor; vendor.npu_made_up(x)",
        'importlib.import_module("torch_npu").npu_made_up(x)',
    ],
)
def test_an_operator_is_found_however_it_is_spelt(source):
    assert torch_npu_names(source) == {"npu_made_up"}


def test_each_torch_npu_operator_that_we_name_has_a_real_schema(chip):
    """The mock makes up any name. A new one needs a test here that calls it, against its schema."""
    sources = (path.read_text() for path in (ROOT / "vllm_ascend_k3").rglob("*.py"))
    named = set().union(*map(torch_npu_names, sources))
    timed_by_selftest = {"npu_mla_prolog_v3", "npu_moe_gating_top_k", "npu_fused_infer_attention_score_v2"}
    timed_by_selftest |= {"npu_rms_norm", "npu_grouped_matmul"}
    in_layers = {"npu_dynamic_quant", "npu_format_cast", "get_npu_format", "npu_quant_matmul"}
    assert named == in_layers | timed_by_selftest
    assert named <= libraries.schemas().keys()


def test_a_weight_in_a_hidden_format_is_cast_back(ascend_platform, monkeypatch):
    from vllm_ascend.quantization.methods.w8a8.w8a8_dynamic import AscendW8A8DynamicLinearMethod

    from vllm_ascend_k3.platforms.ascend import mla

    weight = torch.arange(6, dtype=torch.int8).view(2, 3)
    monkeypatch.setattr(mla, "is_internal_npu_format", lambda tensor: True)
    undo = {2: lambda x: x.flip(0)}  # 2 is ND.
    monkeypatch.setitem(libraries.DEFINITIONS, "torch_npu.npu_format_cast", lambda x, form: undo[form](x))
    int8 = object.__new__(AscendW8A8DynamicLinearMethod)
    assert torch.equal(mla._as_loaded(SimpleNamespace(weight=weight.flip(0), quant_method=int8)), weight.T)


def test_our_attention_residual_takes_the_arguments_of_its_operator(ascend_platform):
    from vllm_ascend_k3.platforms.ascend.residual import attn_res_fwd

    binary = next(SITE.glob("vllm_ascend/vllm_ascend_C*.so")).read_bytes()
    schema = torch._C.parse_schema(re.search(rb"attn_res_fwd\(Tensor[^\0]+", binary)[0].decode())
    theirs = [argument.name for argument in schema.arguments if argument.name != "mix"]  # K3 never passes it.
    assert list(inspect.signature(attn_res_fwd).parameters) == theirs


def test_each_acl_prototype_and_constant_matches_the_vendors(chip):
    """The twin declares them as the launcher, which looks each one up by name, expects to find them."""
    launcher = (ROOT / "csrc/launcher/library.h").read_text()
    ours = (ROOT / "csrc/twin/include/aclnn/acl_meta.h").read_text()
    ours += (ROOT / "csrc/twin/include/acl/acl.h").read_text()
    theirs = {"aclGetRecentErrMsg": "decltype(&aclGetRecentErrMsg)"}
    theirs["aclDestroyAclOpExecutor"] = "decltype(&AclDestroyAclOpExecutor)"
    lines = ['#include "acl/acl.h"', "#include <type_traits>", "struct aclTensor; struct aclIntArray;"]
    lines += ["struct aclOpExecutor; using aclnnStatus = int32_t;"]
    lines += re.findall(r"aclError AclDestroyAclOpExecutor\(.*?\);", EXECUTOR.read_text())

    names = re.findall(r'Find\(\w+, "(\w+)"\)', launcher)
    assert len(names) >= 6
    for name in names:
        if name not in theirs:
            lines.append(re.search(rf"typedef [^;]*\(\*_{name}\)[^;]*;", OP_API.read_text())[0])
        prototype = re.search(rf"(?:const )?\w+\*? {name}\([^;]*;", ours)[0]
        lines.append(f"namespace ours {{ {prototype} }}")
        lines.append(
            f"static_assert(std::is_same_v<decltype(&ours::{name}), {theirs.get(name, '_' + name)}>);"
        )

    spelt = {"float32": "float", "bfloat16": "bf16", "float8_e8m0fnu": "float8_e8m0"}
    for dtype, value in aclnn._ACL_DTYPES.items():
        name = str(dtype).removeprefix("torch.")
        lines.append(f"static_assert(ACL_{spelt.get(name, name).upper()} == {value});")
    lines.append(f"static_assert({re.search(r'ACL_FORMAT_ND = [0-9]+', ours)[0].replace('=', '==')});")

    command = ["g++", "-std=c++17", "-fsyntax-only", f"-I{HEADERS}", "-xc++", "-"]
    compiled = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr
