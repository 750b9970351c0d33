"""Starts the script in a process of its own, since a kernel may crash or never end, and gathers its rows."""

import contextlib
import fcntl
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

from vllm_ascend_k3 import envs
from vllm_ascend_k3.bench.model import Timing
from vllm_ascend_k3.bench.script.recorder import Case, Outcome

# For the script to clean up after Ctrl-C. Inside a kernel it sees no signal.
_GRACE_SECONDS = 2


@dataclass
class Row:
    case: Case
    launches: int = 0
    ended: int = 0
    faults: int = 0
    # Of the first fault.
    report: str = ""
    # Of the first timed launch.
    timing: Timing | None = None
    least_us: float = math.inf
    most_us: float = 0
    total_us: float = 0

    def add(self, outcome: Outcome) -> None:
        self.ended += 1
        self.faults += bool(outcome.report)
        self.report = self.report or outcome.report
        self.timing = self.timing or outcome.timing
        if outcome.time_us is not None:
            self.least_us = min(self.least_us, outcome.time_us)
            self.most_us = max(self.most_us, outcome.time_us)
            self.total_us += outcome.time_us


def run_script(
    command: Sequence[str], *, soc: str | None, part: str | None, trace: bool
) -> tuple[list[Row], int]:
    """The rows, in the order of their first launches, and the script's status as `subprocess` gives it."""
    with tempfile.TemporaryFile() as records:
        file = records.fileno()
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
        options = str(file), soc or "", part or "", "trace" if trace else ""
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __package__, *options, *command],
            env={**os.environ, envs.SOC: soc} if soc else None,
            pass_fds=[file],
        )
        status = _wait(process)
        records.seek(0)
        return _rows(records), status


def _wait(process: subprocess.Popen[bytes]) -> int:
    try:
        return process.wait()
    except KeyboardInterrupt:
        with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            process.wait(_GRACE_SECONDS)
        process.kill()
        process.wait()
        return -signal.SIGINT


def _rows(records: IO[bytes]) -> list[Row]:
    rows: dict[Case, Row] = {}
    # A process that is killed may leave half a record.
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            case, outcome = pickle.load(records)
            row = rows.setdefault(case, Row(case))
            if outcome is None:
                row.launches += 1
            else:
                row.add(outcome)
    return list(rows.values())
