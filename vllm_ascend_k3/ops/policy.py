"""Which backends may run an operator, and in what order: the defaults, and the variables that change them.

Each variable is a list of entries, separated by commas. An entry is `backend` or `operator=backend`.
"""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

from vllm_ascend_k3 import envs

BACKENDS = ("ascendc", "triton", "torch")

# Triton's interpreter is too slow to run unasked.
_DEFAULT_ORDER = {"cpu": ("ascendc", "torch"), "npu": BACKENDS, "cuda": ("triton", "torch")}
# By operator: its family's package, and its backends. `library.operator` fills this in.
_OPERATORS: dict[str, tuple[str, list[str]]] = {}


class Ranking(NamedTuple):
    backends: tuple[str, ...]  # the best first
    named: bool  # then there is one, and nothing to fall back on
    reason: str


def register(operator: str, family: str, backends: Sequence[str]) -> None:
    _OPERATORS[operator] = family, [backend for backend in BACKENDS if backend in (*backends, "torch")]


def operators() -> list[str]:
    """The names that the backends and the variables give the operators."""
    return sorted(_OPERATORS)


def backends_of(operator: str) -> list[str]:
    return _OPERATORS[operator][1]


@functools.cache
def backend_module(operator: str, backend: str) -> ModuleType:
    """Where its launch and its limits stand. The import of a Triton module fails without Triton."""
    return importlib.import_module(f"{_OPERATORS[operator][0]}.{backend}")


def ranking(operator: str, device: str) -> Ranking:
    """Raises ValueError if a variable is malformed, or leaves the operator no backend."""
    return _ranking(operator, device, *map(envs.get, envs.DISPATCH))


@functools.cache
def _ranking(operator: str, device: str, *values: str) -> Ranking:
    entries = {name: parse(name, value) for name, value in zip(envs.DISPATCH, values, strict=True)}
    (own_name, name), (own_first, first), (own_allowed, allowed), (own_denied, denied) = (
        (each.get(operator, []), each.get("", [])) for each in entries.values()
    )
    available = backends_of(operator)
    if own_name:
        return Ranking((own_name[0],), True, f"{envs.BACKEND}={operator}={own_name[0]}")
    # A bare name binds only the operators that its backend has.
    if name and name[0] in available:
        return Ranking((name[0],), True, f"{envs.BACKEND}={name[0]}")

    reasons = [f"{envs.PRIORITY}'s order" if own_first or first else f"the default order on {device}"]
    order = dict.fromkeys([*own_first, *first, *_DEFAULT_ORDER.get(device, ("torch",))])
    backends = []
    for backend in order:
        if backend not in available:
            continue
        if backend not in (own_allowed or allowed or BACKENDS):
            reasons.append(f"{envs.ALLOW} leaves out {backend}")
        elif backend in own_denied + denied:
            reasons.append(f"{envs.DENY} has {backend}")
        else:
            backends.append(backend)
    if not backends:
        unranked = (b for b in own_allowed or allowed if b in available and b not in order)
        reasons += [
            f"{b} is not in the default order on {device}: add it to {envs.PRIORITY}" for b in unranked
        ]
        raise ValueError(f"No backend may run {operator} on {device}: {'; '.join(reasons[1:])}")
    return Ranking(tuple(backends), False, "; ".join(reasons))


def parse(variable: str, value: str) -> dict[str, list[str]]:
    """The backends of each operator, and under "" those of the bare entries."""
    entries: dict[str, list[str]] = {}
    for entry in filter(str.strip, value.split(",")):
        operator, _, backend = (part.strip() for part in entry.rpartition("="))
        operator = operator.removeprefix("npu_")
        if backend not in BACKENDS:
            raise ValueError(f"{variable}: got {backend!r}, expected one of {', '.join(BACKENDS)}")
        if operator and operator not in operators():
            raise ValueError(f"{variable}: got {operator!r}, expected one of {', '.join(operators())}")
        if operator and backend not in backends_of(operator):
            raise ValueError(f"{variable}: got {entry!r}, expected {' or '.join(backends_of(operator))}")
        listed = entries.setdefault(operator, [])
        if variable == envs.BACKEND and listed and listed != [backend]:
            raise ValueError(f"{variable}: got both {listed[0]} and {backend} for {operator or 'all'}")
        if backend not in listed:
            listed.append(backend)
    return entries
