"""Inside the script's process: times each launch, and records it in a file that outlives a crash."""

import contextlib
import inspect
import os
import pickle
import sysconfig
import traceback
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import vllm_ascend_k3
from vllm_ascend_k3.bench.model import Timing, modelled
from vllm_ascend_k3.twin.runtime import Call, Observer, TwinError

# Of one line. Its further cases share a row.
MOST_CASES = 10
# About 300 MB of a trace.
MOST_SLICES = 2_000_000

_LIBRARIES = (
    "<",  # As in "<frozen runpy>".
    *(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "purelib", "platlib")),
    os.path.join(vllm_ascend_k3.__path__[0], ""),
)


class Case(NamedTuple):
    """What the launches of one row have in common."""

    # The launch's own line, then those of the calls that led to it.
    source: tuple[str, ...]
    kernel: str
    # Or the part, if one was chosen.
    soc: str
    checks: bool
    # The first tensor's. None in the row for a line's further cases.
    shape: tuple[int, ...] | None = None
    # Of the compiled kernel, all shapes, and the attributes or the tiling.
    fingerprint: int = 0


class Outcome(NamedTuple):
    # None after a fault, and inside a `modelled` block of the script's own.
    time_us: float | None = None
    # Only of a case's first timed launch, so that a loop costs little.
    timing: Timing | None = None
    report: str = ""


class Recorder(Observer):
    """Writes a pickle of `(case, None)` before each launch, and one of `(case, outcome)` after it."""

    def __init__(self, file: int, script: str, soc: str | None, part: str | None, trace: bool) -> None:
        self.last_fault: TwinError | None = None
        self._file, self._script, self._soc, self._part = file, script, soc, part
        self._slices_left = MOST_SLICES if trace else 0
        self._cases: dict[Case, set[Case]] = defaultdict(set)
        self._timed: set[Case] = set()

    def soc(self, named: str) -> str:
        return self._soc or named

    def tiling(self) -> contextlib.AbstractContextManager:
        """Host code must see the part's cores."""
        return self._modelled(trace=False)

    @contextlib.contextmanager
    def launching(self, call: Call, kernels: int, name: str, checks: bool) -> Iterator[None]:
        case = self._case(call, kernels, name, checks)
        is_first = case not in self._timed
        try:
            with self._modelled(trace=is_first and self._slices_left > 0) as timing:
                self._write(case, None)
                yield
        except TwinError as fault:
            self.last_fault = fault
            self._write(case, Outcome(report=str(fault)))
            raise
        if not timing.launches:
            return self._write(case, Outcome())
        self._timed.add(case)
        self._slices_left -= len(timing.launches[0].slices)
        self._write(case, Outcome(timing.time_us, timing if is_first else None))

    @contextlib.contextmanager
    def _modelled(self, *, trace: bool) -> Iterator[Timing]:
        with contextlib.ExitStack() as stack:
            try:
                timing = stack.enter_context(modelled(computes=True, trace=trace, part=self._part))
            except RuntimeError:  # The script has a block of its own, which must get the launch.
                timing = Timing()
            yield timing

    def _case(self, call: Call, kernels: int, name: str, checks: bool) -> Case:
        line = Case(self._source(), name, self._part or call.soc, checks)
        fingerprint = hash(repr((kernels, call.shapes, call.settings)))
        case = line._replace(shape=next(iter(call.shapes), ()), fingerprint=fingerprint)
        if len(known := self._cases[line]) < MOST_CASES:
            known.add(case)
        return case if case in known else line

    def _source(self) -> tuple[str, ...]:
        lines = [
            f"{os.path.basename(file)}:{number}"
            for frame, number in traceback.walk_stack(inspect.currentframe())
            if (file := frame.f_code.co_filename) == self._script or not file.startswith(_LIBRARIES)
        ]
        # A recursion repeats its lines, and a pool's thread may have none.
        return tuple(dict.fromkeys(lines or [Path(self._script).name]))

    def _write(self, case: Case, outcome: Outcome | None) -> None:
        # In one piece, since threads and forked processes share the file.
        os.write(self._file, pickle.dumps((case, outcome)))
