"""Whether a `config.json` describes K3, at any size. vLLM's class for it also describes K3's relatives."""

import re
from math import isfinite
from typing import Any

from vllm_ascend_k3.checkpoint.errors import CheckpointError
from vllm_ascend_k3.checkpoint.layout import (
    MAX_LAYERS,
    Config,
    head_counts,
    is_moe_layer,
    mtp_layers,
    section,
    size,
    text_config,
    text_prefix,
)

# Each of these adds tensors or changes the cache. vLLM takes a missing one as off.
_ALWAYS_ON = ("mla_use_nope", "mla_use_output_gate", "latent_moe_use_norm")
_ALWAYS_OFF = ("index_topk", "sliding_window", "tie_word_embeddings")
# These are vLLM's defaults too.
_VISION = {
    "attn_bias": False,
    "linear_bias": False,
    "patch_embed_proj_bias": False,
    "norm_type": "rmsnorm",
    "mlp_type": "mlp2",
    "mm_projector_type": "patchmergerv2",
}
_NUMBERS = ("rms_norm_eps", "routed_scaling_factor", "activation_situ_beta", "activation_situ_linear_beta")
# These change no size. vLLM fails on another value, or takes the text "false" as true.
_CHOICES = {
    "dtype": ("bfloat16", "float16", "float32", None),
    "hidden_act": ("situ", "silu"),
    "moe_router_activation_func": ("sigmoid", "softmax"),
    "moe_renormalize": (True, False),
    "use_grouped_topk": (True, False),
}
# Other models' names for `num_experts`, which pruning tools write.
_EXPERT_COUNT = re.compile(r"((n|num)_)?((routed|local)_)?experts(_(per|by)_layer|_list)?")
# vLLM's default.
_POSITIONS = 4096


def check_architecture(config: Config) -> None:
    """Raises, with the field's name, if `layout` would give another model's tensors or vLLM would fail."""
    text = text_config(config)
    if text.get("dsa_config") is not None:
        raise CheckpointError(
            "config.json has dsa_config, so this is K3.1. Only K3's weights and cache can be worked out"
        )
    _check_names(config)
    for name in _ALWAYS_ON:
        _require(text, name, text.get(name) == 1, "true")
    for name in _ALWAYS_OFF:
        _require(text, name, not text.get(name), "none")
    for name in _NUMBERS:
        _require(text, name, _is_number(text.get(name)), "a number")
    for name, choices in _CHOICES.items():
        _require(text, name, text.get(name, choices[0]) in choices, repr(choices[0]))
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        _require(text, name, not isinstance(text.get(name), str | float), "an integer")
    size(text, "attn_res_block_size")
    max_positions(text)
    head_counts(text)
    _check_kda(section(text, "linear_attn_config"))
    _check_experts(text)
    if text_prefix(config):
        vision = section(config, "vision_config")
        for name, value in _VISION.items():
            _require(vision, name, vision.get(name, value) == value, repr(value))


def max_positions(text: Config) -> int:
    return size(text, "max_position_embeddings", _POSITIONS)


def other_expert_counts(text: Config) -> list[str]:
    """The fields besides `num_experts` that count a layer's routed experts."""
    return [name for name in text if name != "num_experts" and _EXPERT_COUNT.fullmatch(name)]


def _check_names(config: Config) -> None:
    model_type, architecture = (
        ("kimi_k3", "KimiK3ForConditionalGeneration")
        if text_prefix(config)
        else ("kimi_linear", "KimiLinearForCausalLM")
    )
    _require(config, "model_type", config.get("model_type") == model_type, repr(model_type))
    _require(config, "architectures", config.get("architectures") == [architecture], repr([architecture]))


def _check_kda(kda: Config) -> None:
    _require(kda, "use_full_rank_gate", kda.get("use_full_rank_gate") == 1, "true")
    _require(kda, "gate_lower_bound", _is_number(kda.get("gate_lower_bound")), "a number")
    for name in ("kda_layers", "full_attn_layers"):
        layers = kda.get(name)
        valid = isinstance(layers, list) and all(type(x) is int and 1 <= x <= MAX_LAYERS for x in layers)
        _require(kda, name, valid, f"a list of layers, from 1 to the limit of {MAX_LAYERS:,},")
    if both := set(kda["kda_layers"]) & set(kda["full_attn_layers"]):
        raise CheckpointError(f"config.json: layer {min(both)} is in both kda_layers and full_attn_layers")


def _check_experts(text: Config) -> None:
    experts = size(text, "num_experts")
    groups = size(text, "num_expert_group", 1)
    if experts % groups:
        raise CheckpointError(f"config.json: num_expert_group {groups} does not divide the {experts} experts")
    if (chosen := size(text, "topk_group", 1)) > groups:
        raise CheckpointError(f"config.json: topk_group is {chosen}, and num_expert_group only {groups}")
    if (top_k := size(text, "num_experts_per_token")) > (offered := experts // groups * chosen):
        raise CheckpointError(
            f"config.json: num_experts_per_token is {top_k}, and a token has only {offered} to choose from"
        )
    moe_layers = [index for index in range(mtp_layers(text).start) if is_moe_layer(text, index)]
    for name in other_expert_counts(text):
        counts = found if isinstance(found := text[name], list) else [found]
        if len(counts) > max(moe_layers, default=0):  # It has the dense layers too.
            counts = [counts[index] for index in moe_layers]
        if found is not None and any(count != experts for count in counts):
            raise CheckpointError(
                f"config.json: {name} is {found!r:.40}. vLLM and vllm-ascend do not read it, and give every "
                f"layer num_experts, which is {experts}"
            )


def _is_number(value: Any) -> bool:
    return value is None or type(value) is int or (type(value) is float and isfinite(value))


def _require(holder: Config, name: str, holds: bool, expected: str) -> None:
    if not holds:
        raise CheckpointError(f"config.json: {name} is {holder.get(name)!r:.80}, and K3 has {expected} there")
