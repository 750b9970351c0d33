"""The packages that come with an NPU. Every name in them exists, and none works until it is defined."""

import functools
import importlib.machinery
import re
import sys
from types import ModuleType

import torch
import yaml

from tests.support.ascend.environment import REAL_TORCH_NPU
from tests.support.ascend.npu.graph import as_one_call

PACKAGES = (
    "torch_npu",
    "fla_npu",
    "acl",
    "cann_ops_nn",
    "cann_ops_transformer",
    "npugraph_ex",
    "triton.language.extra.cann",
    "vllm_ascend.vllm_ascend_C",
)
# By full name, such as `torch_npu.npu_rms_norm`. A test may add one with `monkeypatch.setitem`.
DEFINITIONS = {}


def define(*names):
    def register(function):
        for name in names:
            DEFINITIONS.setdefault(name, function)
        return function

    return register


def _load_definitions():
    """Only at the first call, when torch has been imported."""
    from tests.support.ascend.npu import attention, collectives, kda, operators, sparse_attention  # noqa: F401


@functools.cache
def schemas():
    """The real torch_npu's operators, each with its overloads."""
    text = (REAL_TORCH_NPU / "csrc/aten/npu_native_functions_by_codegen.yaml").read_text()
    found = {}
    for entry in yaml.load(text, yaml.CSafeLoader)["custom"]:
        found.setdefault(re.match(r"\w+", entry["func"])[0], []).append(entry["func"])
    return found


@functools.cache
def _real_operator(name):
    """An operator with the real schemas, so that torch's own parser judges a call."""
    library = torch.library.Library("real_torch_npu", "FRAGMENT")
    for schema in schemas()[name]:
        library.define(schema)
    return library, getattr(torch.ops.real_torch_npu, name)


def check_call(name, args, kwargs):
    """Raises RuntimeError unless the real `torch_npu.<name>` takes these arguments."""
    torch._C._jit_resolve_packet(_real_operator(name)[1]._qualified_op_name, *args, **kwargs)


class StandIn(ModuleType):
    """A module, or a function in one."""

    def __init__(self, name):
        super().__init__(name)
        self.__path__ = []

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, child := StandIn(f"{self.__name__}.{name}"))
        return child

    def __call__(self, *args, **kwargs):
        _load_definitions()
        if self.__name__ not in DEFINITIONS:
            raise NotImplementedError(f"{self.__name__} has no definition on the mocked NPU")
        package, _, name = self.__name__.partition(".")
        if package == "torch_npu" and name in schemas():
            check_call(name, args, kwargs)
        return as_one_call(DEFINITIONS[self.__name__])(*args, **kwargs)


class _Importer:
    def find_spec(self, name, path=None, target=None):
        if any(f"{name}.".startswith(f"{package}.") for package in PACKAGES):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return StandIn(spec.name)

    def exec_module(self, module):
        pass


def install():
    sys.meta_path.insert(0, _Importer())
    torch_npu = importlib.import_module("torch_npu")
    torch_npu.__version__ = "2.13.0"
    # Its own dtypes are numbers: 256 more than ACL's.
    torch_npu.hifloat8, torch_npu.float8_e8m0fnu, torch_npu.float4_e2m1fn_x2 = 290, 293, 296
    torch_npu.Format.ND = 2
    # vllm-ascend's own C++ operators, and torch_npu's under their other name.
    torch.ops._C_ascend = StandIn("_C_ascend")
    for name in ("device_print", "device_print_tensor"):  # Torch is told of these two by name.
        getattr(torch.ops._C_ascend, name).default = f"_C_ascend::{name}"
    torch.ops.npu = torch_npu
    # An Ascend host has none of these builds for CUDA.
    sys.modules.update(dict.fromkeys(("vllm.cumem_allocator", "flashinfer", "tilelang")))
