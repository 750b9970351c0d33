"""What a server's command needs when `VLLM_ASCEND_K3_LAYERS=none` leaves it to vllm-ascend alone."""

from typing import Any

from vllm_ascend_k3.deploy.recipes.loading import merged
from vllm_ascend_k3.deploy.recipes.schema import Recipe
from vllm_ascend_k3.deploy.recipes.sizes import sizes_of


def stock_handoff(recipe: Recipe) -> dict[str, Any]:
    """vllm-ascend's connector in place of ours. The lease is the one setting that the two share."""
    settings = recipe.connector.model_dump(include={"kv_lease_duration"}, exclude_none=True)
    return {"kv_connector": "MooncakeConnectorV2", "kv_connector_extra_config": settings}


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
