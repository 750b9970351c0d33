"""The CPU twin: which of its libraries to open."""

import ctypes
import functools
from pathlib import Path

from vllm_ascend_k3 import envs
from vllm_ascend_k3.errors import CommandError
from vllm_ascend_k3.twin.installation import FOLDER, NOT_BUILT

SOCS = ("a3", "a5")
PIPES = ("S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX")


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
