"""The launches of each preset's steps, as `make steps` has recorded them. See docs/source/bench-step.md."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

FOLDER = Path(__file__).with_name("recorded")
VERSION = 1
# The tokens that each request of a decode step has in its cache.
CONTEXT = 8000

Phase = Literal["prefill", "decode"]


class Kernel(NamedTuple):
    group: str
    operator: str
    operands: str
    # What its definition demands: each byte once, and 16-bit operations on the cube.
    bytes: int
    operations: int
    # The bytes that it hands to other ranks.
    sent: int
    twin_us: float | None


Launches = Counter[Kernel]


class Layer(NamedTuple):
    is_on: bool
    # The step with this one layer switched the other way, or why there is no such step.
    switched: Launches | str


@dataclass(frozen=True)
class Step:
    preset: str
    point: str | None
    role: str
    phase: Phase
    # A prefill's tokens, or a decode's requests.
    size: int
    chip: str
    # A launch's microseconds, then the bytes and the 16-bit operations of a microsecond.
    peaks: tuple[float, float, float]
    stock: Launches
    ours: Launches
    # Empty but for the phase's default size.
    layers: dict[str, Layer]


def presets() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.json"))


def read(preset: str) -> list[Step]:
    return parse(preset, (FOLDER / f"{preset}.json").read_text())


def parse(preset: str, text: str) -> list[Step]:
    content = json.loads(text)
    if content["version"] != VERSION:
        raise ValueError(f"the records of {preset} have version {content['version']}, expected {VERSION}")
    kernels = [Kernel(*fields) for fields in content["kernels"]]

    def changed(launches: Launches, changes: dict[str, int]) -> Launches:
        launches = launches.copy()
        launches.update({kernels[int(index)]: count for index, count in changes.items()})
        return +launches

    def step(each: dict[str, Any]) -> Step:
        stock = changed(Counter(), each["stock"])
        ours = changed(stock, each["ours"])
        layers = {
            name: Layer(is_on, switched if isinstance(switched, str) else changed(ours, switched))
            for name, (is_on, switched) in each["layers"].items()
        }
        where = each["point"], each["role"], each["phase"], each["size"]
        return Step(preset, *where, content["chip"], tuple(content["peaks"]), stock, ours, layers)

    return list(map(step, content["steps"]))


def text_of(steps: list[Step]) -> str:
    """A line for each kernel and each step. A step holds stock's launches, and what differs from there on."""
    indices: dict[Kernel, int] = {}

    def changes(old: Launches, new: Launches) -> dict[int, int]:
        counts = ((kernel, new[kernel] - old[kernel]) for kernel in {**old, **new})
        return {indices.setdefault(kernel, len(indices)): count for kernel, count in counts if count}

    def fields(step: Step) -> dict[str, Any]:
        named = {name: getattr(step, name) for name in ("point", "role", "phase", "size")}
        named |= {"stock": changes(Counter(), step.stock), "ours": changes(step.stock, step.ours)}
        layers = {
            name: (is_on, switched if isinstance(switched, str) else changes(step.ours, switched))
            for name, (is_on, switched) in step.layers.items()
        }
        return named | {"layers": layers}

    def lines(items: Iterable[object]) -> str:
        return ",\n".join(json.dumps(item, separators=(",", ":")) for item in items)

    head = json.dumps({"version": VERSION, "chip": steps[0].chip, "peaks": steps[0].peaks})
    body = lines(map(fields, steps))
    return f'{head[:-1]},\n"kernels": [\n{lines(indices)}\n],\n"steps": [\n{body}\n]}}\n'
