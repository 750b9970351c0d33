"""Splits a worker's steps into KDA, MLA, MoE, communication and the rest. Only `bench profile` loads it."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch

from vllm_ascend_k3.platforms.host.launch_counts import LaunchCounts

PARTS = ("kda", "mla", "moe", "communication", "rest")
# A graph would run past the clock.
SERVE_ARGUMENTS = [
    "--enforce-eager",
    f"--worker-extension-cls={__name__}.StepTimer",
    f"--middleware={__name__}.StepTimes",
]
_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "gather", "dispatch", "combine", "send", "recv")


class Clock:
    """Gives each moment to the innermost part that is running, so that the parts add up to the whole."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.now, self.since, self.phase = now, 0.0, ""
        self.running: list[str] = []
        self.seconds: defaultdict[tuple[str, str], float] = defaultdict(float)
        self.steps: Counter[str] = Counter()

    def time(self, owner: object, method: str, part: str) -> None:
        function = getattr(owner, method)

        def timed(*args: Any, **kwargs: Any) -> Any:
            if not self.running and part != "rest":  # Outside any step.
                return function(*args, **kwargs)
            self._lap()
            self.running.append(part)
            try:
                return function(*args, **kwargs)
            finally:
                self._lap()
                self.running.pop()

        setattr(owner, method, timed)

    def _lap(self) -> None:
        before, self.since = self.since, self.now()
        if self.running:
            self.seconds[self.phase, self.running[-1]] += self.since - before

    def take(self) -> list[dict[str, Any]]:
        """The mean step of each phase since the last call."""
        rows = [
            {"phase": phase, "steps": steps}
            | {f"{p}_ms": 1e3 * self.seconds[phase, p] / steps for p in PARTS}
            for phase, steps in self.steps.items()
            if phase != "idle"
        ]
        self.seconds.clear()
        self.steps.clear()
        return rows


def _phase(step: Any) -> str:
    drafts = step.scheduled_spec_decode_tokens
    new = [tokens - len(drafts.get(request, ())) for request, tokens in step.num_scheduled_tokens.items()]
    return "idle" if not new else "prefill" if max(new) > 1 else "decode"


def _attach(worker: Any) -> Clock:
    from vllm import distributed

    def now() -> float:
        if worker.device.type != "cpu":
            getattr(torch, worker.device.type).synchronize()
        return time.perf_counter()

    clock = Clock(now)
    for name, module in worker.get_model().named_modules():
        if name.endswith(".self_attn"):
            clock.time(module, "forward", "kda" if hasattr(module, "A_log") else "mla")
        elif hasattr(module, "experts") and hasattr(module, "gate"):
            clock.time(module, "forward", "moe")
    for get in ("get_tp_group", "get_dp_group", "get_ep_group", "get_pp_group"):
        group = getattr(distributed, get)()
        for method in dir(type(group)) if group.world_size > 1 else ():
            if method.startswith(_COLLECTIVES):
                clock.time(group, method, "communication")
    clock.time(worker, "execute_model", "rest")
    clock.time(worker, "sample_tokens", "rest")
    execute = worker.execute_model

    def count(step: Any) -> Any:
        clock.phase = _phase(step)
        clock.steps[clock.phase] += 1
        return execute(step)

    worker.execute_model = count
    return clock


class StepTimer:
    """vLLM mixes this into its worker."""

    def step_times(self) -> list[dict[str, Any]]:
        """The first call starts the clock."""
        if not hasattr(self, "k3_clock"):
            self.k3_clock = _attach(self)
        return self.k3_clock.take()


class StepTimes(LaunchCounts):
    path, method = "/ascend-k3/step-times", "step_times"
