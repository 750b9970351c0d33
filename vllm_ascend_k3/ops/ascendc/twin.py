"""The CPU twin: which of its libraries to open."""

import functools
from pathlib import Path

from vllm_ascend_k3 import envs
from vllm_ascend_k3.twin.installation import FOLDER

SOCS = ("a3", "a5")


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
