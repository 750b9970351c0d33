"""Adapts a server's command to vllm-ascend alone, for a preset that turns the plugin off."""

from typing import Any

from vllm_ascend_k3.kv_transfer import CONNECTOR
from vllm_ascend_k3.recipes.merging import merged
from vllm_ascend_k3.recipes.schema import Recipe, RecipeError, Role
from vllm_ascend_k3.recipes.sizes import sizes_of

# The router passes on one offer for a request. With vllm-ascend's connector, every prompt of a list would
# read it, and all sequences but one might read it after that one has released the blocks.
ONE_SEQUENCE = {"VLLM_MAX_N_SEQUENCES": "1", "VLLM_MAX_COMPLETION_PROMPTS": "1"}
_RECOMPUTE = "recompute_scheduler_enable"


def handoff_environment(recipe: Recipe) -> dict[str, str]:
    """For the servers of a handoff that is vllm-ascend's alone. Raises if it would give wrong replies."""
    if "decode" not in recipe.roles or not any(map(recipe.is_off, recipe.roles)):
        return {}
    for kind, role in recipe.roles.items():
        for name in ONE_SEQUENCE.keys() & role.environment.keys():
            if role.environment[name] != ONE_SEQUENCE[name]:
                problem = "without the plugin, a handoff gives wrong text for more than one sequence"
                raise RecipeError(f"roles.{kind}.environment.{name}", problem)
    if _recomputes(recipe.roles["decode"]):
        raise RecipeError(
            recipe.field_of("decode", "additional_config"),
            f"{_RECOMPUTE} ends replies early for a proxy to send again, which the router does not do",
        )
    return ONE_SEQUENCE


def _recomputes(role: Role) -> bool:
    settings = role.options.additional_config
    scheduler = settings.get("scheduler_config")
    value = (settings | (scheduler if isinstance(scheduler, dict) else {})).get(_RECOMPUTE, False)
    return str(value).lower() not in ("false", "0")


def with_stock_connectors(config: dict[str, Any]) -> dict[str, Any]:
    """`config` is a value of `--kv-transfer-config` with ours. vllm-ascend refuses its "recompute"."""
    extra = config["kv_connector_extra_config"]
    connectors = list(map(_stock_connector, extra.get("connectors", [config])))
    if len(connectors) == 1 and extra.get("flash_mla", True):
        return connectors[0]
    # Inside a MultiConnector, even of one, it goes without FlashMLA. It does not compare the sides' pages.
    wrapped = {"kv_connector": "MultiConnector", "kv_role": config["kv_role"]}
    return wrapped | {"kv_connector_extra_config": {"connectors": connectors}}


def _stock_connector(ours: dict[str, Any]) -> dict[str, Any]:
    """vllm-ascend's in place of one of ours, with the settings that the two share."""
    if ours["kv_connector"] == CONNECTOR:
        name, shared, extra = "MooncakeConnectorV2", ["kv_lease_duration"], {}
    else:
        # Without `load_async` it computes on after a load that has failed.
        name, shared = "AscendStoreConnector", ["lookup_rpc_port", "backend"]
        extra = {"backend": "mooncake", "load_async": True}
    kept = {key: value for key, value in ours["kv_connector_extra_config"].items() if key in shared}
    return ours | {"kv_connector": name, "kv_connector_extra_config": extra | kept}


def with_workarounds(options: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    """The plugin lets two formats load that vllm-ascend 0.35.0rc1 refuses. These flags do the same."""
    if recipe.model.format == "bf16":
        # vLLM misses a parameter in the checkpoint that vllm-ascend derives after loading.
        return merged({"model_loader_extra_config": {"enable_weights_track": False}}, options)
    if recipe.model.format == "mxfp4" and "text_config" in sizes_of(recipe).config:
        # By this field vLLM renames the quantisation to one that vllm-ascend lacks. vllm-ascend reads
        # the format of each group of weights, which stays.
        override = {"text_config": {"quantization_config": {"format": "mixed-precision"}}}
        return merged({"hf_overrides": override}, options)
    return options
