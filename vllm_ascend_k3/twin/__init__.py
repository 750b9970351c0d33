"""Runs any AscendC source on the CPU twin of an A3 or an A5. See docs/source/twin.md."""

from vllm_ascend_k3.twin.compiler import CompileError
from vllm_ascend_k3.twin.executables import Program
from vllm_ascend_k3.twin.programs import Kernels, Operator
from vllm_ascend_k3.twin.runtime import TwinError

__all__ = ["CompileError", "Kernels", "Operator", "Program", "TwinError"]
