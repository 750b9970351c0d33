"""PyYAML reads a preset's bytes. This adds limits, and stops the slips that YAML takes for something else."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, NamedTuple

import yaml

from vllm_ascend_k3.recipes.schema import RecipeError

MAX_BYTES = 1 << 20
MAX_VALUES = 20_000
MAX_DEPTH = 32
_TOO_MANY_VALUES = f"the limit is {MAX_VALUES:,} values, with aliases written out"
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep, or an alias holds itself"
_NO_COMMAS = "write a number without commas, and put text that has a comma in quotes"
_ODD_SPACES = "the text has no-break spaces or their like, which YAML does not take for spaces"
_ODD_SPACE = "[\xa0\u2000-\u200b\u202f\u3000\ufeff]"
_TAG = "tag:yaml.org,2002:"
# YAML 1.1 also takes 010 for eight, 1:30 for ninety and 2026-01-31 for a date. Here those stay text.
_NOT_TEXT = {_TAG + "int": r"[-+]?(0|[1-9][\d_]{0,30})", _TAG + "float": r"[^:]*", _TAG + "timestamp": ""}

Place = tuple[str, ...]


@dataclass(frozen=True)
class Empty:
    """What a key holds if nothing follows it. YAML says null, but its writer seldom means that."""


class Document(NamedTuple):
    value: Any
    lines: dict[Place, int]


class _Loader(yaml.SafeLoader):
    pass


_Loader.add_constructor(_TAG + "null", lambda _, node: None if node.value else Empty())


def parse(text: bytes | str, source: str) -> Document:
    if len(text) > MAX_BYTES:
        raise RecipeError(source, f"the limit is {MAX_BYTES:,} bytes")
    try:
        _check_size(text)
        if (root := yaml.compose(text, _Loader)) is None:
            return Document(Empty(), {})
        nodes = list(islice(_nodes(root), 2 * MAX_VALUES + 2))
        if sum(place is not None for place, _ in nodes) > MAX_VALUES:
            raise RecipeError(source, _TOO_MANY_VALUES)
        if sum(len(node.value) for _, node in nodes) > MAX_BYTES:
            raise RecipeError(source, f"the limit is {MAX_BYTES:,} characters, with aliases written out")
        lines = {place: node.start_mark.line + 1 for place, node in nodes if place}  # For a list's items.
        for place, node in nodes:
            _check(node)
            if _is_text(node, is_key=place is None):
                node.tag = _TAG + "str"
            if isinstance(node, yaml.MappingNode) and place is not None:
                lines |= {(*place, key.value): key.start_mark.line + 1 for key, _ in node.value}
        return Document(_Loader("").construct_document(root), lines)
    except yaml.MarkedYAMLError as error:
        mark, problem = error.problem_mark, str(error.problem)
        if "'\\t'" in problem:
            problem += "; indent with spaces"
        elif mark and type(error) is not yaml.MarkedYAMLError and re.search(_ODD_SPACE, str(mark.buffer)[1:]):
            problem += f"; {_ODD_SPACES}"
        elif problem.startswith("mapping values are not allowed"):
            problem += "; check the indentation, and the space after the colon, here and in the line before"
        raise RecipeError(f"{source}, line {mark.line + 1}" if mark else source, problem) from None
    except yaml.reader.ReaderError as error:
        raise RecipeError(source, f"byte {error.position} is not text; save the file as UTF-8") from None
    except (ValueError, KeyError, TypeError, IndexError) as error:  # At a value that belies its tag.
        raise RecipeError(source, f"a value cannot be read ({error})") from None


def _check_size(text: bytes | str) -> None:
    """Counts while it reads, since PyYAML takes seconds over a list of a megabyte."""
    count = depth = 0
    for event in yaml.parse(text, _Loader):
        count += isinstance(event, yaml.NodeEvent)
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if count > 2 * MAX_VALUES or depth > MAX_DEPTH:  # Each value may have a key.
            raise _error(event, _TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY_VALUES)


def _nodes(node: yaml.Node, place: Place = ()) -> Iterator[tuple[Place | None, yaml.Node]]:
    """With aliases written out. A key has no place."""
    if len(place) > MAX_DEPTH:
        raise _error(node, _TOO_DEEP)
    yield place, node
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield from _nodes(item, (*place, str(index)))
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _error(key, "a key must be text")
            yield None, key
            yield from _nodes(value, (*place, key.value))


def _is_text(node: yaml.Node, *, is_key: bool) -> bool:
    if is_key:
        return node.tag != _TAG + "merge"
    return node.tag in _NOT_TEXT and not re.fullmatch(_NOT_TEXT[node.tag], node.value)


def _check(node: yaml.Node) -> None:
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            if key.value in seen:
                raise _error(key, f"{key.value} is given twice")
            seen.add(key.value)
            if node.flow_style and _is_empty(value):
                name = key.value.partition(":")[0]  # The rest may be an API key.
                rule = "between { and } a colon needs a space after it, and every comma ends a value"
                raise _error(key, f"{name} has no value: {rule}; {_NO_COMMAS}")
    elif isinstance(node, yaml.SequenceNode):
        if empty := next(filter(_is_empty, node.value), None):
            raise _error(empty, "an item of the list is empty")
        for first, second in pairwise(node.value):
            is_joined = node.flow_style and first.end_mark.index + 1 == second.start_mark.index
            if is_joined and _is_plain(first, r"\d{1,3}") and _is_plain(second, r"0\d\d"):
                raise _error(second, f"{first.value},{second.value} would be two items; {_NO_COMMAS}")
    elif _is_plain(node, r"[1-9]\d{0,2}(,\d{3})+"):
        raise _error(node, f"{node.value} is no number; {_NO_COMMAS}")
    elif _is_plain(node, f"{_ODD_SPACE}.*|.*{_ODD_SPACE}"):
        raise _error(node, _ODD_SPACES)
    elif _is_plain(node, "[\u2018\u201c\u201e].*[\u2019\u201c\u201d]"):
        raise _error(node, f"the curly quotes of {node.value} would be part of the text; use straight ones")


def _is_plain(node: yaml.Node, pattern: str) -> bool:
    """Whether it is such a text, and has no quotes."""
    return isinstance(node, yaml.ScalarNode) and not node.style and bool(re.fullmatch(pattern, node.value))


def _is_empty(node: yaml.Node) -> bool:
    return _is_plain(node, "")


def _error(at: yaml.Node | yaml.Event, problem: str) -> yaml.MarkedYAMLError:
    mark: Any = at.start_mark
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
