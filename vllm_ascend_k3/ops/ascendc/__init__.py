"""What the AscendC launches share. Tensors on the CPU go to the twin."""

import functools

from vllm_ascend_k3.ops import policy
from vllm_ascend_k3.ops.ascendc import npu, twin
from vllm_ascend_k3.twin.installation import NOT_BUILT

DEVICES = ("npu", "cpu")


def unavailable_reason(device: str, operator: str | None = None) -> str | None:
    """Why this machine cannot run the kernels, or that of `operator`, whatever the sizes."""
    if device == "npu" and npu.unavailable_reason():
        return npu.unavailable_reason()
    if device == "cpu" and not twin.is_built(twin.soc()):
        return NOT_BUILT
    if operator and (feature := _a5_feature(operator)) and (npu if device == "npu" else twin).soc() != "a5":
        return f"{feature} needs an A5, and this is an {npu.chip() if device == 'npu' else 'A3'}"
    return None


def socs_of(operator: str) -> tuple[str, ...]:
    """The chips that it has a kernel for."""
    if "ascendc" not in policy.backends_of(operator):
        return ()
    return ("a5",) if _a5_feature(operator) else twin.SOCS


@functools.cache
def _a5_feature(operator: str) -> str | None:
    return getattr(policy.backend_module(operator, "ascendc"), "A5_ONLY", {}).get(operator)


def describe(device: str) -> str:
    if device == "npu":
        return f"the AscendC kernels on an {npu.chip()}"
    return f"the AscendC kernels on the CPU twin of an {twin.soc().upper()}, not on an NPU"
