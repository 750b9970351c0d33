"""Runs an operator on the best backend that can serve the call.

Another backend is tried only while nothing has been launched. A failed launch may have changed a state, so
its error always goes to the caller.
"""

import functools
import logging
import os
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch

from vllm_ascend_k3.ops import policy
from vllm_ascend_k3.ops.backends import NotLaunchedError, TooLargeError
from vllm_ascend_k3.ops.operands import KdaNeeds
from vllm_ascend_k3.ops.policy import BACKEND_VARIABLE, BACKENDS, backend_module

__all__ = ["BACKENDS", "BACKEND_VARIABLE", "choose", "choose_kda_backend", "launch", "launch_counts"]

LOG_VARIABLE = "VLLM_ASCEND_K3_LOG_DISPATCH"

logger = logging.getLogger(__name__)
if os.environ.get(LOG_VARIABLE) == "1":
    # vLLM's logging settings reach only the loggers below its own.
    logger.setLevel(logging.DEBUG)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())

_launches: Counter[tuple[str, str]] = Counter()
_fallbacks: Counter[tuple[str, str]] = Counter()
# By operator, backend, device and needs: why a call did not get as far as its launch.
_not_launched: dict[tuple[str, str, str, object], str] = {}


class Choice(NamedTuple):
    backend: str
    reason: str  # the default or the setting behind the order
    fallback: str  # why better backends could not serve, or ""


class NoBackendError(ValueError):
    """No allowed backend takes a call. `reasons` has each one's, and `tried` those that got to a launch."""

    def __init__(self, message: str, reasons: Mapping[str, str] | None = None, tried: Collection[str] = ()):
        super().__init__(message)
        self.reasons, self.tried = reasons or {}, tried


def choose(operator: str, device: str, needs: object, refused: Mapping[str, str] | None = None) -> Choice:
    """`needs` holds what a backend may refuse, such as dtypes and widths. Raises ValueError if all refuse.

    `refused` has the backends that this very call has tried, with their reasons.
    """
    ranking = policy.ranking(operator, device)
    refusals: list[str] = []
    reasons, tried = {}, []
    for backend in ranking.backends:
        module = backend_module(backend)
        if device not in (module.DEVICES or (device,)):
            refusal = f"it runs on {' and '.join(module.DEVICES)}, and the tensors are on {device}"
        else:
            refusal = module.refusal(device, needs)
        if not refusal and (_not_launched or refused):
            refusal = _not_launched.get((operator, backend, device, needs)) or (refused or {}).get(
                backend, ""
            )
            tried.append(backend)
        if not refusal:
            return Choice(backend, ranking.reason, "; ".join(refusals))
        reasons[backend] = refusal
        refusals.append(f"{ranking.reason if ranking.named else backend} cannot serve this: {refusal}")
    settings = "" if ranking.named else f" ({ranking.reason})"
    raise NoBackendError(f"{operator}: {'; '.join(refusals)}{settings}", reasons, tried)


def choose_kda_backend(device: torch.device, dtype: torch.dtype, head_dim: int) -> tuple[str, str]:
    """The backend that KDA will use for such inputs, and a description of it for the log.

    Raises ValueError if the environment names a backend that cannot serve them.
    """
    backend, _, fallback = choose("chunk_kda_fwd", device.type, KdaNeeds(dtype, head_dim, head_dim))
    description = backend_module(backend).describe(device.type)
    return backend, f"{description} ({fallback})" if fallback else description


def launch(operator: str, device: torch.device, needs: object, *operands: object) -> None:
    kind = device.type
    refused: dict[str, str] = {}
    while True:
        choice = choose(operator, kind, needs, refused)
        _log_once(operator, kind, choice)
        try:
            getattr(backend_module(choice.backend), operator)(*operands)
        except TooLargeError as error:
            refused[choice.backend] = str(error)
        except NotLaunchedError as error:
            _not_launched[operator, choice.backend, kind, needs] = str(error)
        else:
            _launches[operator, choice.backend] += 1
            if choice.fallback:
                _fallbacks[operator, choice.backend] += 1
            return


@functools.cache
def _log_once(operator: str, device: str, choice: Choice) -> None:
    logger.debug("%s on %s: %s, by %s", operator, device, choice.backend, choice.reason)
    if choice.fallback:
        logger.warning("%s runs on the %s backend, because %s", operator, choice.backend, choice.fallback)


def launch_counts() -> dict[tuple[str, str], int]:
    """How often this process has run each (operator, backend)."""
    return dict(_launches)


def fallback_counts() -> dict[tuple[str, str], int]:
    """How many of those calls ran there because a better backend could not serve them."""
    return dict(_fallbacks)
