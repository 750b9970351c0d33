"""The bytes of weights on one NPU, by kind."""

import re

from vllm_ascend_k3.checkpoint.footprint import ROUTED_EXPERTS, VISION, Sharding, bytes_per_rank
from vllm_ascend_k3.checkpoint.headers import ITEMSIZE
from vllm_ascend_k3.checkpoint.layout import Layout, is_kda_layer, text_prefix
from vllm_ascend_k3.checkpoint.manifest import Manifest
from vllm_ascend_k3.checkpoint.schemes.base import FLOATS, PLAIN, Field
from vllm_ascend_k3.deploy.arguments import Kind
from vllm_ascend_k3.recipes import dspark
from vllm_ascend_k3.recipes.schema import Recipe
from vllm_ascend_k3.recipes.sizes import Sizes, errors_at

_LAYER = re.compile(r"model\.layers\.(\d+)\.")


def model_dtype(recipe: Recipe, kind: Kind) -> str:
    """With `auto`, vLLM takes a dtype of two bytes, also for a float32 checkpoint."""
    return "float32" if recipe.roles[kind].options.dtype == "float32" else "bfloat16"


def weight_bytes(recipe: Recipe, kind: Kind, sizes: Sizes, stage: int = 0) -> dict[str, int]:
    role, dtype = recipe.roles[kind], model_dtype(recipe, kind)

    def loaded_dtype(name: str, field: Field) -> str:
        if ".gate." in name:  # The router.
            return "float32"
        return dtype if field.dtypes == FLOATS else field.dtypes[0]

    whole_shared = role.expert_parallel and role.options.additional_config.get("enable_shared_expert_dp")
    # Without expert parallelism, all of a stage's NPUs cut every expert.
    ep, expert_tp = (role.expert_npus, 1) if role.expert_parallel else (1, role.expert_npus)
    sharding = Sharding(role.tp, ep, expert_tp, shared_expert_tp=1 if whole_shared else role.tp)
    with errors_at("model.path"):
        manifest = Manifest(_of_stage(recipe, sizes, sizes.stages(role)[stage]), sizes.format)
    with errors_at(f"roles.{kind}.tp"):
        groups = bytes_per_rank(manifest, sizes.text["num_experts"], sharding, loaded_dtype)
    if role.options.language_model_only:
        groups.pop(VISION, None)
    routed = groups.pop(ROUTED_EXPERTS, 0)
    totals = {"other weights": sum(groups.values()), ROUTED_EXPERTS: routed}
    if not recipe.reserve_has_gate and (gate := _folded_gate(recipe, kind, sizes, stage) * ITEMSIZE[dtype]):
        totals["KDA's folded gate"] = gate
    if sizes.dspark and stage == role.pp - 1:
        with errors_at("draft.path"):
            rotated = bool(sizes.format.rotation)
            count = dspark.parameters(sizes.dspark, role.tp, rotated=rotated, pipelined=role.pp > 1)
        # The weights of a quantised draft are counted as if they were plain.
        totals["draft (at most)" if sizes.dspark.get("quantization_config") else "draft"] = (
            count * ITEMSIZE[dtype]
        )
    return totals


def _folded_gate(recipe: Recipe, kind: Kind, sizes: Sizes, stage: int) -> int:
    """In elements. If only q, k and v are quantised, vllm-ascend keeps `f_b @ f_a` beside its two factors."""
    role, text = recipe.roles[kind], sizes.text
    if recipe.chip == "host" or role.has_fine_grained_kda:
        return 0

    def is_mixed(index: int) -> bool:
        at = f"{text_prefix(sizes.config)}model.layers.{index}.self_attn"
        is_plain = {
            x: sizes.format.scheme(f"{at}.{x}_proj").name == PLAIN.name for x in ("q", "g", "f_a", "b")
        }
        return not is_plain.pop("q") and all(is_plain.values())

    layers = sum(is_kda_layer(text, index) and is_mixed(index) for index in sizes.stages(role)[stage])
    kda = text["linear_attn_config"]
    return int(layers * kda["num_heads"] // role.tp * kda["head_dim"] * text["hidden_size"])


def _of_stage(recipe: Recipe, sizes: Sizes, layers: range) -> Layout:
    """The first stage has the vision tower. The last has the head, and an MTP layer with its embedding."""
    depth = sizes.text["num_hidden_layers"]
    is_last = layers.stop == depth
    has_mtp = is_last and recipe.draft is not None and recipe.draft.kind == "mtp"

    def is_held(name: str) -> bool:
        if found := _LAYER.search(name):
            return int(found[1]) in layers or (has_mtp and int(found[1]) >= depth)
        if "embed_tokens" in name:
            return layers.start == 0 or has_mtp
        return layers.start == 0 if name.startswith(("vision_tower.", "mm_projector.")) else is_last

    return {name: weight for name, weight in sizes.weights.items() if is_held(name)}
