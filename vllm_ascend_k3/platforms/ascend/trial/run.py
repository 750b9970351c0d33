"""Tries a plan's operators, and keeps each result for later starts. Importing it loads no torch."""

import contextlib
import hashlib
import importlib
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from filelock import FileLock

from vllm_ascend_k3 import build_info, envs, npu_package
from vllm_ascend_k3.isolated import Isolated, IsolatedError
from vllm_ascend_k3.platforms.ascend import support
from vllm_ascend_k3.platforms.ascend.trial.plan import Plan

# Of the cached files. It is part of their names, so another version's are never read.
VERSION = 1
# Importing torch and starting CANN, from a cold disk.
_OPEN_SECONDS = 180
# For a worker whose neighbour has used all of its time, and is writing the last files.
_LOCK_GRACE_SECONDS = 20
# A failure from the device's state only spares this start's other workers the same wait.
_TRANSIENT_SECONDS = 60
_IGNORED_SETTINGS = (envs.LAYERS, envs.CACHE, envs.SKIP_VERSION_CHECK)


class TrialResult(NamedTuple):
    # `unsupported`: the backend does not take such calls. `unavailable`: it would, but its kernel is not
    # built, or does not compile or load. `failed`: the kernel ran, and went wrong.
    status: Literal["failed", "unavailable", "unsupported", "passed"]
    backend: str = ""
    reason: str = ""
    is_transient: bool = False


TrialResults = dict[str, TrialResult]

_NO_TIME = TrialResult("failed", reason="the trial ran out of time before it ended", is_transient=True)
# What a user may have mended without changing anything that `installation` names.
_WORTH_ANOTHER_TRY = ("failed", "unavailable")


def try_all(plan: Plan, device: str, deadline: float = math.inf) -> Iterator[tuple[str, TrialResult]]:
    timeout, closed = envs.trial_timeout(), None
    with Isolated(timeout) as isolated:

        def call(seconds: float, function: str, *arguments: object) -> Any:
            isolated.timeout = min(seconds, deadline - time.monotonic())
            if isolated.timeout <= 0:
                raise IsolatedError
            return isolated.call(_on_device, function, *arguments)

        def try_one(operator: str) -> TrialResult:
            nonlocal closed
            try:  # Before each operator, since the last one's failure has ended the process.
                call(max(timeout, _OPEN_SECONDS), "open_device", device, timeout)
            except IsolatedError as error:
                closed = TrialResult("failed", reason=f"the device did not start: {error}", is_transient=True)
                return closed
            try:
                return call(timeout, "check_operator", operator, plan[operator], device)
            except IsolatedError as error:
                return TrialResult("failed", reason=str(error), is_transient="out of memory" in str(error))

        for operator in plan:
            result = closed or try_one(operator)
            yield (
                operator,
                _NO_TIME if result.status == "failed" and time.monotonic() >= deadline else result,
            )


def _on_device(function: str, *arguments: object) -> Any:
    return getattr(importlib.import_module(f"{__package__}.device"), function)(*arguments)


def cached(plan: Plan, device: str) -> TrialResults:
    """One worker of a machine runs what is missing, while the others wait for its files."""
    if not plan:
        return {}
    # With data parallelism, the other nodes wait only 300 s for this one, whatever vLLM's settings say.
    seconds = 2 * envs.trial_timeout()
    deadline = time.monotonic() + seconds
    with contextlib.ExitStack() as stack:
        try:
            folder = _folder()
            stack.enter_context(FileLock(folder / "lock", timeout=seconds + _LOCK_GRACE_SECONDS))
        except (OSError, NotImplementedError):  # A container may have nowhere to write, or no locks there.
            return dict(try_all(plan, device, deadline))

        setting = installation(device)
        files = {op: folder / f"{op}-{_digest(VERSION, setting, sizes)}.json" for op, sizes in plan.items()}
        results = {op: result for op, file in files.items() if (result := _read(file))}
        missing = {op: plan[op] for op in plan if op not in results}
        for operator, result in try_all(missing, device, deadline):
            results[operator] = result
            with contextlib.suppress(OSError):
                files[operator].write_text(json.dumps(result._asdict()))
    for operator, result in results.items():
        if result.status in _WORTH_ANOTHER_TRY and not result.is_transient:
            reason = f"{result.reason}. Delete {files[operator]} to try it again"
            results[operator] = result._replace(reason=reason)
    return results


def cached_failures() -> dict[str, str]:
    """By file: what went wrong in this user's earlier starts."""
    try:
        results = {file: _read(file) for file in sorted(_folder().glob("*.json"))}
    except OSError:
        return {}
    return {
        str(file): each.reason for file, each in results.items() if each and each.status in _WORTH_ANOTHER_TRY
    }


def _folder() -> Path:
    (folder := envs.cache_folder() / "trial").mkdir(exist_ok=True)
    return folder


def _read(file: Path) -> TrialResult | None:
    try:
        result = TrialResult(**json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):  # It is missing, or its writer was killed.
        return None
    is_stale = result.is_transient and time.time() - file.stat().st_mtime > _TRANSIENT_SECONDS
    return None if is_stale else result


def installation(device: str) -> dict[str, object]:
    """All that a result depends on, besides its sizes. Asking does not start the device."""
    package = Path(npu_package.__file__).parent
    # The twin's libraries, and the Python around a kernel, change without a new version in a checkout.
    sources = [
        (
            str(path.relative_to(package)),
            path.read_bytes() if path.suffix == ".py" else path.stat().st_mtime_ns,
        )
        for folder in ("ops", "layers", "platforms/ascend/trial")
        for path in sorted((package / folder).rglob("*"))
        if path.suffix in (".py", ".so")
    ]
    return {
        "chip": _chip(device),
        "versions": support.installed_versions(),
        "build": build_info.build_id(),
        "sources": _digest(sources),
        "settings": {name: value for name, value in envs.given().items() if name not in _IGNORED_SETTINGS},
    }


def _chip(device: str) -> str:
    import torch

    # Without an index it would ask for the current device, which starts CANN.
    return torch.get_device_module("npu").get_device_name(torch.device(device).index)


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
