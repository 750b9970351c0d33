"""A real NPU: whether the installed operators can run on it, and their launcher."""

import functools
import importlib
import importlib.metadata
import re
from collections.abc import Callable

import torch

from vllm_ascend_k3 import build_info, npu_package
from vllm_ascend_k3.ops.errors import NotLaunchedError

# How the chips' names begin, and the folders of their kernels.
_SOCS = {"Ascend910_93": "a3", "Ascend950": "a5"}
_UNITS = {"a3": "ascend910_93", "a5": "ascend950"}
_LAUNCHER = "vllm_ascend_k3._npu._launcher"


def chip() -> str:
    return torch.get_device_module("npu").get_device_name()


def soc() -> str | None:
    """The chip as the build names it, or None if it is neither an A3 nor an A5."""
    name = chip()
    return next((soc for start, soc in _SOCS.items() if name.startswith(start)), None)


@functools.cache
def unavailable_reason() -> str:
    if not npu_package.LIBRARY.exists():
        return "its operators are not built for an NPU, which build_aclnn.sh does"
    name, target = chip(), soc()
    if target is None:
        return f"its operators are for A3 and A5, and this is an {name}"
    try:
        failures = build_info.failures(target)
    except ValueError as error:
        return str(error)
    if not (npu_package.VENDOR_FOLDER / "op_impl/ai_core/tbe/kernel" / _UNITS[target]).is_dir():
        if failures:
            return f"none of its operators compiled for this {name}: `vllm-ascend-k3 doctor` says why"
        return f"its operators are not built for this {name}: run build_aclnn.sh again"
    record = npu_package.FOLDER / "torch_npu.version"
    installed = importlib.metadata.version("torch_npu")
    if not record.exists() or record.read_text().strip() != installed:
        return f"its launcher is not built for torch_npu {installed}: run build_aclnn.sh again"
    if not npu_package.is_on_path():
        return (
            f"its operators are not on {npu_package.PATH_VARIABLE}:"
            " import vllm_ascend_k3 before the first use of the NPU"
        )
    return ""


@functools.cache
def not_built_reason(operator: str) -> str:
    """Why the package lacks this operator, such as `chunk_kda_fwd`, or "", if it is otherwise available."""
    message = build_info.failures(soc() or "").get(operator)
    if message is None:
        return ""
    first_line = message.partition("\n")[0][:300]
    return f"{operator} is not built, since it did not compile for this {chip()} ({first_line})"


@functools.cache
def bind(operator_type: str) -> Callable[..., None]:
    """Raises NotLaunchedError if the operator is not built, or if a library does not load."""
    operator = re.sub(r"(?<!^)(?=[A-Z])", "_", operator_type.removesuffix("K3")).lower()
    # The library may well have its functions, for the other chip.
    if reason := not_built_reason(operator):
        raise NotLaunchedError(reason)
    try:
        return importlib.import_module(_LAUNCHER).bind(str(npu_package.LIBRARY), operator_type)
    except (ImportError, RuntimeError) as error:
        raise NotLaunchedError(f"{operator} cannot be loaded ({error}): run build_aclnn.sh again") from error
