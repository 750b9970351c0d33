"""The table of the AscendC calls that the twin has, as clang reads them in its headers."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from clang.cindex import AccessSpecifier, Cursor, CursorKind

from vllm_ascend_k3.twin.device_cpp.syntax import Source

HEADERS = Path(__file__).resolve().parents[1] / "csrc" / "twin" / "include"
# By header, in the table's order.
FAMILIES = {
    "tensor": "Tensors",
    "allocator": "Memory",
    "pipe": "Memory",
    "queues": "Queues",
    "data_copy": "Copies",
    "atomics": "Copies",
    "vector": "Vector arithmetic and casts",
    "masks": "Masks",
    "reductions": "Reductions",
    "selection": "Comparison and selection",
    "gather": "Gathers and transposes",
    "transpose": "Gathers and transposes",
    "cube": "The cube",
    "convolution_load": "The cube",
    "registers": "A5's registers",
    "sync": "Synchronisation",
    "system": "The core and the launch",
    "debug": "Debugging",
    "activations": "High-level calls",
    "high_level": "High-level calls",
    "older_calls": "Older names and helpers",
}
_FUNCTIONS = {CursorKind.FUNCTION_DECL, CursorKind.FUNCTION_TEMPLATE, CursorKind.CXX_METHOD}
_CLASSES = {CursorKind.CLASS_DECL, CursorKind.CLASS_TEMPLATE}


def table() -> str:
    # A5 has every name that A3 has.
    source = Source('#include "kernel_operator.h"', [f"-I{HEADERS}", "-D__NPU_ARCH__=3510"])
    families: dict[str, set[str]] = defaultdict(set)
    for namespace in source.declarations():
        if namespace.spelling == "AscendC":
            for cursor, entry in _entries(namespace, ""):
                families[FAMILIES[Path(cursor.location.file.name).stem]].add(entry)
    rows = (
        f"| {name} | {', '.join(sorted(families[name], key=lambda entry: entry.split('`')[1]))} |\n"
        for name in dict.fromkeys(FAMILIES.values())
    )
    return "| Family | Calls |\n|---|---|\n" + "".join(rows)


def _entries(namespace: Cursor, prefix: str) -> Iterator[tuple[Cursor, str]]:
    for cursor in namespace.get_children():
        name = f"`{prefix}{cursor.spelling}`"
        if cursor.kind == CursorKind.NAMESPACE:
            yield from _entries(cursor, f"{prefix}{cursor.spelling}::")
        elif _is_call(cursor):
            yield cursor, name
        elif cursor.kind in _CLASSES and cursor.is_definition() and "Params" not in name:
            methods = ", ".join(f"`{method}`" for method in sorted(set(_methods(cursor))))
            yield cursor, f"{name} ({methods})" if methods else name


def _methods(owner: Cursor) -> Iterator[str]:
    for cursor in owner.get_children():
        if _is_call(cursor) and cursor.access_specifier == AccessSpecifier.PUBLIC:
            yield cursor.spelling


def _is_call(cursor: Cursor) -> bool:
    return cursor.kind in _FUNCTIONS and not cursor.spelling.startswith(("Twin", "operator"))
