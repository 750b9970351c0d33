"""YAML without its traps: a repeated key, 010 for eight, 1:30 for ninety, aliases that never end."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import yaml

from vllm_ascend_k3.deploy.recipes.schema import RecipeError

MAX_BYTES = 1 << 20
MAX_VALUES = 20_000
_TOO_MANY_VALUES = f"the limit is {MAX_VALUES:,} values, with aliases written out"


class _Loader(yaml.SafeLoader):
    nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Counts while it reads, since PyYAML takes seconds over a list of a megabyte."""
        self.nodes += 1
        if self.nodes > 2 * MAX_VALUES:  # Each value may have a key.
            raise yaml.MarkedYAMLError(problem=_TOO_MANY_VALUES, problem_mark=self.get_mark())
        return super().compose_node(parent, index)

    def number(self, node: yaml.ScalarNode) -> Any:
        if re.fullmatch(r"[-+]?(0|[1-9][\d_]{0,30})", node.value):
            return self.construct_yaml_int(node)
        return self.construct_yaml_float(node) if re.fullmatch(r"[^:]*\.[^:]*", node.value) else node.value

    def mapping(self, node: yaml.MappingNode) -> dict[str, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                problem = (
                    f"{key.value} is given twice" if isinstance(key.value, str) else "a key must be text"
                )
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        self.flatten_mapping(node)
        return {key.value: self.construct_object(value, deep=True) for key, value in node.value}


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.mapping)


def parse(text: bytes | str, source: str) -> Any:
    """Bytes may be UTF-8 or, with a byte order mark, UTF-16."""
    if len(text) > MAX_BYTES:
        raise RecipeError(source, f"the limit is {MAX_BYTES:,} bytes")
    try:
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None
        if len(nodes := list(islice(_nodes(root), MAX_VALUES + 1))) > MAX_VALUES:
            raise RecipeError(source, _TOO_MANY_VALUES)
        if sum(map(_own_characters, nodes)) > MAX_BYTES:
            raise RecipeError(source, f"the limit is {MAX_BYTES:,} characters, with aliases written out")
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces" if "'\\t'" in str(error.problem) else ""
        if "\xa0" in (text if isinstance(text, str) else text.decode(errors="ignore")):
            hint += "; the text has no-break spaces, which YAML does not take for spaces"
        raise RecipeError(source + line, f"{error.problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        raise RecipeError(source, f"byte {error.position} is not text; save the file as UTF-8") from None
    except RecursionError:
        raise RecipeError(source, "it is nested too deeply, or an alias holds itself") from None
    except (ValueError, KeyError, TypeError) as error:  # What PyYAML raises at a value that belies its tag.
        raise RecipeError(source, f"a value cannot be read ({error})") from None


def _own_characters(node: yaml.Node) -> int:
    if isinstance(node, yaml.MappingNode):
        return sum(len(key.value) for key, _ in node.value)
    return len(node.value)


def _nodes(node: yaml.Node) -> Iterator[yaml.Node]:
    yield node
    if not isinstance(node, yaml.ScalarNode):
        for child in node.value:
            yield from _nodes(child[1] if isinstance(node, yaml.MappingNode) else child)
