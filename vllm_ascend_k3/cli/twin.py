"""Check and time your own AscendC kernels on the CPU twin."""

from __future__ import annotations

import argparse
import importlib.util
import os
import signal
import sys
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_ascend_k3.cli.model_options import print_profile, soc_and_part, trace_file, write_trace
from vllm_ascend_k3.errors import CommandError

if TYPE_CHECKING:
    from vllm_ascend_k3.bench.script.run import Row

_RUN = "Run a Python script, and check and time each launch of twin.Kernels or twin.Operator in it."
_HEADINGS = "line", "kernel", "soc", "shape", "launches", "cores", "modelled µs", "busiest", "checks"
_ALIGNMENTS = "<<<<>>><<"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="action", required=True)
    usage = "%(prog)s SCRIPT [--soc SOC] [--profile] [--trace FILE] [--] [ARGUMENT ...]"
    run = commands.add_parser("run", help=_RUN, description=_RUN, usage=usage, allow_abbrev=False)
    run.add_argument(
        "script",
        nargs=argparse.REMAINDER,
        action=_Script,
        metavar="SCRIPT",
        help="it gets each argument that is not listed here, and all that follow --",
    )
    _add_options(run)


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--soc", help="use this chip, whichever the script names: a3, a5, or a part such as Ascend950PR_9579"
    )
    parser.add_argument("--profile", action="store_true", help="show the time of each line of each kernel")
    parser.add_argument(
        "--trace", type=Path, metavar="FILE", help="write the modelled timelines for Perfetto"
    )


class _Script(argparse.Action):
    """Takes our options from among the script's arguments, and keeps the others in their order."""

    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, words: Any, option: str | None = None
    ) -> None:
        if words[:1] == ["--"]:  # Before the script, it ends our options too.
            script, mixed, theirs = words[1:2], [], words[2:]
        else:
            end = words.index("--") if "--" in words else len(words)
            script, mixed, theirs = words[:1], words[1:end], words[end + 1 :]
        if not script:
            parser.error("the following arguments are required: SCRIPT")
        ours = argparse.ArgumentParser(parser.prog, parser.usage, add_help=False, allow_abbrev=False)
        _add_options(ours)
        args.script = [*script, *ours.parse_known_args(mixed, args)[1], *theirs]


def run(args: argparse.Namespace) -> int:
    from vllm_ascend_k3.bench.script.run import run_script

    _check(args)
    soc, part = soc_and_part(args.soc) if args.soc is not None else (None, None)
    rows, status = run_script(args.script, soc=soc, part=part, trace=bool(args.trace))
    if status == 128 + signal.SIGPIPE:
        return status
    try:
        if rows:
            _print_rows(rows, args.profile)
    finally:  # Even if nobody reads to the end.
        if args.trace:
            _write_trace(args.trace, rows)
    return _judge(rows, status)


def _check(args: argparse.Namespace) -> None:
    from vllm_ascend_k3.twin.installation import NOT_BUILT, RUNTIME

    script = Path(args.script[0])
    if not (os.path.isfile(script) and os.access(script, os.R_OK)):
        raise CommandError(f"cannot read the script {script}")
    if script.suffix in (".cpp", ".cc", ".asc", ".h"):
        raise CommandError(f"{script} is C++: give a Python script that launches it with twin.Kernels")
    if importlib.util.find_spec("torch") is None:
        raise CommandError("the twin needs torch: install this package with its [twin] extra")
    if not RUNTIME.exists():
        raise CommandError(NOT_BUILT)
    if args.trace:
        trace_file(args.trace).check()


def _print_rows(rows: list[Row], profile: bool) -> None:
    table = [_HEADINGS, *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    layout = "  ".join(f"{{:{side}{width}}}" for side, width in zip(_ALIGNMENTS, widths, strict=True))
    print(layout.format(*_HEADINGS).rstrip())
    for row, cells in zip(rows, table[1:], strict=True):
        print(layout.format(*cells).rstrip())
        for line in row.report.splitlines():
            print("   ", line.replace(f" {os.getcwd()}/", " "))
        if profile and row.timing:
            print_profile(row.timing)
    if sum(row.launches for row in rows) > 1:
        totals: dict[str, float] = defaultdict(float)
        for row in rows:
            totals[row.case.soc] += row.total_us
        if parts := [f"{total_us:.1f} µs on {soc}" for soc, total_us in totals.items() if total_us]:
            print(f"Modelled in all: {', '.join(parts)}.")
    sys.stdout.flush()


def _cells(row: Row) -> tuple[str, ...]:
    case, cores, time, busiest = row.case, "", "", ""
    if row.timing:
        time = " to ".join(dict.fromkeys((f"{row.least_us:.1f}", f"{row.most_us:.1f}")))
    elif row.ended > row.faults:
        time = "by the script"
    if row.timing and case.shape is not None:
        cores = "+".join(str(count) for count in row.timing.launches[0].cores.values() if count)
        for pipe, busy_us in list(row.timing.busy_us.items())[:1]:
            busiest = f"{pipe} {busy_us / row.timing.time_us:.0%}"
    if row.ended < row.launches:
        checks = "DID NOT END"
    elif row.faults:
        checks = "FAILED" if row.launches == 1 else f"{row.faults} FAILED"
    else:
        checks = "passed" if case.checks else "off"
    return _line(row), case.kernel, case.soc, _shape(row), str(row.launches), cores, time, busiest, checks


def _line(row: Row) -> str:
    return " < ".join(row.case.source)


def _shape(row: Row) -> str:
    return "(the rest)" if row.case.shape is None else "x".join(map(str, row.case.shape))


def _write_trace(path: Path, rows: list[Row]) -> None:
    timed = {number: (row, row.timing) for number, row in enumerate(rows, 1) if row.timing}
    traced = {
        f"{number}. {_line(row)} {row.case.kernel} {row.case.soc} {_shape(row)}": timing
        for number, (row, timing) in timed.items()
        if timing.launches[0].slices
    }
    if not traced:
        print(f"No launch has a timeline, so {path} is not written.", file=sys.stderr)
        return
    write_trace(path, traced)
    if len(traced) < len(timed):
        print(f"It holds {len(traced)} of the {len(timed)} timed rows.", file=sys.stderr)


def _judge(rows: list[Row], status: int) -> int:
    """A script that fails by itself passes its status on."""
    if status in (-signal.SIGINT, 128 + signal.SIGINT):
        raise KeyboardInterrupt
    running = [f"{row.case.kernel} at {_line(row)}" for row in rows if row.ended < row.launches]
    if status < 0 or running:
        how = f"was killed ({signal.strsignal(-status)})" if status < 0 else "ended"
        raise CommandError(f"the script {how}" + (f" in the launch of {running[0]}" if running else ""))
    if status in (0, 1) and (faults := sum(row.faults for row in rows)):
        raise CommandError(f"the twin found a fault in {faults} {'launch' if faults == 1 else 'launches'}")
    if status:
        print(f"The script ended with status {status}.", file=sys.stderr)
    elif not rows:
        raise CommandError("nothing was checked: the script made no launch of twin.Kernels or twin.Operator")
    return status
