"""The CPU twin: which of its libraries to open, and what its last launch did."""

import ctypes
import functools
from pathlib import Path
from typing import NamedTuple

from vllm_ascend_k3 import envs
from vllm_ascend_k3.errors import CommandError
from vllm_ascend_k3.twin.installation import FOLDER, NOT_BUILT

SOCS = ("a3", "a5")
PIPES = ("S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX")


class PipeCount(NamedTuple):
    instructions: int
    bytes_read: int
    bytes_written: int


def soc() -> str:
    name = envs.get(envs.SOC) or SOCS[0]
    if name not in SOCS:
        raise ValueError(f"{envs.SOC}: got {name!r}, expected one of {', '.join(SOCS)}")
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
