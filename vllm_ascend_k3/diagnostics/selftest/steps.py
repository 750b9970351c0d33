"""The steps of `selftest` that touch a device. They run in a subprocess, and exchange plain values."""

import os
from collections.abc import Mapping
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from vllm_ascend_k3 import envs, npu_package
from vllm_ascend_k3.bench.cases.ascendc import CASES
from vllm_ascend_k3.bench.cases.work import Case, Tensors
from vllm_ascend_k3.bench.ops import measure
from vllm_ascend_k3.bench.ops.timing import Subject, time_case
from vllm_ascend_k3.diagnostics.selftest import stock
from vllm_ascend_k3.diagnostics.selftest.advice import LAYER_OPERATORS
from vllm_ascend_k3.ops import policy
from vllm_ascend_k3.ops.ascendc import twin
from vllm_ascend_k3.platforms.ascend import support

# Of `bench ops`: what a rank meets most at TP16. An operator's first case decides between its backends.
# One that is not named here gets its first case of `bench ops`.
_CHOSEN = {case.op: [next(x.name for x in CASES if x.op == case.op)] for case in CASES} | {
    "chunk_kda_fwd": ["h6_t8192_norm", "h6_t8192_conv"],
    "kda_decode": ["b32_h6_t1", "b32_h6_t8", "b32_h6_t8_replay"],
    "kda_sublayer": ["b8_h6_t4_int8"],
    "recurrent_kda": ["b32_h6_t1"],
    "mla_prolog_v3": ["t32_h6", "t32_h6_int8"],
    "dequant_situ_quant": ["w384_t128_g1", "w384_t8192_g1", "w3072_t128"],
    "attn_res_fwd": ["e4_t32", "e4_t512"],
    "attn_residual": ["e4_t8192"],
    "moe_front": ["t8_int8", "t2"],
    "expert_ffn": ["e14_t64", "e14_t8192"],
    "moe_tail": ["t8_int8", "t2"],
    "moe_route": ["t32"],
    "moe_group": ["t32"],
}
# The definition runs on the CPU, so a long prompt is checked at three chunks and a ragged tail.
_CHECKED_SIZES = {8192: 200}


@cache
def load_packages() -> str:
    """Comes first in each process, before a device is used. Says why vllm-ascend's did not load, or ""."""
    npu_package.add_to_path()
    if find_spec("vllm_ascend") is None:
        return "vllm-ascend is not installed"
    try:
        stock.load()
    except Exception as error:  # Ours can be checked all the same.
        return f"{type(error).__name__}: {error}"
    return ""


def survey() -> dict[str, Any]:
    """The device, and for each operator its cases and the backends to try, the default first.

    `chosen` is the backend that the present settings give an operator, and `served` says whether a
    server would run it with them.
    """
    device = measure.accelerator() or "cpu"
    chosen = {operator: policy.ranking(operator, device) for operator in _CHOSEN}
    served = list(_CHOSEN)
    if device == "npu":
        served = [
            operator
            for layer in support.wanted_layers()
            for operator in LAYER_OPERATORS[layer]
            if chosen[operator].named or chosen[operator].backends[0] != "torch"
        ]
    for variable in envs.DISPATCH:  # Each step names its own backend.
        os.environ.pop(variable, None)
    name = measure.device_name(device)
    soc = twin.soc() if device != "npu" else "a5" if name.startswith("Ascend950") else "a3"
    operators = {
        operator: {
            "cases": cases,
            "backends": policy.ranking(operator, device).backends,
            "chosen": chosen[operator].backends[0],
            "served": operator in served,
        }
        for operator, cases in _CHOSEN.items()
        if soc in (_case(operator, cases[0]).socs or twin.SOCS)
    }
    return {"device": device, "name": name, "soc": soc, "operators": operators}


def _case(operator: str, name: str) -> Case:
    return next(case for case in CASES if (case.op, case.name) == (operator, name))


def error_of(operator: str, name: str, backend: str, device: str) -> float:
    """The largest relative L2 error among the results and the tensors updated in place."""
    full = _case(operator, name).work
    assert isinstance(full, partial)
    torch.manual_seed(0)
    sizes = [_CHECKED_SIZES.get(size, size) if isinstance(size, int) else size for size in full.args]
    work = full.func(*sizes, Tensors("cpu", filled=True))

    def outcome(backend: str, device: str) -> list[Any]:
        arguments = tree_map_only(Tensor, lambda x: x.to(device, copy=True), work.arguments)
        with envs.overridden({envs.BACKEND: f"{operator}={backend}"}):
            return tree_leaves((work.function(**arguments), arguments))

    pairs = zip(outcome(backend, device), outcome("torch", "cpu"), strict=True)
    return max(_error(got.cpu(), want) for got, want in pairs if isinstance(want, Tensor))


def _error(got: Tensor, want: Tensor) -> float:
    if got.shape != want.shape or got.dtype != want.dtype:
        return torch.inf
    if torch.equal(got.float(), want.float()):
        return 0.0
    ratio = (got.double() - want.double()).norm() / want.double().norm()
    return float(ratio.nan_to_num(nan=torch.inf, posinf=torch.inf))


def modelled_us(operator: str, name: str, soc: str) -> float:
    return time_case(_case(operator, name), Subject("ascendc", soc)).time_us


def measured_us(operator: str, name: str, backend: str, device: str) -> float:
    return time_case(_case(operator, name), Subject(backend, device, device)).time_us


def stock_us(operator: str, name: str) -> float | None:
    """None if vllm-ascend has no such operator."""
    if operator not in stock.OPERATORS:
        return None
    if problem := load_packages():
        raise ImportError(problem)
    arguments: Mapping[str, Any] = _case(operator, name).work(Tensors("npu", filled=True)).arguments
    run = stock.prepare(operator, arguments)
    return None if run is None else measure.median_us(run, "npu")
