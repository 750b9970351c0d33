"""The weights of a plain K3 checkpoint, derived from its `config.json` alone."""

from typing import Any, NamedTuple

from vllm_ascend_k3.checkpoint.errors import CheckpointError

# What stands before the text model's names in a checkpoint with a vision tower.
LANGUAGE_MODEL = "language_model."
# Eleven times the released model's. Every name is held in memory.
MAX_EXPERTS_IN_ALL = 1_000_000
MAX_LAYERS = 1024
# Of any one width or count. The largest of the released model is its context of a million.
MAX_SIZE = 2**31 - 1

Config = dict[str, Any]
ROWS, COLUMNS = 0, 1


class Weight(NamedTuple):
    shape: tuple[int, ...]
    split: int | None = None  # The axis that tensor parallelism cuts.


Layout = dict[str, Weight]


def text_config(config: Config) -> Config:
    return section(config, "text_config") if "text_config" in config else config


def text_prefix(config: Config) -> str:
    return LANGUAGE_MODEL if "text_config" in config else ""


def section(config: Config, name: str) -> Config:
    if not isinstance(found := config.get(name), dict):
        raise CheckpointError(f"config.json: {name} is {found!r}, and K3 has an object there")
    return found


def size(config: Config, name: str, default: int | None = None) -> int:
    """A positive integer of the config. One whose default is 0 may be 0."""
    found = config.get(name, default)
    if type(found) is not int or found < (0 if default == 0 else 1):
        raise CheckpointError(f"config.json: {name} is {found!r:.80}, and K3 has a positive integer there")
    if found > MAX_SIZE:
        raise CheckpointError(f"config.json: {name} is above the limit of {MAX_SIZE:,}")
    return found


def is_kda_layer(text: Config, index: int) -> bool:
    if not isinstance(layers := section(text, "linear_attn_config").get("kda_layers"), list):
        raise CheckpointError(f"config.json: kda_layers is {layers!r}, and K3 has a list there")
    if len(layers) > MAX_LAYERS:
        raise CheckpointError(f"config.json: kda_layers is longer than the limit of {MAX_LAYERS:,}")
    return index + 1 in layers


def is_moe_layer(text: Config, index: int) -> bool:
    return index >= size(text, "first_k_dense_replace", 0) and index % size(text, "moe_layer_freq", 1) == 0


def head_counts(text: Config) -> dict[str, int]:
    """Tensor parallelism must divide both."""
    kda = section(text, "linear_attn_config")
    return {"MLA": size(text, "num_attention_heads"), "KDA": size(kda, "num_heads")}


def mtp_layers(text: Config) -> range:
    depth = size(text, "num_hidden_layers")
    end = depth + size(text, "num_nextn_predict_layers", 0)
    if end > MAX_LAYERS or end * size(text, "num_experts") > MAX_EXPERTS_IN_ALL:
        raise CheckpointError(
            f"config.json: the limits are {MAX_LAYERS:,} layers and {MAX_EXPERTS_IN_ALL:,} experts in all"
        )
    return range(depth, end)


def target_layout(config: Config, *, rotated: bool = False) -> Layout:
    """All but the MTP layers."""
    text = text_config(config)
    hidden = size(text, "hidden_size")
    vocabulary = Weight((size(text, "vocab_size"), hidden), ROWS)
    layout = {
        "lm_head.weight": vocabulary,
        "model.embed_tokens.weight": vocabulary,
        "model.norm.weight": Weight((hidden,)),
        **_residual_mix("model.output_attn_res", hidden),
    }
    mixes = _residual_mix("self_attention_res", hidden) | _residual_mix("mlp_res", hidden)
    for index in range(mtp_layers(text).start):
        layout |= under(f"model.layers.{index}.", mixes | _layer(text, index))
    if not text_prefix(config):
        return layout
    return under(LANGUAGE_MODEL, layout) | vision_layout(config, rotated=rotated)


def mtp_layout(config: Config) -> tuple[Layout, Layout]:
    """What the MTP layers need, and their optional copies of the target's embedding and head."""
    text = text_config(config)
    hidden = size(text, "hidden_size")
    norms = {f"{name}.weight": Weight((hidden,)) for name in ("enorm", "hnorm", "shared_head.norm")}
    own = norms | {"eh_proj.weight": Weight((hidden, 2 * hidden))}
    vocabulary = Weight((size(text, "vocab_size"), hidden), ROWS)
    needed: Layout = {}
    copies: Layout = {}
    for index in mtp_layers(text):
        at = f"{text_prefix(config)}model.layers.{index}."
        needed |= under(at, own | _layer(text, index))
        copies |= under(at, {"embed_tokens.weight": vocabulary, "shared_head.head.weight": vocabulary})
    return needed, copies


def under(prefix: str, layout: Layout) -> Layout:
    return {prefix + name: weight for name, weight in layout.items()}


def _layer(text: Config, index: int) -> Layout:
    hidden = size(text, "hidden_size")
    attention = _kda(text, hidden) if is_kda_layer(text, index) else _mla(text, hidden)
    if is_moe_layer(text, index):
        ffn = under("block_sparse_moe.", _moe(text, hidden))
    else:
        ffn = under("mlp.", _ffn(hidden, size(text, "intermediate_size")))
    return {
        "input_layernorm.weight": Weight((hidden,)),
        "post_attention_layernorm.weight": Weight((hidden,)),
        **under("self_attn.", attention),
        **ffn,
    }


def _kda(text: Config, hidden: int) -> Layout:
    kda = section(text, "linear_attn_config")
    heads, head_dim, taps = (size(kda, name) for name in ("num_heads", "head_dim", "short_conv_kernel_size"))
    width = heads * head_dim
    return {
        **{f"{x}_proj.weight": Weight((width, hidden), ROWS) for x in "qkvg"},
        **{f"{x}_conv1d.weight": Weight((width, 1, taps), ROWS) for x in "qkv"},
        "f_a_proj.weight": Weight((head_dim, hidden)),
        "f_b_proj.weight": Weight((width, head_dim), ROWS),
        "b_proj.weight": Weight((heads, hidden), ROWS),
        "A_log": Weight((heads,), ROWS),
        "dt_bias": Weight((width,), ROWS),
        "o_norm.weight": Weight((head_dim,)),
        "o_proj.weight": Weight((hidden, width), COLUMNS),
    }


def _mla(text: Config, hidden: int) -> Layout:
    heads, q_rank, kv_rank = (
        size(text, name) for name in ("num_attention_heads", "q_lora_rank", "kv_lora_rank")
    )
    nope, rope, value = (size(text, f"{part}_head_dim") for part in ("qk_nope", "qk_rope", "v"))
    return {
        "q_a_proj.weight": Weight((q_rank, hidden)),
        "q_a_layernorm.weight": Weight((q_rank,)),
        "q_b_proj.weight": Weight((heads * (nope + rope), q_rank), ROWS),
        "kv_a_proj_with_mqa.weight": Weight((kv_rank + rope, hidden)),
        "kv_a_layernorm.weight": Weight((kv_rank,)),
        "kv_b_proj.weight": Weight((heads * (nope + value), kv_rank), ROWS),
        "g_proj.weight": Weight((heads * value, hidden), ROWS),
        "o_proj.weight": Weight((hidden, heads * value), COLUMNS),
    }


def _moe(text: Config, hidden: int) -> Layout:
    latent, width = size(text, "routed_expert_hidden_size"), size(text, "moe_intermediate_size")
    experts = size(text, "num_experts")
    layout = {
        "gate.weight": Weight((experts, hidden)),
        "gate.e_score_correction_bias": Weight((experts,)),
        "routed_expert_down_proj.weight": Weight((latent, hidden)),
        "routed_expert_norm.weight": Weight((latent,)),
        "routed_expert_up_proj.weight": Weight((hidden, latent)),
        **under("shared_experts.", _ffn(hidden, width * size(text, "num_shared_experts"))),
    }
    expert = _ffn(latent, width, ("w1", "w3", "w2"))
    for index in range(experts):
        layout |= under(f"experts.{index}.", expert)
    return layout


def _ffn(outer: int, width: int, names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")) -> Layout:
    widening, narrowing = Weight((width, outer), ROWS), Weight((outer, width), COLUMNS)
    return {f"{name}.weight": w for name, w in zip(names, (widening, widening, narrowing), strict=True)}


def _residual_mix(name: str, hidden: int) -> Layout:
    return {f"{name}_norm.weight": Weight((hidden,)), f"{name}_proj.weight": Weight((1, hidden))}


def vision_layout(config: Config, *, rotated: bool = False) -> Layout:
    """The tower and its projector. A missing size has the released model's value, as in vLLM."""
    vision, text_hidden = section(config, "vision_config"), size(text_config(config), "hidden_size")
    hidden, width = size(vision, "vt_hidden_size", 1024), size(vision, "vt_intermediate_size", 4096)
    qkv, patch = size(vision, "qkv_hidden_size", 1536), size(vision, "patch_size", 14)
    grid = (size(vision, f"init_pos_emb_{side}", 64) for side in ("height", "width"))
    match vision.get("merge_kernel_size", (2, 2)):
        case (int(down), int(across)) if 0 < min(down, across) <= max(down, across) <= MAX_SIZE:
            merged = hidden * down * across
        case found:
            raise CheckpointError(
                f"config.json: merge_kernel_size is {found!r:.80}, and K3 has two small integers there"
            )
    shapes: dict[str, tuple[int, ...]] = {
        "vision_tower.patch_embed.proj": (hidden, 3, patch, patch),
        "vision_tower.patch_embed.pos_emb": (*grid, hidden),
        "vision_tower.encoder.final_layernorm": (hidden,),
        "mm_projector.proj.0": (merged, merged),
        "mm_projector.proj.2": (text_hidden, merged),
        "mm_projector.post_norm": (text_hidden,),
    }
    if rotated:
        shapes["mm_projector.rot_proj"] = (text_hidden, text_hidden)
    block = {
        "norm0": (hidden,),
        "wqkv": (3 * qkv, hidden),
        "wo": (hidden, qkv),
        "norm1": (hidden,),
        "mlp.fc0": (width, hidden),
        "mlp.fc1": (hidden, width),
    }
    if (depth := size(vision, "vt_num_hidden_layers", 27)) > MAX_LAYERS:
        raise CheckpointError(f"config.json: the limit is {MAX_LAYERS:,} vision layers")
    for index in range(depth):
        shapes |= {f"vision_tower.encoder.blocks.{index}.{name}": shape for name, shape in block.items()}
    return {f"{name}.weight": Weight(shape) for name, shape in shapes.items()}
