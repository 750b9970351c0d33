"""The model that a recipe serves, and whether the recipe's roles can split it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

from vllm_ascend_k3.checkpoint import formats, layout
from vllm_ascend_k3.checkpoint.architecture import check_architecture, max_positions
from vllm_ascend_k3.checkpoint.errors import CheckpointError
from vllm_ascend_k3.checkpoint.folder import CONFIG
from vllm_ascend_k3.checkpoint.layout import Config, Layout, Weight, size
from vllm_ascend_k3.checkpoint.output_formats import MODELSLIM, describe
from vllm_ascend_k3.deploy.arguments import Kind
from vllm_ascend_k3.kv_transfer import CONNECTOR
from vllm_ascend_k3.recipes import released
from vllm_ascend_k3.recipes.dspark import read_draft
from vllm_ascend_k3.recipes.merging import merged
from vllm_ascend_k3.recipes.schema import PARTITION_VARIABLE, Model, Recipe, RecipeError, Role, json_object


@dataclass(frozen=True)
class Sizes:
    config: Config
    format: formats.Format
    weights: Layout  # Each layer's first expert stands for all of them.
    dspark: Config | None
    source: str

    @property
    def text(self) -> Config:
        return layout.text_config(self.config)

    def stages(self, role: Role) -> list[range]:
        """The layers of each pipeline stage. Without a partition, vLLM spares the last, then the first."""
        each, rest = divmod(self.text["num_hidden_layers"], role.pp)
        even = [each + (role.pp - 1 - rest <= stage < role.pp - 1) for stage in range(role.pp)]
        return [range(*ends) for ends in pairwise(accumulate(role.pp_layer_partition or even, initial=0))]


def sizes_of(recipe: Recipe) -> Sizes:
    """From the checkpoints where this machine has them. Raises if the recipe cannot serve them."""
    model, draft = recipe.model, recipe.draft
    _check_parts(recipe)
    _check_cache_dtype(recipe)
    mtp = draft is not None and draft.kind == "mtp"
    folder = Path(model.path)
    with errors_at("model.path"):
        if _is_here(folder):
            config, source = formats.read_json(folder / CONFIG), str(folder / CONFIG)
            described = folder / formats.DESCRIPTION
            format = formats.read_format(config, formats.read_json(described) if described.exists() else None)
        else:
            config, source = _released(model, mtp), "the released model"
            format = formats.read_format(*describe(config, _weights(config, mtp), model.format, model.quarot))
        config = _with_hf_overrides(config, recipe)
        weights = _weights(config, mtp, rotated=format.rotation is not None)
        if mtp and not layout.mtp_layers(layout.text_config(config)):
            raise RecipeError("draft.kind", f"{source} has no MTP layer")
    dspark = None
    with errors_at("draft.path"):
        if draft and draft.path and _is_here(Path(draft.path)):
            dspark = read_draft(Path(draft.path))
        elif draft and draft.is_dspark:
            dspark = released.draft(draft.kind, layout.text_config(config)["num_hidden_layers"])
        sizes = Sizes(config, format, weights, dspark, source)
        for kind in recipe.roles:
            check_split(recipe, kind, sizes)
    return sizes


@contextmanager
def errors_at(field: str) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, OSError) as error:
        raise RecipeError(field, str(error)) from error


def _with_hf_overrides(config: Config, recipe: Recipe) -> Config:
    """The config that the servers see. Raises unless it is K3's."""
    try:
        overrides = [
            json_object(role.options.given().get("hf_overrides", {})) for role in recipe.roles.values()
        ]
    except ValueError as error:
        raise RecipeError("options.hf_overrides", str(error)) from error
    if not all(isinstance(fields, dict) for fields in overrides):
        raise RecipeError("options.hf_overrides", "it must hold fields, or be their JSON")
    first, *others = (merged(config, fields) for fields in overrides)
    for other in (first, *others):
        check_architecture(other)
        if other != first and _weights(other, mtp=False) != _weights(first, mtp=False):
            raise RecipeError("options.hf_overrides", "prefill and decode would have other weights")
    return first


def _is_here(folder: Path) -> bool:
    if folder.exists() and not (folder / CONFIG).is_file():
        raise CheckpointError(f"{folder} holds no {CONFIG}")
    return folder.exists()


def _released(model: Model, mtp: bool) -> Config:
    # The fourth layer is the first of MLA, and vLLM cannot lay out K3's cache without one.
    for name, least, most in (("layers", 4, released.LAYERS), ("experts", 1, released.EXPERTS)):
        if not least <= (asked := getattr(model, name) or most) <= most:
            raise RecipeError(f"model.{name}", f"it must be from {least} to {most}; got {asked}")
    return released.target(model.layers or released.LAYERS, model.experts or released.EXPERTS, mtp=mtp)


def _weights(config: Config, mtp: bool, *, rotated: bool = False) -> Layout:
    experts = size(layout.text_config(config), "num_experts")
    config = copy.deepcopy(config)
    layout.text_config(config)["num_experts"] = 1
    weights = layout.target_layout(config, rotated=rotated) | (layout.mtp_layout(config)[0] if mtp else {})
    routers = {name: Weight((experts, *w.shape[1:])) for name, w in weights.items() if ".gate." in name}
    return weights | routers


def _check_parts(recipe: Recipe) -> None:
    roles, draft = recipe.roles, recipe.draft
    if set(roles) not in ({"both"}, {"prefill", "decode"}):
        raise RecipeError("roles", f"give prefill and decode, or both alone; got {' and '.join(roles)}")
    if "decode" in roles and max(tps := [role.tp for role in roles.values()]) % min(tps):
        raise RecipeError("roles.decode.tp", f"one side's must divide the other's; got {tps[0]} and {tps[1]}")
    if recipe.model.quarot and recipe.model.format not in (*MODELSLIM, "bf16"):
        raise RecipeError("model.quarot", f"{recipe.model.format} cannot record a rotation")
    if recipe.chip == "a3" and recipe.model.format in ("mxfp4", "w4a8-mxfp", "fp8"):
        raise RecipeError("model.format", f"A3 has no FP8 or FP4 matmul for {recipe.model.format}; use w4a8")
    if draft and draft.is_dspark != (draft.path is not None):
        raise RecipeError("draft.path", "it is missing" if draft.is_dspark else f"{draft.kind} takes none")
    if draft and draft.replay and not draft.is_dspark and recipe.chip != "host":
        raise RecipeError("draft.replay", "vllm-ascend replays only with a DSpark draft")
    holders = {f"roles.{kind}.draft_options": role.draft_options for kind, role in roles.items()}
    for at, options in ({"draft.options": draft.options} | holders if draft else {}).items():
        if derived := options.keys() & {"method", "model", "num_speculative_tokens"}:
            raise RecipeError(f"{at}.{min(derived)}", "it follows from draft's kind, path and tokens")
    if recipe.chip == "host" and recipe.connector.name != CONNECTOR:
        raise RecipeError("connector.name", f"{recipe.connector.name} needs NPUs")
    if recipe.chip == "host" and recipe.store and recipe.store.backend != "mooncake":
        raise RecipeError("store.backend", f"{recipe.store.backend} needs NPUs")


def _check_cache_dtype(recipe: Recipe) -> None:
    for kind, role in recipe.roles.items():
        if role.options.kv_cache_dtype in ("fp8", "int8"):
            problem = "vllm-ascend can neither allocate a quantised cache for K3 nor fill it from a prompt"
            raise RecipeError(recipe.field_of(kind, "kv_cache_dtype"), problem)


def _check_stages(recipe: Recipe, kind: Kind, layers: int) -> None:
    role, at = recipe.roles[kind], f"roles.{kind}"
    if role.pp > layers:
        raise RecipeError(f"{at}.pp", f"the model has {layers} layers; got {role.pp}")
    if (parts := role.pp_layer_partition) is not None and (len(parts), sum(parts)) != (role.pp, layers):
        problem = f"it needs {role.pp} numbers, one for each stage, that add up to the {layers} layers"
        raise RecipeError(f"{at}.pp_layer_partition", f"{problem}; got {parts!r:.80}. null splits evenly")
    if role.pp == 1:
        return
    if PARTITION_VARIABLE in role.environment:
        raise RecipeError(f"{at}.environment.{PARTITION_VARIABLE}", "it follows from pp_layer_partition")
    if "pipeline_parallel_size" in role.options.given():
        raise RecipeError(f"{at}.pp", "the option pipeline_parallel_size is given too; remove that")
    is_stock = recipe.connector.name != CONNECTOR or any(map(recipe.is_off, recipe.roles))
    if is_stock and any(map(recipe.replays, recipe.roles)):
        problem = f"{at} has stages and so no replay, and only {CONNECTOR} hands over between such servers"
        raise RecipeError("draft.replay", problem)


def check_split(recipe: Recipe, kind: Kind, sizes: Sizes) -> None:
    role, text, at = recipe.roles[kind], sizes.text, f"roles.{kind}"
    heads = layout.head_counts(text)
    if sizes.dspark:
        heads["draft"] = size(sizes.dspark, "num_attention_heads")
    for name, count in heads.items():
        if count % role.tp:
            raise RecipeError(f"{at}.tp", f"{role.tp} does not divide the {count} {name} heads")
    _check_stages(recipe, kind, text["num_hidden_layers"])
    if role.tp % role.dcp:
        raise RecipeError(recipe.dcp_field(kind), f"{role.dcp} does not divide tp, which is {role.tp}")
    if role.expert_parallel and text["num_experts"] % role.expert_npus:
        problem = f"dp {role.dp} times tp {role.tp} does not divide the {text['num_experts']} experts"
        raise RecipeError(f"{at}.{'dp' if role.dp > 1 else 'tp'}", problem)
    if role.may_exceed_positions:
        return
    if (length := role.options.max_model_len or 0) > (most := max_positions(text)):
        problem = f"the model has {most:,} positions; got {length:,}"
        raise RecipeError(recipe.field_of(kind, "max_model_len"), problem)
