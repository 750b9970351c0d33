"""Tries a plan's operators, and keeps each verdict for later starts. Importing it loads no torch."""

import contextlib
import hashlib
import importlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from filelock import FileLock

from vllm_ascend_k3 import build_info, envs, npu_package
from vllm_ascend_k3.isolated import Isolated, IsolatedError
from vllm_ascend_k3.platforms.ascend import support
from vllm_ascend_k3.platforms.ascend.trial.plan import Plan

# Relative L2 of the worst row. On the twin, rounding gives about 1% in the chunk kernel, and less elsewhere.
TOLERANCE = 0.03
# Of the cached files. It is part of their names, so another version's are never read.
VERSION = 1
# Importing torch and starting CANN, from a cold disk.
_OPEN_SECONDS = 180
# A verdict on the device's state only spares this start's other workers the same wait.
_TRANSIENT_SECONDS = 60
_IGNORED_SETTINGS = (envs.LAYERS, envs.CACHE, envs.SKIP_VERSION_CHECK)


class Verdict(NamedTuple):
    # `unsupported`: the backend gave up before it launched anything.
    status: Literal["passed", "unsupported", "failed"]
    backend: str = ""
    reason: str = ""
    is_transient: bool = False


Verdicts = dict[str, Verdict]


def try_all(plan: Plan, device: str) -> Iterator[tuple[str, Verdict]]:
    timeout, closed = envs.trial_timeout(), None
    with Isolated(timeout) as apart:
        for operator, sizes in plan.items():
            closed = closed or _open(apart, device, timeout)
            yield operator, closed or _try(apart, operator, sizes, device)


def _on_device(function: str, *arguments: object) -> Any:
    return getattr(importlib.import_module(f"{__package__}.device"), function)(*arguments)


def _open(apart: Isolated, device: str, timeout: float) -> Verdict | None:
    """Before each operator, since the last one's failure has ended the process."""
    apart.timeout = max(timeout, _OPEN_SECONDS)
    try:
        apart.call(_on_device, "open_device", device, timeout)
    except IsolatedError as error:
        return Verdict("failed", reason=f"the device did not start: {error}", is_transient=True)
    apart.timeout = timeout
    return None


def _try(apart: Isolated, operator: str, sizes: dict[str, Any], device: str) -> Verdict:
    try:
        backend, error = apart.call(_on_device, "worst_error", operator, sizes, device)
    except IsolatedError as failure:
        return Verdict("failed", reason=str(failure), is_transient="out of memory" in str(failure))
    if isinstance(error, str):
        return Verdict("unsupported", backend, error)
    if error > TOLERANCE:
        return Verdict("failed", backend, f"its result is off by {error:.0%} on the {backend} backend")
    return Verdict("passed", backend)


def cached(plan: Plan, device: str) -> Verdicts:
    """One worker of a machine runs what is missing, while the others wait for its files."""
    if not plan:
        return {}
    with contextlib.ExitStack() as stack:
        try:
            folder = _folder()
            stack.enter_context(FileLock(folder / "lock"))
        except (OSError, NotImplementedError):  # A container may have nowhere to write, or no locks there.
            return dict(try_all(plan, device))

        setting = installation(device)
        files = {op: folder / f"{op}-{_digest(VERSION, setting, sizes)}.json" for op, sizes in plan.items()}
        verdicts = {op: verdict for op, file in files.items() if (verdict := _read(file))}
        for operator, verdict in try_all({op: plan[op] for op in plan if op not in verdicts}, device):
            verdicts[operator] = verdict
            with contextlib.suppress(OSError):
                files[operator].write_text(json.dumps(verdict._asdict()))
    for operator, verdict in verdicts.items():
        if verdict.status == "failed" and not verdict.is_transient:
            reason = f"{verdict.reason}. Delete {files[operator]} to try it again"
            verdicts[operator] = verdict._replace(reason=reason)
    return verdicts


def cached_failures() -> dict[str, str]:
    """By file: what went wrong in this user's earlier starts."""
    try:
        verdicts = {file: _read(file) for file in sorted(_folder().glob("*.json"))}
    except OSError:
        return {}
    return {str(file): each.reason for file, each in verdicts.items() if each and each.status == "failed"}


def _folder() -> Path:
    (folder := envs.cache_folder() / "trial").mkdir(exist_ok=True)
    return folder


def _read(file: Path) -> Verdict | None:
    try:
        verdict = Verdict(**json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):  # It is missing, or its writer was killed.
        return None
    is_stale = verdict.is_transient and time.time() - file.stat().st_mtime > _TRANSIENT_SECONDS
    return None if is_stale else verdict


def installation(device: str) -> dict[str, object]:
    """All that a verdict depends on, besides its sizes. Asking does not start the device."""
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
