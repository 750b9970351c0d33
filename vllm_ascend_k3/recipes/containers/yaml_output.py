"""YAML in which a text is the same text to every parser.

PyYAML leaves `y`, `1e3` and `0o7` without quotes, and the parsers of Compose and Kubernetes take them for
a truth value and numbers.
"""

import math
import re
from collections.abc import Iterable
from typing import Any

import yaml

from vllm_ascend_k3.errors import CommandError

_WORD = re.compile(r"(--)?[A-Za-z/][\w./-]*", re.ASCII)
_SPECIAL = {"y", "n", "yes", "no", "on", "off", "true", "false", "null", "nan", "inf", "infinity"}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        if "\0" in data:
            raise CommandError("an option holds a NUL character, which no command can be given")
        if _WORD.fullmatch(data) and data.lower() not in _SPECIAL:
            style = None
        elif data.isprintable():
            style = "'"
        else:
            is_lines = data.replace("\n", "").isprintable() and not data[0].isspace()
            style = "|" if is_lines else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def dump(comments: Iterable[str], documents: Iterable[dict[str, Any]]) -> str:
    # YAML has line breaks beyond ASCII, which would end a comment.
    lines = ("".join(x if x.isprintable() else " " for x in comment) for comment in comments)
    body = yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf)
    return "".join(f"# {line}\n" for line in lines) + body


def escaped(value: Any) -> Any:
    """Compose would replace `$NAME`, and Kubernetes `$(NAME)`. Both read `$$` as one `$`."""
    if isinstance(value, dict):
        return {key: escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(escaped, value))
    return value.replace("$", "$$") if isinstance(value, str) else value
