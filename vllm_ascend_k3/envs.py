"""Every environment variable of the package, with its default and meaning. Loads neither torch nor vLLM."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple


class Variable(NamedTuple):
    """A row of the manual's table. Both fields are Markdown."""

    default: str
    description: str


VARIABLES: dict[str, Variable] = {
    (LAYERS := "VLLM_ASCEND_K3_LAYERS"): Variable(
        "`kda,mla_prolog,state_copy,kda_sublayer,attn_residual,moe_front,shared_experts,moe_tail`",
        "The layers that the plugin serves on Ascend. You can also name `situ`, `expert_ffn`, `router` and"
        " `mla_decode`. If a layer that you name cannot be served, the server does not start. Changes to"
        " the defaults, such as `+router,-moe_tail`, let a layer fall back instead. `stock` keeps"
        " vllm-ascend's layers, and `none` turns the plugin off. The host platform always runs all layers.",
    ),
    (BACKEND := "VLLM_ASCEND_K3_BACKEND"): Variable(
        "unset",
        "The backend to use, with no fallback: `ascendc`, `triton` or `torch`. It outranks the next three"
        " variables. All four take `backend` and `operator=backend` entries, separated by commas.",
    ),
    (PRIORITY := "VLLM_ASCEND_K3_PRIORITY"): Variable("unset", "These backends are tried first."),
    (ALLOW := "VLLM_ASCEND_K3_ALLOW"): Variable("unset", "Only these backends may run."),
    (DENY := "VLLM_ASCEND_K3_DENY"): Variable("unset", "These backends may not run."),
    (LOG_DISPATCH := "VLLM_ASCEND_K3_LOG_DISPATCH"): Variable(
        "`0`", "`1` logs each new choice of a backend, with its reason."
    ),
    (SKIP_VERSION_CHECK := "VLLM_ASCEND_K3_SKIP_VERSION_CHECK"): Variable(
        "`0`", "`1` uses the plugin's layers with versions of vLLM and vllm-ascend that were not tested."
    ),
    (TRIAL_TIMEOUT := "VLLM_ASCEND_K3_TRIAL_TIMEOUT"): Variable(
        "`120`",
        "The seconds that one operator may take in the trial at start-up, which include compiling its Triton"
        " kernels. The whole trial gets twice that.",
    ),
    (CACHE := "VLLM_ASCEND_K3_CACHE"): Variable(
        "`~/.cache/vllm_ascend_k3`",
        "The folder for the trial's results, and for the kernels that the twin compiles or downloads. The"
        " default follows `XDG_CACHE_HOME`.",
    ),
    (PLATFORM := "VLLM_ASCEND_K3_PLATFORM"): Variable(
        "`auto`", "`auto` selects the host platform if vLLM finds no device. `host` always selects it."
    ),
    (SOC := "VLLM_ASCEND_K3_SOC"): Variable(
        "`a3`",
        "The chip that the twin stands in for: `a3` or `a5`. If it is set, the NPU build is for that chip.",
    ),
    # The twin's C++ reads this one, and setup.py the last two.
    "VLLM_ASCEND_K3_TWIN_CHECKS": Variable("`0`", "`1` adds the twin's slower checks. The tests set it."),
    "VLLM_ASCEND_K3_BUILD_NPU": Variable("`1`", "With `0`, `pip install` builds no operators for an NPU."),
    "VLLM_ASCEND_K3_BUILD_TWIN": Variable("`1`", "With `0`, `pip install` does not build the twin."),
}
DISPATCH = (BACKEND, PRIORITY, ALLOW, DENY)

_DAY = 24 * 60 * 60


def get(name: str) -> str:
    """An empty variable counts as unset."""
    return os.environ.get(name, "")


@contextmanager
def overridden(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


def register() -> None:
    """vLLM warns of each VLLM_* variable that it does not know, and so still does of a misspelt one."""
    from vllm.envs import environment_variables

    environment_variables.update({name: partial(os.getenv, name) for name in VARIABLES})


def given() -> dict[str, str]:
    """Those that are set, the misspelt ones too."""
    return {name: value for name, value in sorted(os.environ.items()) if name.startswith("VLLM_ASCEND_K3_")}


def skips_version_check() -> bool:
    value = get(SKIP_VERSION_CHECK).strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"{SKIP_VERSION_CHECK}: got {value!r}, expected 0 or 1")
    return value == "1"


def trial_timeout() -> float:
    value = get(TRIAL_TIMEOUT) or "120"
    try:
        seconds = float(value)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= _DAY:
        raise ValueError(f"{TRIAL_TIMEOUT}: got {value!r}, expected seconds above 0 and up to {_DAY}")
    return seconds


def cache_folder() -> Path:
    default = Path(get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vllm_ascend_k3"
    folder = Path(get(CACHE) or default).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return folder
