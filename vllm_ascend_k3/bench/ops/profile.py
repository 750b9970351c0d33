"""Where a modelled launch's time goes: by the kernel's source lines, and as a trace for Perfetto."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from vllm_ascend_k3.bench.model import Launch, Site, Timing
from vllm_ascend_k3.twin.reports import source_lines


@dataclass
class Line:
    """Times and counts are for the average core of the pipe's kind."""

    pipe: str
    call: str
    # The call's own line, then those of the calls that led to it.
    source: tuple[str, ...]
    executions: float = 0
    busy_us: float = 0
    conflicts_us: float = 0
    waited_us: float = 0


def by_line(timing: Timing) -> list[Line]:
    """The busiest comes first."""
    lines: dict[tuple[str, str, tuple[str, ...]], Line] = {}
    for launch in timing.launches:
        sources = _sources(launch.sites)
        for site in launch.sites:
            key = site.pipe, site.call, sources[site]
            line = lines.setdefault(key, Line(*key))
            cores = launch.cores[site.pipe.split()[0]]
            line.executions += site.executions / cores
            line.busy_us += site.busy / cores / launch.megahertz
            line.conflicts_us += site.conflicts / cores / launch.megahertz
            line.waited_us += site.waited / cores / launch.megahertz
    return sorted(lines.values(), key=lambda line: -line.busy_us)


def trace(timings: Mapping[str, Timing]) -> dict[str, Any]:
    """Chrome's trace format, with a process for each title and core, and a thread for each pipe."""
    events: list[dict[str, Any]] = []
    processes: dict[str, int] = {}
    threads: dict[tuple[int, str], int] = {}
    for title, timing in timings.items():
        for core, pipe, event in _events(timing.launches):
            pid = processes.setdefault(f"{title}, modelled: core {core}", len(processes) + 1)
            events.append({**event, "pid": pid, "tid": threads.setdefault((pid, pipe), len(threads) + 1)})
    for name, pid in processes.items():
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
    for (pid, name), tid in threads.items():
        events.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}})
    return {"traceEvents": events, "displayTimeUnit": "ns"}


def _events(launches: Iterable[Launch]) -> Iterator[tuple[int, str, dict[str, Any]]]:
    origin = 0.0
    for launch in launches:
        details = {site: {"source": " < ".join(lines)} for site, lines in _sources(launch.sites).items()}
        for core, site, start_us, end_us in launch.slices:
            # Both ends go on Perfetto's grid of nanoseconds, or neighbours would seem to overlap.
            begin, end = round(origin + start_us, 3), round(origin + end_us, 3)
            event = {"ph": "X", "name": site.call, "ts": begin, "dur": round(end - begin, 3)}
            yield core, site.pipe, {**event, "cat": "work" if site.busy else "wait", "args": details[site]}
        origin += launch.time_us


def _sources(sites: Iterable[Site]) -> dict[Site, tuple[str, ...]]:
    by_library = defaultdict(list)
    for site in sites:
        by_library[site.library].append(site)
    return {
        site: tuple(PurePath(line).name for line in lines or [f"{library}+{site.offset:#x}"])
        for library, own in by_library.items()
        for site, lines in zip(own, source_lines(library, *(site.offset for site in own)), strict=True)
    }
