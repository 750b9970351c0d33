"""vllm-ascend's modules that refuse a tensor unless it is on an NPU. Here they ask for the CPU instead."""

import sys
from importlib.machinery import PathFinder, SourceFileLoader

MODULES = (
    "vllm_ascend.ops.kda_state_copy_plan",
    "vllm_ascend.ops.triton.dcp.dcp_a2a",
    "vllm_ascend.ops.triton.kda_state_copy_kernel",
    "vllm_ascend.patch.worker.patch_mamba_utils",
)


class _Loader(SourceFileLoader):
    def get_code(self, name):
        source = self.get_source(name).replace('.device.type != "npu"', '.device.type != "cpu"')
        return self.source_to_code(source, self.path)


class _Finder:
    def find_spec(self, name, path=None, target=None):
        if name not in MODULES:
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = _Loader(name, spec.origin)
        return spec


def install():
    sys.meta_path.insert(0, _Finder())
