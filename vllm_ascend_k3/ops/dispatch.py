"""Runs an operator on the best backend that can serve the call.

Another backend is tried only while nothing has been launched. A failed launch may have changed a state, so
its error always goes to the caller.
"""

import functools
import logging
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from vllm_ascend_k3 import envs
from vllm_ascend_k3.ops import ascendc, policy, triton
from vllm_ascend_k3.ops.errors import NotLaunchedError, TooLargeError

logger = logging.getLogger(__name__)
if envs.get(envs.LOG_DISPATCH) == "1":
    # vLLM's logging settings reach only the loggers below its own.
    logger.setLevel(logging.DEBUG)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())

# A call's dtypes and sizes, as the keywords of its operator's `<name>_unsupported_reason` in each backend.
Spec = Mapping[str, Any]

# The torch backend runs anywhere, and takes everything.
_KERNEL_BACKENDS = {"ascendc": ascendc, "triton": triton}
_launches: Counter[tuple[str, str]] = Counter()
_fallbacks: Counter[tuple[str, str]] = Counter()
# By operator, backend, device and spec: why a call did not get as far as its launch.
_not_launched: dict[tuple[str, str, str, frozenset], str] = {}


class Choice(NamedTuple):
    backend: str
    reason: str  # the default or the setting behind the order
    fallback: str  # why better backends could not serve, or ""


class NoBackendError(ValueError):
    """No allowed backend takes a call. `reasons` has each one's, and `tried` those that got to a launch."""

    def __init__(self, message: str, reasons: Mapping[str, str] | None = None, tried: Collection[str] = ()):
        super().__init__(message)
        self.reasons, self.tried = reasons or {}, tried


def unsupported_reason(operator: str, backend: str, device: str, spec: Spec | None) -> str | None:
    """Why `backend` cannot serve such a call. Without a `spec`, only the machine is looked at."""
    if (shared := _KERNEL_BACKENDS.get(backend)) is None:
        return None
    if device not in shared.DEVICES:
        return f"it runs on {' and '.join(shared.DEVICES)}, and the tensors are on {device}"
    if (reason := shared.unavailable_reason(device, operator)) or spec is None:
        return reason
    limits = vars(policy.backend_module(operator, backend)).get(f"{operator}_unsupported_reason")
    return limits(**spec) if limits else None


def choose(operator: str, device: str, spec: Spec | None, failed: Mapping[str, str] | None = None) -> Choice:
    """Raises ValueError if no backend can serve. `failed` has those that this call has tried, and why."""
    ranking = policy.ranking(operator, device)
    messages: list[str] = []
    reasons, tried = {}, []
    for backend in ranking.backends:
        reason = unsupported_reason(operator, backend, device, spec)
        if not reason and (_not_launched or failed):
            reason = _not_launched.get(_key(operator, backend, device, spec)) or (failed or {}).get(backend)
            tried.append(backend)
        if not reason:
            return Choice(backend, ranking.reason, "; ".join(messages))
        reasons[backend] = reason
        messages.append(f"{ranking.reason if ranking.named else backend} cannot serve this: {reason}")
    settings = "" if ranking.named else f" ({ranking.reason})"
    raise NoBackendError(f"{operator}: {'; '.join(messages)}{settings}", reasons, tried)


def _key(operator: str, backend: str, device: str, spec: Spec | None) -> tuple[str, str, str, frozenset]:
    return operator, backend, device, frozenset((spec or {}).items())


def describe(choice: Choice, device: str) -> str:
    """For the log."""
    shared = _KERNEL_BACKENDS.get(choice.backend)
    description = shared.describe(device) if shared else f"plain PyTorch on the {device}"
    return f"{description} ({choice.fallback})" if choice.fallback else description


def launch(operator: str, device: torch.device, spec: Spec | None, *operands: object) -> None:
    kind = device.type
    failed: dict[str, str] = {}
    while True:
        choice = choose(operator, kind, spec, failed)
        _log_once(operator, kind, choice)
        try:
            getattr(policy.backend_module(operator, choice.backend), operator)(*operands)
        except TooLargeError as error:
            failed[choice.backend] = str(error)
        except NotLaunchedError as error:
            _not_launched[_key(operator, choice.backend, kind, spec)] = str(error)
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
    """Counts the calls that this process has run, by the pair (operator, backend)."""
    return dict(_launches)


def fallback_counts() -> dict[tuple[str, str], int]:
    """How many of those calls ran there because a better backend could not serve them."""
    return dict(_fallbacks)
