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
    for soc, feature in _only_on(operator).items() if operator else ():
        if (npu if device == "npu" else twin).soc() != soc:
            chip = npu.chip() if device == "npu" else twin.soc().upper()
            return f"{feature} needs an {soc.upper()}, and this is an {chip}"
    return None


def socs_of(operator: str) -> tuple[str, ...]:
    """The chips that it has a kernel for."""
    if "ascendc" not in policy.backends_of(operator):
        return ()
    return tuple(_only_on(operator)) or twin.SOCS


@functools.cache
def _only_on(operator: str) -> dict[str, str]:
    """If only one chip runs it: that chip, and what the other one lacks."""
    module = policy.backend_module(operator, "ascendc")
    features = {soc: getattr(module, f"{soc.upper()}_ONLY", {}).get(operator) for soc in twin.SOCS}
    return {soc: feature for soc, feature in features.items() if feature}


def describe(device: str) -> str:
    if device == "npu":
        return f"the AscendC kernels on an {npu.chip()}"
    return f"the AscendC kernels on the CPU twin of an {twin.soc().upper()}, not on an NPU"
