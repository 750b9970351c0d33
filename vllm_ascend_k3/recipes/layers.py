"""Which of our layers a role's servers will run, by the rules that the servers themselves apply."""

from collections.abc import Callable, Mapping
from typing import Literal

from vllm_ascend_k3 import envs
from vllm_ascend_k3.checkpoint.layout import Config, is_kda_layer, is_moe_layer, text_prefix
from vllm_ascend_k3.checkpoint.schemes.base import PLAIN
from vllm_ascend_k3.deploy.arguments import Kind
from vllm_ascend_k3.platforms.ascend import rules, support
from vllm_ascend_k3.recipes import flash_mla
from vllm_ascend_k3.recipes.schema import Recipe
from vllm_ascend_k3.recipes.sizes import Sizes

# The one limit of our AscendC kernels that a preset can exceed. Their own checks need torch.
_BFLOAT16_ONLY = (
    "kda",
    "kda_sublayer",
    "mla_prolog",
    "attn_residual",
    "moe_front",
    "shared_experts",
    "moe_tail",
)

_EXPERTS: dict[str, Literal["w4a8", "mxfp4"]] = {"W4A8_DYNAMIC": "w4a8", "MXFP4": "mxfp4"}
_SHARED_EXPERTS: dict[str, Literal["int8", "mxfp8"]] = {
    "W4A8_DYNAMIC": "int8",
    "W8A8_DYNAMIC": "int8",
    "W4A8_MXFP": "mxfp8",
}
_PROJECTIONS: dict[str, Literal["int8", "mxfp8"]] = {"W8A8_DYNAMIC": "int8", "W8A8_MXFP8": "mxfp8"}


def layers_of(recipe: Recipe, kind: Kind, sizes: Sizes) -> dict[str, rules.Outcome]:
    """For the model, and not its draft. Empty on the host platform, which has no other layers to choose."""
    if recipe.chip == "host":
        return {}
    role, features = recipe.roles[kind], _features(recipe, kind, sizes)
    setting = role.environment.get(envs.LAYERS, "")
    wanted = support.parse_layers(setting)
    asked_for = {*support.listed_layers(setting), *support.added_layers(setting)}

    def outcome(layer: str) -> rules.Outcome:
        if layer not in wanted:
            return rules.stock(f"{envs.LAYERS} is {setting.strip()}")
        if layer not in asked_for and (reason := rules.left_out(layer, features)):
            return rules.stock(reason)
        ruled = rules.outcome(layer, features)
        if not ruled.runs_ours:
            return ruled
        if layer == "kda_sublayer" and "kda" not in wanted:
            return rules.stock(rules.NEEDS_KDA)
        if layer in _BFLOAT16_ONLY and role.options.dtype not in ("auto", "bfloat16"):
            return rules.stock(f"the dtype is {role.options.dtype}, and its kernels take bfloat16")
        return ruled

    return {layer: outcome(layer) for layer in support.LAYERS if layer in (*wanted, *support.DEFAULT_LAYERS)}


def _features(recipe: Recipe, kind: Kind, sizes: Sizes) -> rules.Features:
    role = recipe.roles[kind]
    flags, additional = role.options.given(), role.options.additional_config
    fine = additional.get("finegrained_tp_config")

    def splits(part: str) -> bool:
        return isinstance(fine, dict) and fine.get(f"{part}_tensor_parallel_size", 1) not in (0, 1)

    gathers = (role.expert_parallel and role.tp > 1) or splits("shared_expert")
    shared_width = sizes.text["moe_intermediate_size"] * (sizes.text.get("num_shared_experts") or 0)
    return rules.Features(
        chip=recipe.chip.upper(),
        prefix_caching=role.options.enable_prefix_caching,
        only_prefills=kind == "prefill",
        decode_context_parallel=role.dcp > 1,
        fine_grained_tp=role.has_fine_grained_kda,
        o_proj_tp=splits("oproj"),
        replay=recipe.replays(kind),
        kda_projections=_kda_projections(sizes),
        conv_state_dim_first=role.environment.get("VLLM_SSM_CONV_STATE_LAYOUT") == "DS",
        flash_mla=flash_mla.is_on(recipe, kind, sizes),
        nz_cache=_is_on(additional.get("enable_kv_nz")),
        mla_projections=_mla_projections(sizes),
        experts=_EXPERTS.get(_scheme(sizes, is_moe_layer, "block_sparse_moe.experts.0.w1"), "other"),
        shared_experts=_SHARED_EXPERTS.get(
            _scheme(sizes, is_moe_layer, "block_sparse_moe.shared_experts.down_proj"), "plain"
        ),
        shared_width=shared_width // (1 if _is_on(additional.get("enable_shared_expert_dp")) else role.tp),
        latent_projections=_latent_projections(sizes),
        nz_plain_weights=str(additional.get("weight_nz_mode")) == "2",
        overlapped_gather=gathers
        and _is_on(additional.get("multistream_overlap_shared_expert"))
        and not _is_on(additional.get("enable_shared_expert_dp")),
        fused_mc2=_is_on(additional.get("enable_fused_mc2")),
        expert_ffn="expert_ffn" in support.parse_layers(role.environment.get(envs.LAYERS, "")),
        eplb=_is_on(flags.get("enable_eplb")),
        lora=_is_on(flags.get("enable_lora")),
        offloaded_weights=any(_is_on(flags.get(flag)) for flag in ("cpu_offload_gb", "offload_group_size")),
        batch_invariant=_is_on(role.environment.get("VLLM_BATCH_INVARIANT")),
        super_kernel=_has_super_kernel(flags, additional),
    )


def _has_super_kernel(flags: Mapping[str, object], additional: Mapping[str, object]) -> bool:
    graphs, fusion = flags.get("compilation_config"), additional.get("ascend_compilation_config")
    mode = graphs.get("cudagraph_mode") if isinstance(graphs, dict) else None
    if _is_on(flags.get("enforce_eager")) or (mode is not None and not _is_on(mode)):
        return False
    return isinstance(fusion, dict) and _is_on(
        fusion.get("enable_super_kernel", fusion.get("enable_static_kernel"))
    )


def _kda_projections(sizes: Sizes) -> rules.WeightKind:
    query, *others = (_scheme(sizes, is_kda_layer, f"self_attn.{name}_proj") for name in ("q", "g", "o"))
    if set(others) != {PLAIN.name}:
        return "other"
    return "plain" if query == PLAIN.name else _PROJECTIONS.get(query, "other")


def _mla_projections(sizes: Sizes) -> rules.WeightKind:
    *projections, gate = (
        _scheme(sizes, lambda text, index: not is_kda_layer(text, index), f"self_attn.{name}")
        for name in ("q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "g_proj")
    )
    if set(projections) == {PLAIN.name}:
        return "plain"
    if len(set(projections)) > 1 or gate != PLAIN.name:
        return "other"
    return _PROJECTIONS.get(projections[0], "other")


def _latent_projections(sizes: Sizes) -> rules.WeightKind:
    scheme = _scheme(sizes, is_moe_layer, "block_sparse_moe.routed_expert_down_proj")
    return "plain" if scheme == PLAIN.name else _PROJECTIONS.get(scheme, "other")


def _scheme(sizes: Sizes, has_it: Callable[[Config, int], bool], matrix: str) -> str:
    """In the first layer that has the matrix."""
    index = next((index for index in range(sizes.text["num_hidden_layers"]) if has_it(sizes.text, index)), 0)
    return sizes.format.scheme(f"{text_prefix(sizes.config)}model.layers.{index}.{matrix}").name


def _is_on(value: object) -> bool:
    return str(value).lower() not in ("none", "false", "0", "0.0", "")
