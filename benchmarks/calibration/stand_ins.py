"""Models our own plain kernels beside msopmodeling's profiles of three operators on a 910B4.

The profiles time the vendor's kernels, whose sources the twin cannot run. Ours take the same shapes on the
same number of cores, so each error holds both the model's and the kernels' difference.
"""

import csv
import functools
import json
import statistics
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_k3 import twin
from vllm_ascend_k3.bench.model import modelled

HERE = Path(__file__).parent
PROFILES = "tilesim/tests/st/ops_accuracy/eng_ops_classic/{}_zhanlu_profiling_910B4_1.csv"
EPSILON = 1e-6


@functools.cache
def _kernels(name: str) -> twin.Kernels:
    return twin.Kernels(HERE / f"{name}.cpp", include=[HERE.parents[1] / "csrc"])


def add(x: Tensor, y: Tensor, blocks: int) -> Tensor:
    z = torch.empty_like(x)
    _kernels("add").launch(
        "add", {"x": x, "y": y}, {"z": z}, blocks=blocks, tiling=struct.pack("I", x.numel())
    )
    return z


def rms_norm(x: Tensor, gamma: Tensor, blocks: int) -> Tensor:
    y, tiling = torch.empty_like(x), struct.pack("IIf", *x.shape, EPSILON)
    _kernels("rms_norm").launch("rms_norm", {"x": x, "gamma": gamma}, {"y": y}, blocks=blocks, tiling=tiling)
    return y


def mat_mul(a: Tensor, b: Tensor, blocks: int) -> Tensor:
    c, tiling = a.new_empty(len(a), len(b)), struct.pack("III", len(a), *b.shape)
    _kernels("mat_mul").launch("mat_mul", {"a": a, "b": b}, {"c": c}, blocks=blocks, tiling=tiling)
    return c


OPERATORS = {"Add": add, "RmsNorm": rms_norm, "MatMul": mat_mul}


def measured(folder: Path, row: dict[str, Any]) -> tuple[list[float], int]:
    """The microseconds of each profiled bfloat16 call with the row's shapes, and their usual cores."""
    with (folder / PROFILES.format(row["table"])).open(newline="") as table:
        calls = [
            call
            for call in csv.DictReader(table)
            if call["inputs_shape"] == str(row["shapes"])
            and call["inputs_dtype"] == str(["torch.bfloat16"] * 2)
        ]
    return [float(call["profiling_time"]) for call in calls], statistics.mode(
        int(c["block_dim"]) for c in calls
    )


def table(folder: Path) -> Iterator[list[str]]:
    """`folder` is where msopmodeling is installed."""
    yield ["Operator", "Inputs", "Cores", "Measured µs: median (range)", "Modelled µs", "Error"]
    yield ["---", "---", "--:", "--:", "--:", "--:"]
    errors = []
    for row in json.loads((HERE / "stand_ins.json").read_text()):
        times, blocks = measured(folder, row)
        inputs = [torch.empty(shape, dtype=torch.bfloat16) for shape in row["shapes"]]
        with modelled(part="Ascend910B4") as timing:
            OPERATORS[row["op"]](*inputs, blocks)
        median = statistics.median(times)
        errors.append(timing.time_us / median - 1)
        shapes = ", ".join(" x ".join(map(str, shape)) for shape in row["shapes"])
        spread = f"{median:.1f} ({min(times):.1f} to {max(times):.1f})"
        yield [row["op"], shapes, str(blocks), spread, f"{timing.time_us:.1f}", f"{errors[-1]:+.0%}"]
    yield ["Median size of the error", "", "", "", "", f"{statistics.median(map(abs, errors)):.0%}"]
