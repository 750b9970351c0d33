"""The smallest change that makes a preset fit. Each one that is named has been loaded and fitted."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from vllm_ascend_k3.deploy.arguments import Kind
from vllm_ascend_k3.recipes.fit import UTILIZATION, Fit, fit
from vllm_ascend_k3.recipes.placement import place
from vllm_ascend_k3.recipes.schema import Recipe, RecipeError
from vllm_ascend_k3.recipes.sizes import Sizes, check_split

# Values of `--set`, which go together.
Change = list[str]
# The user's recipe with a change on top.
Load = Callable[[Change], Recipe]

# vLLM needs some of the rest for what it does not measure.
MAX_UTILIZATION_PERCENT = 95
MAX_GROWTH = 16  # Of dp or pp.
_K = 1024


def advice(load: Load, sizes: Sizes) -> str:
    """A sentence for a recipe that does not fit with its whole reserve."""
    chosen: Change = []
    others: list[Change] = []
    for kind in load([]).roles:
        if _fit(load, chosen, kind, sizes):
            continue
        changes = [
            x for x in (_first(load, chosen, kind, sizes, x) for x in _ways(load, chosen, kind, sizes)) if x
        ]
        if not changes:
            return "No single change makes it fit. Serve a reduced checkpoint (model.experts, model.layers)"
        others = [] if chosen else changes[1:]  # With two roles to mend, one answer is enough.
        chosen += changes[0]
    text = f"The smallest change that fits is `{_flags(chosen)}`"
    return text + f". Others are {', '.join(f'`{_flags(change)}`' for change in others)}" * bool(others)


def _ways(load: Load, before: Change, kind: Kind, sizes: Sizes) -> Iterator[Sequence[Change]]:
    """Each from small to large. First those that give nothing up, and last those that take more NPUs."""
    recipe = load(before)
    role, at = recipe.roles[kind], f"roles.{kind}"
    if kind != "prefill" and recipe.chip != "host":
        yield [[f"{recipe.dcp_field(kind)}={dcp}"] for dcp in range(role.dcp + 1, role.tp + 1)]
    if role.options.kv_cache_memory_bytes:
        yield [[f"{at}.options.kv_cache_memory_bytes=null"]]
    else:
        now = round(100 * (role.options.gpu_memory_utilization or UTILIZATION))
        percents = range(now + 1, MAX_UTILIZATION_PERCENT + 1)
        yield [[f"{at}.options.gpu_memory_utilization={percent / 100}"] for percent in percents]
    if recipe.draft:
        yield [["draft=null"]]
    length = recipe.field_of(kind, "max_model_len")
    if (found := _fit(load, [*before, f"{length}=auto"], kind, sizes)) and found.context >= _K:
        yield [[f"{length}={found.context // _K}K"]]
    if role.pp > 1:
        counts = range(role.pp + 1, MAX_GROWTH * role.pp + 1)
        yield [
            [f"{at}.pp={pp}", *[f"{at}.pp_layer_partition=null"] * bool(role.pp_layer_partition)]
            for pp in counts
        ]
    else:
        yield [[f"{at}.dp={dp}"] for dp in range(role.dp + 1, MAX_GROWTH * role.dp + 1)]


def _first(load: Load, before: Change, kind: Kind, sizes: Sizes, changes: Sequence[Change]) -> Change | None:
    return next((change for change in changes if _fit(load, before + change, kind, sizes)), None)


def _fit(load: Load, change: Change, kind: Kind, sizes: Sizes) -> Fit | None:
    """None unless the role is valid and has its whole reserve."""
    try:
        recipe = load(change)
        sizes = sizes if recipe.draft else replace(sizes, dspark=None)
        check_split(recipe, kind, sizes)
        place(recipe)
        found = fit(recipe, kind, sizes)
    except RecipeError:
        return None
    return None if found.warning else found


def _flags(change: Change) -> str:
    return " ".join(f"--set {setting}" for setting in change)
