"""What the Triton kernels share, on CUDA and triton-ascend. Tensors on the CPU go to Triton's interpreter.

This module loads without Triton. The kernels are imported only once it has found Triton.
"""

import functools
import importlib.util

DEVICES = ("cuda", "npu", "cpu")

_TARGETS = {"cuda": "nvidia", "npu": "ascend"}


@functools.cache
def unavailable_reason(device: str, operator: str | None = None) -> str | None:
    """Why this machine cannot run the kernels. It is the same for every operator."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    import triton

    if device == "cpu":
        if isinstance(triton.language.zeros, triton.JITFunction):
            return "the CPU needs Triton's interpreter: start the process with TRITON_INTERPRET=1"
    elif _TARGETS[device] not in triton.backends.backends:
        return f"the installed Triton has no {_TARGETS[device]} target"
    return None


def describe(device: str) -> str:
    return f"the Triton kernels {'in the interpreter' if device == 'cpu' else f'on the {device} device'}"
