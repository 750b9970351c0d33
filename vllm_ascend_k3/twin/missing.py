"""Finds, among a compiler's errors, the parts of AscendC that the twin does not have."""

import re

from vllm_ascend_k3.twin.installation import HEADERS

_LACKED = "the twin does not have {}"
# In clang's words and in those of g++. A kernel's own mistake can look like the last two.
_CAUSES = (
    (
        r"no (?:member|type|template) named '(?P<name>\w+)' in (?:namespace )?'(?P<scope>AscendC[\w:]*)",
        _LACKED,
    ),
    (r"'(?P<name>\w+)' (?:is not a member of|in namespace) '(?P<scope>AscendC[\w:]*)", _LACKED),
    (
        r"'(?:const )?(?:class|struct) (?P<scope>AscendC[\w:]*).*' has no member named '(?P<name>\w+)'",
        _LACKED,
    ),
    (r"'(?P<scope>AscendC[\w:]*)::(?P<name>\w+)' has not been declared", _LACKED),
    (r"static assertion failed.*?: (?P<name>the twin [^\n]*)", "{}"),
    (
        r"no matching (?:member )?function for call to '(?:[\w:]+(?:<[^(\n]*>)?::)?(?P<name>\w+)"
        rf"(?s:.*?){re.escape(str(HEADERS))}\S+ (?:note: )?candidate",
        "the twin has no form of {} that takes these arguments",
    ),
    (
        r"(?:undeclared identifier|unknown type name|no template named|(?<=error:)) '(?P<name>[A-Z]\w+)'"
        r"(?=;|\n|$| was not declared| does not name a| has not been declared)",
        "{} is not declared; if it is part of AscendC, the twin does not have it",
    ),
)
_START = re.compile(r"^(?P<place>.+?:\d+)(?::\d+: error|: C\+\+): ", re.MULTILINE)


def in_brief(errors: str) -> str:
    """One line for each missing name, since other errors often follow from those. Or else all errors."""
    text = re.sub("[\u2018\u2019]", "'", errors)
    starts = list(_START.finditer(text))
    lines: dict[str, str] = {}
    for start, end in zip(starts, [*(each.start() for each in starts[1:]), len(text)], strict=False):
        place = start["place"]
        if place.startswith(str(HEADERS)):
            # g++ names the kernel's line before the error.
            place = [
                place,
                *re.findall(r"^(.+?:\d+):\d+: +required from", text[: start.start()], re.MULTILINE),
            ][-1]
        if cause := _cause(text[start.end("place") : end]):
            lines.setdefault(cause, f"{place}: {cause}")
    return "\n".join(lines.values()) or errors


def _cause(error: str) -> str | None:
    for pattern, words in _CAUSES:
        if (found := re.search(pattern, error)) and "\n" not in error[: found.start()]:
            return words.format("::".join(filter(None, (found.groupdict().get("scope"), found["name"]))))
    return None
