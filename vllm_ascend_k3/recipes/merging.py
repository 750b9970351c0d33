"""How a file, an operating point or an override changes the fields below it."""

from collections.abc import Collection
from typing import Any, get_args

from vllm_ascend_k3.deploy.arguments import Kind
from vllm_ascend_k3.recipes import schema, serve_flags
from vllm_ascend_k3.recipes.schema import RecipeError, unknown
from vllm_ascend_k3.recipes.yaml_text import Empty, Place

Tree = dict[str, Any]

_SECTIONS: dict[str, type[schema.Section]] = {
    "model": schema.Model,
    "draft": schema.Draft,
    "roles": schema.Role,
    "connector": schema.Connector,
    "store": schema.Store,
    "router": schema.Router,
    "cluster": schema.Cluster,
}
FILE_FIELDS = ("version", "extends", "points")


def merged(below: Tree, above: Tree) -> Tree:
    """Mappings merge key by key, anything else is replaced, and null removes."""
    tree = dict(below)
    for key, value in above.items():
        if value is None:
            tree.pop(key, None)
        elif isinstance(value, dict):
            tree[key] = merged(_mapping(tree, key), value)
        else:
            tree[key] = value
    return tree


def changed(below: Tree, changes: Tree, place: Place = ()) -> Tree:
    """`merged` for what a user wrote. A role's options and variables keep a null, for the shared ones."""
    match place:
        case ("options",) | ("draft", "options") | ("roles", _, "options" | "draft_options"):
            changes = serve_flags.spelled(".".join(place), changes)
    tree = dict(below)
    for key, value in changes.items():
        field = ".".join((*place, key))
        if value is None or isinstance(value, Empty):
            names, what = names_at(place)
            if names and key not in names and key not in tree:
                raise RecipeError(field, unknown(key, names, what))
        if isinstance(value, Empty):
            if not _may_be_empty(key, tree):
                raise RecipeError(field, "it has no value; give it one, or write null to remove it")
        elif isinstance(value, dict):
            tree[key] = changed(_mapping(tree, key), value, (*place, key))
        elif value is None and not (len(place) > 2 and place[0] == "roles"):
            tree.pop(key, None)
        else:
            tree[key] = value
    return tree


def names_at(place: Place) -> tuple[Collection[str], str]:
    """The keys that can stand there, if they are known, and the word for one."""
    match place:
        case ():
            return [*schema.Recipe.model_fields, *FILE_FIELDS], "field"
        case ("roles",):
            return get_args(Kind), "role"
        case ("options",) | ("roles", _, "options"):
            return serve_flags.SERVE_FLAGS, serve_flags.FLAG
        case (section,) | ("roles" as section, _) if section in _SECTIONS:
            return _SECTIONS[section].model_fields, "field"
    return (), ""


def _may_be_empty(key: str, below: Tree) -> bool:
    """A section whose lines are all commented out changes nothing, unless it may mean "no draft"."""
    if key in ("draft", "store"):
        return key not in below
    return key in (*_SECTIONS, "options", "draft_options", "environment") or key.endswith("_config")


def _mapping(tree: Tree, key: str) -> Tree:
    return found if isinstance(found := tree.get(key), dict) else {}
