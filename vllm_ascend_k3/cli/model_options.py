"""The options `--soc`, `--profile` and `--trace`, which `bench ops` and `twin run` share."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_ascend_k3.cli.output_file import OutputFile
from vllm_ascend_k3.errors import CommandError

if TYPE_CHECKING:
    from vllm_ascend_k3.bench.model import Timing

_COLUMNS = "    {:<11} {:>9} {:>9} {:>9} {:>8}  {:<17} {}"


def soc_and_part(chip: str) -> tuple[str, str | None]:
    from vllm_ascend_k3.bench.model import parts

    socs = dict.fromkeys(part.soc for part in parts().values())
    if chip in socs:
        return chip, None
    if chip not in parts():
        raise CommandError(f"--soc: got {chip!r}, expected one of {', '.join([*socs, *parts()])}")
    return parts()[chip].soc, chip


def print_profile(timing: Timing, count: int | None = None) -> None:
    """The `count` lines that work longest and half as many that wait longest, or all of them."""
    from vllm_ascend_k3.bench.ops import profile

    lines = profile.by_line(timing)
    launches = timing.launches
    print("    busy µs:", ", ".join(f"{pipe} {busy_us:.1f}" for pipe, busy_us in timing.busy_us.items()))
    print(
        f"    launch {sum(launch.launch_us for launch in launches):.1f} µs,"
        f" bank conflicts {sum(line.conflicts_us for line in lines):.1f} µs,"
        f" memory {sum(launch.memory_bytes for launch in launches) / 1e6:.1f} MB,"
        f" L2 {sum(launch.l2_bytes for launch in launches) / 1e6:.1f} MB. On the average core:"
    )
    print(_COLUMNS.format("pipe", "busy µs", "conflicts", "waited", "calls", "call", "source"))
    working = [line for line in lines if line.busy_us][:count]
    waiting = sorted(
        (line for line in lines if line.waited_us and not line.busy_us), key=lambda x: -x.waited_us
    )
    for line in working + waiting[: count and (count + 1) // 2]:
        times = (f"{us:.2f}" if us else "" for us in (line.busy_us, line.conflicts_us, line.waited_us))
        print(
            _COLUMNS.format(line.pipe, *times, f"{line.executions:.0f}", line.call, " < ".join(line.source))
        )
    print(flush=True)


def trace_file(path: Path) -> OutputFile:
    return OutputFile("--trace", path, ("traceEvents",), b", modelled: core ")


def write_trace(path: Path, timings: Mapping[str, Timing]) -> None:
    from vllm_ascend_k3.bench.ops import profile

    trace_file(path).write(json.dumps(profile.trace(timings)))
    print(f"Wrote {path}, which https://ui.perfetto.dev opens.", file=sys.stderr)
