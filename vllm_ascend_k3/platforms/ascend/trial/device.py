"""The trial's work on the device. It runs in a process of its own, which may crash or hang."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from vllm_ascend_k3 import envs, npu_package
from vllm_ascend_k3.ops import dispatch, policy
from vllm_ascend_k3.platforms.ascend.trial import cases
from vllm_ascend_k3.platforms.ascend.trial.run import TrialResult

# Relative L2 of the worst row. On the twin, rounding gives about 1% in the chunk kernel, and less elsewhere.
TOLERANCE = 0.03


def open_device(device: str, timeout: float) -> None:
    npu = torch.get_device_module("npu") if device.startswith("npu") else None
    if npu:
        npu_package.add_to_path()
        npu.set_device(device)
    torch.ones(1, device=device).cpu()
    if npu:
        # So the runtime ends a kernel that hangs, and frees its cores. The first use of a stream resets this.
        npu.set_op_timeout_ms(int(500 * timeout))


def check_operator(operator: str, sizes: dict[str, Any], device: str) -> TrialResult:
    """Of the operator's first backend. Calls of sizes that it does not take are left out."""
    backend = policy.ranking(operator, torch.empty(0, device=device).device.type).backends[0]
    errors, reason = [], "no layer of this model calls it"
    torch.manual_seed(0)
    for function, arguments in cases.CALLS[operator](**sizes):
        try:
            got = _call(function, arguments, f"{operator}={backend}", device)
        except dispatch.NoBackendError as failure:
            reason = failure.reasons[backend]
            if backend in failure.tried:
                return TrialResult("unavailable", backend, reason)
            continue
        want = _call(function, arguments, f"{operator}=torch", "cpu")
        errors += [_error(*pair) for pair in zip(got, want, strict=True)]
    if not errors:
        return TrialResult("unsupported", backend, reason)
    if (error := max(errors)) > TOLERANCE:
        return TrialResult("failed", backend, f"its result is off by {error:.0%} on the {backend} backend")
    return TrialResult("passed", backend)


def _call(
    function: Callable[..., object], arguments: dict[str, Any], backend: str, device: str
) -> list[Tensor]:
    """The results, and all the memory behind the arguments, so that a stray write shows too."""
    copies: dict[int, Tensor] = {}

    def place(view: Tensor) -> Tensor:
        base = view if view._base is None else view._base
        if id(base) not in copies:
            copies[id(base)] = base.to(device, copy=True)
        return copies[id(base)].as_strided(view.shape, view.stride(), view.storage_offset())

    with envs.overridden({envs.BACKEND: backend}):
        results = function(**tree_map_only(Tensor, place, arguments))
    return [x.cpu() for x in (*tree_leaves(results), *copies.values()) if x is not None]


def _error(got: Tensor, want: Tensor) -> float:
    """By row, since one wrong token would vanish in a whole tensor's norm."""
    if got.shape != want.shape or got.dtype != want.dtype:
        return torch.inf
    if torch.equal(got, want):
        return 0.0
    if want.dtype in (torch.int32, torch.int64):
        return torch.inf
    got, want = got.float(), want.float()
    sizes = want.norm(dim=-1)
    errors = (got - want).norm(dim=-1) / sizes.clamp(min=sizes.mean())
    return float(errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max())
