"""From a preset's name or file to a `Recipe`: its parents, then an operating point, then overrides."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from vllm_ascend_k3 import envs
from vllm_ascend_k3.deploy.proxy import KEY_PATTERN, KEY_RULE
from vllm_ascend_k3.errors import CommandError
from vllm_ascend_k3.platforms.ascend import support
from vllm_ascend_k3.recipes import schema, serve_flags, yaml_text
from vllm_ascend_k3.recipes.merging import FILE_FIELDS, Tree, changed, merged, names_at
from vllm_ascend_k3.recipes.schema import Recipe, RecipeError, unknown
from vllm_ascend_k3.recipes.yaml_text import Empty, Place

PRESETS = Path(__file__).with_name("presets")
# A file of version 1 extends the presets of its time, and keeps the router's policy of then.
PRESETS_V1 = PRESETS / "v1"
_DEFAULTS_V1: Tree = {"router": {"policy": "round_robin"}}
_VERSIONS = (1, schema.VERSION)
_DCP = "decode_context_parallel_size"
MAX_PARENTS = 32
_NO_QUOTES = "it must be a number, so write it without quotes"
_FIELDS = "it must hold fields, each as `name: value` with a space after the colon"


def shipped() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


class Versions(NamedTuple):
    """A file and its parents may differ in version."""

    file: int = schema.VERSION  # An override counts as part of this file.
    oldest: int = schema.VERSION
    reserve: int = schema.VERSION  # Of the last file that sets it outside its points.
    points: int = schema.VERSION


@dataclass(frozen=True)
class Preset:
    fields: Tree
    points: dict[str, Tree]  # The first is the default.
    lines: dict[Place, str]  # Where the user's files set each field.
    versions: Versions

    def at(self, point: str | None = None, overrides: Sequence[Tree] = ()) -> Recipe:
        if point is not None and point not in self.points:
            raise RecipeError("--point", unknown(point, self.points, "operating point"))
        tree, reserve_version = self.fields, self.versions.reserve
        layers = [(self.points.get(point or next(iter(self.points), ""), {}), self.versions.points)]
        for layer, version in layers + [(override, self.versions.file) for override in overrides]:
            tree = changed(tree, layer)
            reserve_version = version if _sets_reserve(layer) else reserve_version
        recipe = validated(tree)
        if self.versions.oldest == 1:
            recipe = _with_retries_of_v1(recipe)
        return recipe.with_reserve_of_version(reserve_version) if _sets_reserve(tree) else recipe

    @contextmanager
    def naming_the_line(self, point: str | None, overrides: Sequence[Tree]) -> Iterator[None]:
        """For an error that shows only with the model's sizes, the cluster or the format of the output."""
        try:
            yield
        except RecipeError as error:
            place = _unspelled(tuple(error.field.split(".")))
            line = _line_of(error.field, self.lines, point or next(iter(self.points), None))
            if line is None or any(_sets(tree, place) for tree in overrides):
                raise
            raise CommandError(f"{line}: {error}") from None


def read(name: str) -> Preset:
    """A shipped preset, or a file. Every operating point is checked."""
    preset = _read(name, Path(), (), schema.VERSION, "PRESET")
    for point in preset.points or [None]:
        with _naming_the_line(name, preset.lines, point):
            preset.at(point)
    return preset


def override(setting: str) -> Tree:
    """`roles.decode.count=2` as a tree."""
    field, equals, text = setting.partition("=")
    if not equals or not all(keys := field.split(".")) or len(keys) > yaml_text.MAX_DEPTH:
        raise RecipeError("--set", f"expected FIELD=VALUE, such as roles.both.dp=8; got {setting!r:.200}")
    tree = yaml_text.parse(text, f"--set {field}").value
    if isinstance(tree, Empty):  # As from a shell variable that is not set.
        raise RecipeError(f"--set {field}", "it has no value; give it one, or write null to remove it")
    for key in reversed(keys):
        tree = {key: tree}
    return dict(tree)


def validated(tree: Tree) -> Recipe:
    try:
        recipe = Recipe.model_validate(merged({}, tree))
    except ValidationError as error:
        # A misspelt field also shows as a missing one, so it comes first.
        errors = sorted(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        raise _explained(errors[0]) from None
    serve_flags.check("options", recipe.options)
    _check_variables("environment", recipe.environment)
    roles = {}
    for kind, role in recipe.roles.items():
        serve_flags.check(f"roles.{kind}.options", role.options)
        _check_variables(f"roles.{kind}.environment", role.environment)
        shared = {"options": recipe.options.given(), "environment": recipe.environment}
        merged_role = schema.Role.model_validate(merged(shared, tree["roles"][kind]))
        # With its nulls, which remove entries of `draft.options`.
        own = {"draft_options": tree["roles"][kind].get("draft_options", {})}
        roles[kind] = _with_one_dcp(merged_role.model_copy(update=own), f"roles.{kind}")
    _check_key([role.api_key for role in roles.values()])
    _check_draft(recipe)
    return recipe.model_copy(update={"roles": roles})


def _with_one_dcp(role: schema.Role, where: str) -> schema.Role:
    """Version 1 had only vLLM's flag for it."""
    flag = role.options.given().get(_DCP)
    if flag is None:
        return role
    if "dcp" in role.model_fields_set and flag != role.dcp:
        raise RecipeError(f"{where}.dcp", f"it is {role.dcp}, and the option {_DCP} is {flag}; set only dcp")
    return role.model_copy(update={"dcp": flag})


def _with_retries_of_v1(recipe: Recipe) -> Recipe:
    """Version 1 had only the router's own retries, and it makes none for prefill and decode servers."""
    if "decode" not in recipe.roles or "retries" in recipe.router.model_fields_set:
        return recipe
    return recipe.model_copy(update={"router": recipe.router.model_copy(update={"retries": 0})})


def _sets_reserve(tree: Tree) -> bool:
    return isinstance(cluster := tree.get("cluster"), dict) and "reserve_gib" in cluster


def _path(name: str, folder: Path, version: int) -> Path:
    if name not in shipped():
        return folder / name
    then = PRESETS_V1 / f"{name}.yaml"
    return then if version == 1 and then.exists() else PRESETS / then.name


def _read(name: str, folder: Path, children: tuple[Path, ...], child_version: int, named_at: str) -> Preset:
    path = _path(name, folder, child_version)
    try:
        with path.open("rb") as file:
            tree, numbers = yaml_text.parse(file.read(yaml_text.MAX_BYTES + 1), name)
    except (FileNotFoundError, ValueError):
        problem = f"there is no such file, and {unknown(name, shipped(), 'preset')}"
        raise RecipeError(named_at, problem) from None
    except OSError as error:
        raise RecipeError(name, str(error.strerror)) from None
    if not isinstance(tree, dict):
        raise RecipeError(name, f"a preset is a YAML mapping that starts with `version: {schema.VERSION}`")

    def at(field: str) -> str:
        return f"{name}, line {numbers[field,]}: {field}" if (field,) in numbers else f"{name}: {field}"

    if (version := tree.pop("version", Empty())) not in _VERSIONS:
        if version in map(str, _VERSIONS):
            raise RecipeError(at("version"), _NO_QUOTES)
        found = "it is missing" if isinstance(version, Empty) else f"it is {version!r:.80}"
        raise RecipeError(at("version"), f"{found}, and this release reads 1 and {schema.VERSION}")

    below = Preset(_DEFAULTS_V1 if version == 1 else {}, {}, {}, Versions())
    if (parent := tree.pop("extends", None)) is not None:
        if not isinstance(parent, str) or path.resolve() in children:
            raise RecipeError(at("extends"), "it must name another preset, and none may lead back here")
        if len(children) >= MAX_PARENTS:
            raise RecipeError(at("extends"), f"the limit is {MAX_PARENTS} parents in a row")
        below = _read(parent, path.parent, (*children, path.resolve()), version, at("extends"))

    own = {} if name in shipped() else {_unspelled(at): f"{name}, line {n}" for at, n in numbers.items()}
    with _naming_the_line(name, lines := below.lines | own):
        # Points are replaced as a whole, and keep their nulls until they are applied.
        points = tree.pop("points", Empty())
        versions = Versions(
            file=version,
            oldest=min(version, below.versions.oldest),
            reserve=version if _sets_reserve(tree) else below.versions.reserve,
            points=below.versions.points if isinstance(points, Empty) else version,
        )
        points = below.points if isinstance(points, Empty) else points or {}
        if not isinstance(points, dict) or not all(isinstance(point, dict) for point in points.values()):
            raise RecipeError("points", "each name must hold the fields that it changes, or {}")
        return Preset(changed(below.fields, tree), points, lines, versions)


@contextmanager
def _naming_the_line(name: str, lines: Mapping[Place, str], point: str | None = None) -> Iterator[None]:
    try:
        yield
    except RecipeError as error:
        where = _line_of(error.field, lines, point) or name
        raise CommandError(f"{where}{f', at points.{point}' if point else ''}: {error}") from None


def _line_of(field: str, lines: Mapping[Place, str], point: str | None) -> str | None:
    """That of the field itself, or of the shared setting that a role's comes from."""
    place = tuple(field.split("."))
    places = [place, place[:-1]] if place[-1].isdecimal() else [place]  # A list may be written as text.
    places += [place[2:]] * (place[0] == "roles" and len(place) > 3)
    found = (lines.get(_unspelled(x)) for at in places for x in (("points", point or "", *at), at))
    return next(filter(None, found), None)


def _sets(tree: Any, place: Place) -> bool:
    """Whether an override changes this field, or the section that it stands in."""
    if not (place and isinstance(tree, dict)):
        return True
    return any(_unspelled((key,)) == place[:1] and _sets(value, place[1:]) for key, value in tree.items())


def _unspelled(place: Place) -> Place:
    return tuple(key.lstrip("-").replace("-", "_") for key in place)


def _check_draft(recipe: Recipe) -> None:
    if recipe.draft and recipe.chip != "host" and recipe.draft.tokens > schema.MAX_DRAFT_TOKENS:
        problem = f"vllm-ascend's MLA verifies up to {schema.MAX_DRAFT_TOKENS}; got {recipe.draft.tokens}"
        raise RecipeError("draft.tokens", problem)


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
            if name == envs.LAYERS:
                support.parse_layers(value)
            elif name in envs.DISPATCH and find_spec("torch"):
                from vllm_ascend_k3.ops import policy  # It asks the backends, which load torch.

                policy.parse(name, value)
        except ValueError as error:
            raise RecipeError(f"{where}.{name}", str(error).removeprefix(f"{name}: ")) from None


def _explained(error: Mapping[str, Any]) -> RecipeError:
    *parents, last = place = [str(part) for part in error["loc"] if part != "[key]"]
    field, found = ".".join(place), error["input"]
    names, what = names_at(tuple(parents))
    if error["type"] == "extra_forbidden" and field in FILE_FIELDS:
        return RecipeError(field, "it can stand only at the top of a file")
    if error["type"] == "extra_forbidden" or (what == "role" and last not in names):
        return RecipeError(field, unknown(last, names, what))
    if error["type"] == "missing":
        return RecipeError(field, "it is missing")
    problem = {
        "model_type": _FIELDS,
        "dict_type": _FIELDS,
        "string_pattern_mismatch": "it is empty, or has a character that cannot stand there",
        "string_type": "it must be text, so put it in quotes",
    }.get(error["type"], error["msg"].removeprefix("Value error, ").replace("Input", "it", 1))
    # A line such as `api_key:KEY` arrives here as text.
    return RecipeError(field, problem if problem is _FIELDS else f"{problem}; got {found!r:.80}")
