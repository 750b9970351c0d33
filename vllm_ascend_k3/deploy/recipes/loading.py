"""From a preset's name or file to a `Recipe`: its parents, then an operating point, then overrides."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from vllm_ascend_k3.deploy.proxy import KEY_PATTERN
from vllm_ascend_k3.deploy.recipes import schema, yaml_text
from vllm_ascend_k3.deploy.recipes.schema import Recipe, RecipeError
from vllm_ascend_k3.deploy.topology import KEY_RULE, Kind
from vllm_ascend_k3.errors import CommandError
from vllm_ascend_k3.platforms.ascend import support

PRESETS = Path(__file__).with_name("presets")
# Each with its choices, if it has some. Asking vLLM would take half a minute; a test compares the two.
SERVE_FLAGS = {
    name: choices
    for name, *choices in (
        word.split("|") for word in Path(__file__).with_name("serve_flags.txt").read_text().split()
    )
}

Tree = dict[str, Any]

_SECTIONS: dict[str, type[schema.Section]] = {
    "model": schema.Model,
    "draft": schema.Draft,
    "roles": schema.Role,
    "connector": schema.Connector,
    "store": schema.Store,
    "cluster": schema.Cluster,
}
# Flags that follow from other fields, by the start of their names.
_DERIVED = {
    "tensor_parallel_size": "a role's tp",
    "data_parallel_": "a role's dp",
    "enable_expert_parallel": "a role's expert_parallel",
    "disable_expert_parallel": "a role's expert_parallel",
    "disable_prefix_caching": "enable_prefix_caching",
    "speculative_config": "draft",
    "spec_": "draft",
    "use_replayssm": "draft.replay",
    "kv_transfer_config": "roles, connector and store",
}
_OF_A_FILE = ("version", "extends", "points")
_PLACED = {"host", "port", "headless", "model", "nnodes", "node_rank", "config"}
_UNPLACED = {"pipeline_parallel_size", "prefill_context_parallel_size"}


def shipped() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


@dataclass(frozen=True)
class Preset:
    fields: Tree
    points: dict[str, Tree]  # The first is the default.

    def at(self, point: str | None = None, overrides: Sequence[Tree] = ()) -> Recipe:
        if point is not None and point not in self.points:
            raise RecipeError("--point", _unknown(point, self.points, "operating point"))
        tree = self.fields
        for layer in (self.points.get(point or next(iter(self.points), ""), {}), *overrides):
            tree = merged(tree, _spelled(layer))
        return validated(tree)


def read(name: str) -> Preset:
    """A shipped preset, or a file. Every operating point is checked."""
    fields = _read(name, Path(), ())
    points = fields.pop("points", {})
    if not isinstance(points, dict) or not all(isinstance(point, dict) for point in points.values()):
        raise RecipeError("points", "each name must hold the fields that it changes")
    preset = Preset(fields, points)
    for point in points or [None]:
        try:
            preset.at(point)
        except CommandError as error:
            raise CommandError(f"{name}{f', at points.{point}' if point else ''}: {error}") from None
    return preset


def override(setting: str) -> Tree:
    """`roles.decode.count=2` as a tree."""
    field, equals, text = setting.partition("=")
    if not equals or not all(keys := field.split(".")):
        raise RecipeError("--set", f"expected FIELD=VALUE, such as roles.both.dp=8; got {setting!r}")
    tree = yaml_text.parse(text, f"--set {field}")
    for key in reversed(keys):
        tree = {key: tree}
    return dict(tree)


def merged(below: Tree, above: Tree) -> Tree:
    """Mappings merge key by key, anything else is replaced, and null removes."""
    tree = dict(below)
    for key, value in above.items():
        if value is None:
            tree.pop(key, None)
        elif isinstance(value, dict):
            tree[key] = merged(tree[key] if isinstance(tree.get(key), dict) else {}, value)
        else:
            tree[key] = value
    return tree


def validated(tree: Tree) -> Recipe:
    try:
        recipe = Recipe.model_validate(tree)
    except ValidationError as error:
        # A misspelt field also shows as a missing one, so it comes first.
        errors = sorted(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        raise _explained(errors[0]) from None
    _check_flags("options", recipe.options)
    _check_variables("environment", recipe.environment)
    roles = {}
    for kind, role in recipe.roles.items():
        _check_flags(f"roles.{kind}.options", role.options)
        _check_variables(f"roles.{kind}.environment", role.environment)
        options = schema.Options.model_validate(merged(recipe.options.given(), role.options.given()))
        environment = recipe.environment | role.environment
        roles[kind] = role.model_copy(update={"options": options, "environment": environment})
    _check_key([role.api_key for role in roles.values()])
    return recipe.model_copy(update={"roles": roles})


def _read(name: str, folder: Path, children: tuple[Path, ...]) -> Tree:
    path = PRESETS / f"{name}.yaml" if name in shipped() else folder / name
    try:
        with path.open("rb") as file:
            tree = yaml_text.parse(file.read(yaml_text.MAX_BYTES + 1), name)
    except (FileNotFoundError, ValueError):
        problem = f"there is no such file, and {_unknown(name, shipped(), 'preset')}"
        raise RecipeError("extends" if children else "PRESET", problem) from None
    except OSError as error:
        raise RecipeError(name, str(error.strerror)) from None
    if not isinstance(tree, dict):
        raise RecipeError(name, f"a preset is a YAML mapping that starts with `version: {schema.VERSION}`")
    if (version := tree.pop("version", None)) != schema.VERSION:
        found = "it is missing" if version is None else f"it is {version!r}"
        raise RecipeError(f"{name}: version", f"{found}, and this release reads {schema.VERSION}")
    parent = tree.pop("extends", None)
    if parent is None:
        return merged({}, _spelled(tree)) | _points(tree, {})
    if not isinstance(parent, str) or path.resolve() in children:
        raise RecipeError(f"{name}: extends", "it must name another preset, and none may lead back here")
    below = _read(parent, path.parent, (*children, path.resolve()))
    return merged(below, _spelled(tree)) | _points(tree, below)


def _points(tree: Tree, below: Tree) -> Tree:
    """Points are replaced as a whole, and keep their nulls until they are applied."""
    return {"points": tree.get("points", below.get("points")) or {}}


def _spelled(tree: Tree, where: str = "") -> Tree:
    """An option may be written as its flag, and has one name from here on."""
    if where.endswith("options."):
        options = {name.lstrip("-").replace("-", "_"): value for name, value in tree.items()}
        if len(options) < len(tree):
            raise RecipeError(where[:-1], "an option is given twice, in two spellings")
        return options
    return {k: _spelled(v, f"{where}{k}.") if isinstance(v, dict) else v for k, v in tree.items()}


def _check_flags(where: str, options: schema.Options) -> None:
    for name, value in (options.model_extra or {}).items():
        if source := next((field for start, field in _DERIVED.items() if name.startswith(start)), None):
            raise RecipeError(f"{where}.{name}", f"it follows from {source}; set that")
        if name in _PLACED:
            raise RecipeError(f"{where}.{name}", "each node's follows from model, roles and cluster")
        if name in _UNPLACED:
            raise RecipeError(f"{where}.{name}", "a preset places only tensor, data and expert parallelism")
        if name not in SERVE_FLAGS:
            raise RecipeError(f"{where}.{name}", _unknown(name, SERVE_FLAGS, "flag of `vllm serve`"))
        if isinstance(value, str) and (choices := SERVE_FLAGS[name]) and value not in choices:
            raise RecipeError(f"{where}.{name}", _unknown(value, choices, "choice of this flag"))


def _check_key(keys: list[Any]) -> None:
    """Of each role. No message quotes one."""
    key = keys[0]
    if any(other != key for other in keys):
        raise RecipeError("options.api_key", "all roles need the same key, since the router has one")
    if key is not None and not (isinstance(key, str) and re.fullmatch(KEY_PATTERN, key)):
        raise RecipeError("options.api_key", f"{KEY_RULE}; put a number in quotes")


def _check_variables(where: str, environment: Mapping[str, str]) -> None:
    """A server refuses these too, but only once it has been started on every node."""
    for name, value in environment.items():
        try:
            if name == support.LAYERS_VARIABLE:
                support.parse_layers(value)
            elif name.startswith("VLLM_ASCEND_K3_"):
                from vllm_ascend_k3.ops import policy  # It loads torch.

                if name in policy.VARIABLES:
                    policy.parse(name, value)
        except ValueError as error:
            raise RecipeError(f"{where}.{name}", str(error).removeprefix(f"{name}: ")) from None


def _explained(error: Mapping[str, Any]) -> RecipeError:
    *parents, last = place = [str(part) for part in error["loc"] if part != "[key]"]
    field, found = ".".join(place), error["input"]
    if error["type"] == "extra_forbidden" and field in _OF_A_FILE:
        return RecipeError(field, "it can stand only at the top of a file")
    if error["type"] == "extra_forbidden":
        known = _SECTIONS[parents[0]].model_fields if parents else [*Recipe.model_fields, *_OF_A_FILE]
        return RecipeError(field, _unknown(last, known, "field"))
    if parents == ["roles"] and last not in get_args(Kind):
        return RecipeError(field, _unknown(last, get_args(Kind), "role"))
    if error["type"] == "missing":
        return RecipeError(field, "it is missing")
    problem = {
        "model_type": "it must hold fields",
        "string_pattern_mismatch": "it is empty, or has a character that cannot stand there",
        "string_type": "it must be text, so put it in quotes",
    }.get(error["type"], error["msg"].replace("Input", "it", 1))
    return RecipeError(field, f"{problem}; got {found!r:.80}")


def _unknown(name: str, known: Collection[str], what: str) -> str:
    if near := get_close_matches(name.lower(), known, 1):
        return f"{name} is no {what}; did you mean {near[0]}?"
    listed = f"; there are {', '.join(known)}" if 0 < len(known) < 20 else ""
    return f"{name} is no {what}{listed}"
