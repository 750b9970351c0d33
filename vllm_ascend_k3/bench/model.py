"""Times the twin's launches with its cost model. See docs/source/cost-model.md."""

import contextlib
import ctypes
import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm_ascend_k3.twin import runtime

TRACE_SLICES = 200_000


class Site(NamedTuple):
    """One call in a kernel's code. Cycles are summed over the cores."""

    library: str
    offset: int
    call: str
    pipe: str
    executions: int
    busy: float
    conflicts: float
    waited: float


class Slice(NamedTuple):
    core: int
    site: Site
    start_us: float
    end_us: float


@dataclass(frozen=True)
class Launch:
    time_us: float
    launch_us: float
    megahertz: float
    # How many cube and vector cores ran.
    cores: dict[str, int]
    # Of each pipe, such as "vector MTE2", on the core where it was busiest; and of "memory" and "L2".
    busy_us: dict[str, float]
    memory_bytes: int
    l2_bytes: int
    sites: list[Site]
    slices: list[Slice]


@dataclass
class Timing:
    """Launches follow each other, and none leaves anything in L2 for the next."""

    launches: list[Launch] = field(default_factory=list)

    @property
    def time_us(self) -> float:
        return sum(launch.time_us for launch in self.launches)

    @property
    def busy_us(self) -> dict[str, float]:
        """The busiest comes first."""
        total: dict[str, float] = {}
        for launch in self.launches:
            for pipe, time in launch.busy_us.items():
                total[pipe] = total.get(pipe, 0) + time
        return dict(sorted(total.items(), key=lambda item: -item[1]))


class Part(NamedTuple):
    """A chip as it is sold. It has two vector cores for each cube core."""

    soc: str
    is_default: bool
    cube_cores: int
    megahertz: float
    l2_mib: int
    # A launch's microseconds, then the bytes and the 16-bit operations of a microsecond.
    peaks: tuple[float, float, float]
    # In the table of csrc/twin/model/parts.h.
    row: int


@contextlib.contextmanager
def modelled(
    *,
    computes: bool = False,
    trace: bool = False,
    guesses_doubled: bool = False,
    part: str | None = None,
    warm_l2: bool = False,
) -> Iterator[Timing]:
    """Models the time of every twin launch that this thread makes in a `with` block.

    Args:
        computes: Whether the kernels compute their results. Otherwise they write nothing, and read only their
            scalars and int64 from global memory. A kernel that branches on other values in its UB needs this.
        trace: Whether to keep a timeline: the first 200,000 slices of each launch's first three cores.
        guesses_doubled: Whether to double the constants that no measurement covers.
        part: CANN's name of the chip to model, such as "Ascend950PR_9579". Tiling code sees its cores. The
            default is the Ascend910_9382 for an A3 kernel, and the Ascend950DT_9582 for an A5 kernel.
        warm_l2: Whether each launch finds L2 as the same launch would have left it, like in a benchmark that
            repeats one call. Otherwise it finds L2 empty.

    Yields:
        An object that is filled in when the block ends. Its `time_us` is the total time in microseconds, and
        its `busy_us` gives the busy time of each pipe.
    """
    library = _library()
    row = -1 if part is None else part_named(part).row
    if not library.twinModelBegin(computes, guesses_doubled, warm_l2, TRACE_SLICES if trace else 0, row):
        raise RuntimeError("modelled() cannot be nested")
    timing = Timing()
    try:
        yield timing
    finally:
        answer = library.twinModelEnd().decode(errors="surrogateescape")
    timing.launches += [_launch(json.loads(line)) for line in answer.split("\n") if line]


def peaks(soc: str) -> tuple[float, float, float]:
    """Those of a part, or of the default part of "a3" or "a5"."""
    defaults = {part.soc: part for part in parts().values() if part.is_default}
    return (defaults.get(soc) or part_named(soc)).peaks


def part_named(name: str) -> Part:
    if name not in parts():
        raise ValueError(f"part: got {name!r}, expected one of {', '.join(parts())}")
    return parts()[name]


@functools.cache
def parts() -> dict[str, Part]:
    """By CANN's names."""
    named = {}
    for row, each in enumerate(json.loads(_library().twinModelParts())):
        sizes = each["cube_cores"], each["megahertz"], each["l2_mib"]
        part = Part(each["chip"].lower(), bool(each["default"]), *sizes, tuple(each["peaks"]), row)
        named.update(dict.fromkeys(each["names"].split(), part))
    return named


@functools.cache
def _library() -> ctypes.CDLL:
    library = runtime.library()
    library.twinModelBegin.argtypes = [ctypes.c_bool] * 3 + [ctypes.c_uint64, ctypes.c_int]
    library.twinModelBegin.restype = ctypes.c_bool
    library.twinModelEnd.restype = ctypes.c_char_p
    library.twinModelParts.restype = ctypes.c_char_p
    return library


def _launch(answer: dict[str, Any]) -> Launch:
    megahertz, launch_us = answer["megahertz"], answer["launch_us"]
    busy = {"memory": answer["memory"][1], "L2": answer["l2"][1]}
    cores = {"cube": 0, "vector": 0}
    for cube, cycles in answer["cores"]:
        cores[_kind(cube)] += 1
        for pipe, each in zip(runtime.PIPES, cycles, strict=True):
            name = f"{_kind(cube)} {pipe}"
            busy[name] = max(busy.get(name, 0), each)
    sites = [
        Site(library, offset, call, f"{_kind(cube)} {pipe}", *totals)
        for library, offset, call, cube, pipe, *totals in answer["sites"]
    ]
    return Launch(
        time_us=launch_us + answer["cycles"] / megahertz,
        launch_us=launch_us,
        megahertz=megahertz,
        cores=cores,
        busy_us={name: cycles / megahertz for name, cycles in busy.items() if cycles},
        memory_bytes=answer["memory"][0],
        l2_bytes=answer["l2"][0],
        sites=sites,
        slices=[
            Slice(core, sites[site], launch_us + start / megahertz, launch_us + end / megahertz)
            for core, site, start, end in answer["slices"]
        ],
    )


def _kind(cube: bool) -> str:
    return "cube" if cube else "vector"
