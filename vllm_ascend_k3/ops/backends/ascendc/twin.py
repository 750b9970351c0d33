"""The CPU twin: which of its libraries to open, and how to read what it says."""

import ctypes
import functools
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from vllm_ascend_k3.errors import CommandError

SOC_VARIABLE = "VLLM_ASCEND_K3_SOC"
SOCS = ("a3", "a5")
PIPES = ("S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX")
FOLDER = Path(__file__).parent
NOT_BUILT = "the twin is not built: run `pip install -v .` in the checkout, with g++ 11 or later"

_SITE = re.compile(r"<([^\n]+)>\+(0x[0-9a-f]+)")


class PipeCount(NamedTuple):
    instructions: int
    bytes_read: int
    bytes_written: int


def soc() -> str:
    name = os.environ.get(SOC_VARIABLE) or SOCS[0]
    if name not in SOCS:
        raise ValueError(f"{SOC_VARIABLE}: got {name!r}, expected one of {', '.join(SOCS)}")
    return name


def library_path(soc: str) -> Path:
    return FOLDER / f"libk3_twin_{soc}.so"


@functools.cache
def is_built(soc: str) -> bool:
    return library_path(soc).exists()


def open_runtime() -> ctypes.CDLL:
    path = FOLDER / "libascend_twin.so"
    if not path.exists():
        raise CommandError(NOT_BUILT)
    return ctypes.CDLL(str(path))


def last_tally() -> dict[str, PipeCount]:
    """What each pipe did in the last launch, summed over the cores."""
    counts = (ctypes.c_uint64 * 3 * len(PIPES))()
    open_runtime().twinLastTally(counts)
    return {pipe: PipeCount(*count) for pipe, count in zip(PIPES, counts, strict=True)}


def with_source_lines(report: str) -> str:
    """Turns each code address into the kernel's lines that led there, the innermost first."""
    if shutil.which("addr2line") is None:
        return report

    def lines(site: re.Match[str]) -> str:
        command = ["addr2line", "--inlines", "--exe", site[1], site[2]]
        frames = subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()
        ours = [
            frame.split(" (")[0] for frame in frames if "twin/include/" not in frame and "??" not in frame
        ]
        return "\n      from ".join(re.sub(r".*?(?=csrc/)", "", frame, count=1) for frame in ours) or site[0]

    return _SITE.sub(lines, report)
