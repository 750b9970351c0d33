"""The package's environment variables. Loads neither torch nor vLLM."""

import math
import os
from functools import partial
from pathlib import Path

PREFIX = "VLLM_ASCEND_K3_"
LAYERS = "VLLM_ASCEND_K3_LAYERS"
SKIP_VERSION_CHECK = "VLLM_ASCEND_K3_SKIP_VERSION_CHECK"
TRIAL_TIMEOUT = "VLLM_ASCEND_K3_TRIAL_TIMEOUT"
CACHE = "VLLM_ASCEND_K3_CACHE"

NAMES = (
    LAYERS,
    SKIP_VERSION_CHECK,
    TRIAL_TIMEOUT,
    CACHE,
    "VLLM_ASCEND_K3_BACKEND",
    "VLLM_ASCEND_K3_PRIORITY",
    "VLLM_ASCEND_K3_ALLOW",
    "VLLM_ASCEND_K3_DENY",
    "VLLM_ASCEND_K3_LOG_DISPATCH",
    "VLLM_ASCEND_K3_PLATFORM",
    "VLLM_ASCEND_K3_SOC",
    "VLLM_ASCEND_K3_TWIN_CHECKS",
    "VLLM_ASCEND_K3_BUILD_NPU",
    "VLLM_ASCEND_K3_BUILD_TWIN",
)

_DAY = 24 * 60 * 60


def register() -> None:
    """vLLM warns of each VLLM_* variable that it does not know, and so still does of a misspelt one."""
    from vllm.envs import environment_variables

    environment_variables.update({name: partial(os.getenv, name) for name in NAMES})


def given() -> dict[str, str]:
    return {name: value for name, value in sorted(os.environ.items()) if name.startswith(PREFIX)}


def skips_version_check() -> bool:
    value = os.environ.get(SKIP_VERSION_CHECK, "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"{SKIP_VERSION_CHECK}: got {value!r}, expected 0 or 1")
    return value == "1"


def trial_timeout() -> float:
    """Seconds for one operator, which include compiling its Triton kernels."""
    value = os.environ.get(TRIAL_TIMEOUT) or "120"
    try:
        seconds = float(value)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= _DAY:
        raise ValueError(f"{TRIAL_TIMEOUT}: got {value!r}, expected seconds above 0 and up to {_DAY}")
    return seconds


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vllm_ascend_k3"
    folder = Path(os.environ.get(CACHE) or default).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return folder
