"""A preset's `options`: their spellings, and which of them `vllm serve` has."""

from pathlib import Path
from typing import Any

from vllm_ascend_k3.recipes.schema import Options, RecipeError, unknown

# Each with its choices, if it has some. Asking vLLM would take half a minute; a test compares the two.
SERVE_FLAGS = {
    name: choices
    for name, *choices in (word.split("|") for word in Path(__file__).with_suffix(".txt").read_text().split())
}
FLAG = "flag of `vllm serve`"

# Second names that vLLM has for flags that `fit` reads.
_SYNONYMS = {
    "device_memory_utilization": "gpu_memory_utilization",
    "disable_prefix_caching": "no_enable_prefix_caching",
}
# Flags that follow from other fields, by the start of their names.
_DERIVED = {
    "tensor_parallel_size": "a role's tp",
    "pipeline_parallel_size": "a role's pp",
    "data_parallel_external_lb": "a role's external_lb",
    "data_parallel_": "a role's dp",
    "enable_expert_parallel": "a role's expert_parallel",
    "disable_expert_parallel": "a role's expert_parallel",
    "speculative_config": "draft",
    "spec_": "draft",
    "use_replayssm": "draft.replay",
    "kv_transfer_config": "roles, connector and store",
}
_NOT_DERIVED = {"data_parallel_coordinator_startup_timeout_seconds"}
_PLACED = {"host", "port", "headless", "model", "nnodes", "node_rank", "config"}
_PREFILL_CP = "prefill_context_parallel_size"
# These say what the rendered commands do anyway.
_DEFAULTS = dict.fromkeys(["pipeline_parallel_size", _PREFILL_CP, "nnodes"], 1) | {
    "data_parallel_backend": "mp"
}


def spelled(where: str, options: dict[str, Any]) -> dict[str, Any]:
    """An option may be written as on vLLM's command line, and has one name from here on."""
    found: dict[str, Any] = {}
    for flag, value in options.items():
        first, *keys = flag.split(".")
        name = first.lstrip("-").replace("-", "_")
        name = _SYNONYMS.get(name, name)
        if name.startswith("no_") and name[3:] in SERVE_FLAGS:
            if value is not None and not isinstance(value, bool):
                raise RecipeError(f"{where}.{flag}", "it must be true or false")
            name, value = name[3:], None if value is None else not value
        *parents, last = name, *keys
        holder = found
        for key in parents:
            if not isinstance(inner := holder.get(key, {}), dict):
                raise RecipeError(where, f"an option is given twice, in two spellings: {name}")
            holder[key] = holder = dict(inner)  # A copy, since an alias may share it.
        if last in holder:
            raise RecipeError(where, f"an option is given twice, in two spellings: {name}")
        holder[last] = value
    return found


def check(where: str, options: Options) -> None:
    for name, value in (options.model_extra or {}).items():
        if name in _NOT_DERIVED or (name, value) in _DEFAULTS.items():
            continue
        if source := next((field for start, field in _DERIVED.items() if name.startswith(start)), None):
            raise RecipeError(f"{where}.{name}", f"it follows from {source}; set that")
        if name in _PLACED:
            raise RecipeError(f"{where}.{name}", "each node's follows from model, roles and cluster")
        if name == _PREFILL_CP:
            problem = "a preset cannot place prefill context parallelism; use a role's pp for long prompts"
            raise RecipeError(f"{where}.{name}", problem)
        if name not in SERVE_FLAGS:
            raise RecipeError(f"{where}.{name}", unknown(name, SERVE_FLAGS, FLAG))
        if isinstance(value, str) and (choices := SERVE_FLAGS[name]) and value not in choices:
            raise RecipeError(f"{where}.{name}", unknown(value, choices, "choice of this flag"))
