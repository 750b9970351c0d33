"""The trial's work on the device. It runs in a process of its own, which may crash or hang."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from vllm_ascend_k3 import npu_package
from vllm_ascend_k3.ops import dispatch, policy
from vllm_ascend_k3.platforms.ascend.trial import cases


def open_device(device: str, timeout: float) -> None:
    if device.startswith("npu"):
        npu_package.announce()
        npu = torch.get_device_module("npu")
        npu.set_device(device)
        # The runtime itself ends a kernel that hangs, which frees the cores for the worker.
        npu.set_op_timeout_ms(int(500 * timeout))
    torch.ones(1, device=device).cpu()


def worst_error(operator: str, sizes: dict[str, Any], device: str) -> tuple[str, float | str]:
    """The operator's first backend, and its largest error or else why it takes none of the calls."""
    backend = policy.ranking(operator, torch.empty(0, device=device).device.type).backends[0]
    errors, reason = [], "no layer of this model calls it"
    torch.manual_seed(0)
    for function, arguments in getattr(cases, operator)(**sizes):
        try:
            got = _call(function, arguments, f"{operator}={backend}", device)
        except dispatch.NoBackendError as error:
            reason = error.reasons[backend]
            continue
        want = _call(function, arguments, f"{operator}=torch", "cpu")
        errors += [_error(*pair) for pair in zip(got, want, strict=True)]
    return backend, max(errors, default=reason)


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

    before = os.environ.get(policy.BACKEND_VARIABLE, "")
    os.environ[policy.BACKEND_VARIABLE] = backend
    try:
        results = function(**tree_map_only(Tensor, place, arguments))
    finally:
        os.environ[policy.BACKEND_VARIABLE] = before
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
