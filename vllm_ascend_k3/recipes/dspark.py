"""A DSpark draft's sizes, from its `config.json` in vLLM's own form or in the speculators format."""

from pathlib import Path

from vllm_ascend_k3.checkpoint.errors import CheckpointError
from vllm_ascend_k3.checkpoint.folder import CONFIG
from vllm_ascend_k3.checkpoint.formats import DESCRIPTION, read_json
from vllm_ascend_k3.checkpoint.layout import MAX_LAYERS, Config, section, size

_SLIDING, _FULL = "sliding_attention", "full_attention"
# What we read from the top of a speculators config. The rest is in `transformer_layer_config`.
_SPECULATORS_FIELDS = ("draft_vocab_size", "markov_rank", "target_hidden_size", "quantization_config")


def read_draft(folder: Path) -> Config:
    """Its config in vLLM's own form."""
    config = read_json(folder / CONFIG)
    if (folder / DESCRIPTION).exists():
        config["quantization_config"] = {"quant_method": "ascend"}
    if "speculators_config" not in config:
        return config
    if (kind := config.get("speculators_model_type")) != "dspark":
        raise CheckpointError(f"config.json: speculators_model_type is {kind!r:.80}; supported: 'dspark'")
    taps = _layer_ids(config, "aux_hidden_state_layer_ids")
    return {
        **section(config, "transformer_layer_config"),
        **{name: config[name] for name in _SPECULATORS_FIELDS if config.get(name) is not None},
        "target_layer_ids": [tap - 1 for tap in taps],
        "sample_from_anchor": config.get("sample_from_anchor", False),
        "use_sliding_window": True,  # In this format `layer_types` alone decides.
    }


def is_gqa(draft: Config) -> bool:
    return "kv_lora_rank" not in draft


def cached_numbers(config: Config, tp: int) -> int:
    """What one attention layer keeps of a token, on one NPU."""
    if is_gqa(config):
        return 2 * max(size(config, "num_key_value_heads") // tp, 1) * size(config, "head_dim")
    return size(config, "kv_lora_rank") + size(config, "qk_rope_head_dim")


def sliding_layers(draft: Config) -> tuple[int, int]:
    """How many of its layers have a sliding window, and that window. The MLA draft has none."""
    if (layers := size(draft, "num_hidden_layers")) > MAX_LAYERS:
        raise CheckpointError(f"config.json: num_hidden_layers is above the limit of {MAX_LAYERS:,}")
    if not is_gqa(draft):
        return 0, 0
    types, dflash = draft.get("layer_types") or [_FULL] * layers, _dflash_config(draft)
    if not isinstance(types, list) or len(types) != layers or any(x not in (_SLIDING, _FULL) for x in types):
        raise CheckpointError(
            f"config.json: layer_types is {types!r:.80}; each of {layers} layers needs {_SLIDING} or {_FULL}"
        )
    if not (sliding := types.count(_SLIDING) or layers * bool(dflash.get("use_swa"))):
        return 0, 0
    if "swa_window_size" in dflash:
        return sliding, size(dflash, "swa_window_size")
    if not draft.get("use_sliding_window"):
        raise CheckpointError("config.json: use_sliding_window is off, so the sliding layers have no window")
    return sliding, size(draft, "sliding_window")


def parameters(draft: Config, tp: int, *, rotated: bool, pipelined: bool) -> int:
    """Its matrices. It shares the target's embedding and head, unless those are in another basis or stage."""
    hidden, vocabulary = size(draft, "hidden_size"), size(draft, "vocab_size")
    heads = size(draft, "num_attention_heads") // tp
    layer = hidden * (cached_numbers(draft, tp) + 3 * size(draft, "intermediate_size") // tp)
    if is_gqa(draft):
        layer += 2 * hidden * heads * size(draft, "head_dim")
    else:
        nope, rope, value = (size(draft, f"{part}_head_dim") for part in ("qk_nope", "qk_rope", "v"))
        layer += size(draft, "q_lora_rank") * (hidden + heads * (nope + rope))
        layer += heads * (size(draft, "kv_lora_rank") * (nope + value) + value * hidden)
    layers = size(draft, "num_hidden_layers")
    holder = draft if draft.get("target_layer_ids") else _dflash_config(draft)
    taps = len(_layer_ids(holder, "target_layer_ids")) if holder.get("target_layer_ids") else layers
    context = taps * _optional(draft, "target_hidden_size", hidden) * hidden // (1 if is_gqa(draft) else tp)
    drafted = _optional(draft, "draft_vocab_size", vocabulary)
    markov = (vocabulary + drafted) * size(draft, "markov_rank")
    # A smaller vocabulary needs a head of its own.
    own_rows = (rotated or pipelined) * vocabulary + (rotated or drafted != vocabulary) * drafted
    return layers * layer + context + markov + own_rows * hidden // tp


def _optional(draft: Config, name: str, default: int) -> int:
    return default if draft.get(name) is None else size(draft, name)


def _dflash_config(draft: Config) -> Config:
    return section(draft, "dflash_config") if draft.get("dflash_config") else {}


def _layer_ids(config: Config, name: str) -> list[int]:
    found = config.get(name)
    if not isinstance(found, list) or not found or any(type(x) is not int for x in found):
        raise CheckpointError(f"config.json: {name} is {found!r:.80}, and a draft has a list of layers there")
    return found
