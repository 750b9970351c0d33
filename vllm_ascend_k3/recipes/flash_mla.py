"""Whether vllm-ascend will choose FlashMLA on A5, which lays a page out in its own way."""

from vllm_ascend_k3.deploy.arguments import Kind
from vllm_ascend_k3.platforms.ascend.rules import uses_flash_mla
from vllm_ascend_k3.recipes.dspark import is_gqa
from vllm_ascend_k3.recipes.schema import Recipe, Role
from vllm_ascend_k3.recipes.sizes import Sizes, sizes_of


def pages_agree(recipe: Recipe) -> bool:
    """Whether all roles would choose alike, for the model and its draft. A store rules FlashMLA out."""
    roles = recipe.roles.values()
    if recipe.store:
        return False
    if len({(role.tp, role.dcp) for role in roles}) == 1:
        return True
    sizes = sizes_of(recipe)
    drafts = [sizes.dspark] if sizes.dspark and not is_gqa(sizes.dspark) else []
    return all(
        _suits(recipe, role, x["num_attention_heads"]) for x in (sizes.text, *drafts) for role in roles
    )


def is_on(recipe: Recipe, kind: Kind, sizes: Sizes) -> bool:
    """For the model, and not its draft."""
    role, asked = recipe.roles[kind], recipe.connector.flash_mla
    if recipe.store and kind != "decode":
        return False
    is_allowed = kind == "both" or (pages_agree(recipe) if asked is None else asked)
    return is_allowed and _suits(recipe, role, sizes.text["num_attention_heads"])


def _suits(recipe: Recipe, role: Role, heads: int) -> bool:
    method = recipe.draft and ("dspark" if recipe.draft.is_dspark else recipe.draft.kind)
    return uses_flash_mla(recipe.chip, heads // role.tp, role.dcp, method or None)
