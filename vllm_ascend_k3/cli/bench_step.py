"""Model one rank's kernel time for a whole step of a preset, with our layers and with vllm-ascend's."""

import argparse
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from vllm_ascend_k3.bench.step import plot, records
from vllm_ascend_k3.bench.step.records import Step
from vllm_ascend_k3.bench.step.report import Report, gain, report
from vllm_ascend_k3.cli.argument_types import count
from vllm_ascend_k3.cli.output_file import OutputFile
from vllm_ascend_k3.errors import CommandError

_SIZES = {"prefill": "tokens", "decode": "batch"}
_LONGEST_BAR = 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("preset", help="a shipped preset, such as a3-4node")
    add("--phase", required=True, choices=list(_SIZES))
    add("--point", metavar="NAME", help="an operating point; by default the first")
    add("--tokens", type=count, metavar="N", help="the length of a prefill's one prompt (default: 8192)")
    add("--batch", type=count, metavar="N", help="a decode's requests on each engine (default: up to 16)")
    add("--kernels", action="store_true", help="also list every kernel, with its launches and its price")
    add("--layers", action="store_true", help="also show what each of our layers saves or costs")
    add("--plot", type=Path, metavar="FILE", help="write the groups' times as an SVG picture")
    add("--json", action="store_true", help="print all figures as JSON")


def run(args: argparse.Namespace) -> None:
    step = _step(args)
    figures = report(step)
    if args.plot:
        OutputFile("--plot", args.plot, None, plot.MARK.encode()).write(plot.svg(figures, title(step)))
    if args.json:
        print(json.dumps(figures, indent=1))
        return
    print(
        f"{title(step)}\nOne rank's kernel time on an {step.chip.upper()}. It is modelled, and not measured."
    )
    sections = [_groups, _totals, _collectives, *[_layers] * args.layers, *[_kernels] * args.kernels]
    for section in sections:
        print("", *section(figures), sep="\n")


def title(step: Step) -> str:
    preset = f"{step.preset} --point {step.point}" if step.point else step.preset
    if step.phase == "prefill":
        return f"{preset}: prefill of {step.size:,} tokens"
    return f"{preset}: decode of {step.size} request{'s' * (step.size > 1)} on each engine"


def _step(args: argparse.Namespace) -> Step:
    for phase, option in _SIZES.items():
        if getattr(args, option) and phase != args.phase:
            raise CommandError(
                f"--{option} is for --phase {phase}; {args.phase} takes --{_SIZES[args.phase]}"
            )
    if args.preset not in records.presets():
        raise _not_recorded("the preset", repr(args.preset), records.presets())
    steps = [step for step in records.read(args.preset) if step.phase == args.phase]
    points = [step.point for step in steps if step.point]
    if args.point is not None and args.point not in points:
        if not points:
            raise CommandError(f"--point: got {args.point!r:.80}, and {args.preset} has no operating points")
        raise _not_recorded("--point", repr(args.point), points)
    sizes = {step.size: step for step in steps if step.point == (args.point or steps[0].point)}
    option, default = _SIZES[args.phase], next(size for size, step in sizes.items() if step.layers)
    if (size := getattr(args, option) or default) not in sizes:
        raise _not_recorded(f"--{option}", str(size), sorted(sizes))
    if args.layers and size != default:
        raise CommandError(f"--layers: each layer is recorded alone only at --{option} {default}")
    return sizes[size]


def _not_recorded(name: str, value: str, recorded: Iterable[object]) -> CommandError:
    choices = ", ".join(map(str, dict.fromkeys(recorded)))
    return CommandError(f"{name}: got {value:.80}, and there are records only for {choices}")


def _table(alignments: str, rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(f"{cell:{a}{w}}" for cell, a, w in zip(row, alignments, widths, strict=True)).rstrip()


def _sources(times: dict[str, float]) -> str:
    if len(times) < 2:
        return "".join(times)
    return " + ".join(f"{time / sum(times.values()):.1%} {source}" for source, time in times.items())


def _groups(figures: Report) -> Iterator[str]:
    rows = [("group", "", "modelled µs", "", "priced by")]
    longest = max(row[f"{side}_us"] for row in figures["rows"] for side in ("stock", "ours"))
    for row in figures["rows"]:
        is_shared = all(kernel["ours_launches"] == kernel["stock_launches"] for kernel in row["kernels"])
        for label, side in [("both", "stock")] if is_shared else [("stock", "stock"), ("ours", "ours")]:
            time_us, group = row[f"{side}_us"], row["group"] * (side == "stock")
            bar = "█" * round(_LONGEST_BAR * time_us / longest)
            rows.append((group, label, f"{time_us:,.0f}", bar, _sources(row[f"{side}_priced_by"])))
    return _table("<<><<", rows)


def _totals(figures: Report) -> Iterator[str]:
    rows = [("", "stock µs", "ours µs", "less kernel time")]
    for label, totals in (
        ("Total", figures),
        ("With older versions at their limits", figures["older_at_limit"]),
    ):
        rows.append((label, f"{totals['stock_us']:,.0f}", f"{totals['ours_us']:,.0f}", f"{gain(totals):.1%}"))
    return _table("<>>>", rows)


def _collectives(figures: Report) -> Iterator[str]:
    totals: dict[str, Counter[str]] = {}
    for each in figures["collectives"]:
        for side in ("stock", "ours"):
            launches = each[f"{side}_launches"]
            sums = {side: launches, f"{side} bytes": launches * each["bytes"]}
            totals.setdefault(each["operator"], Counter()).update(sums)
    rows = [("collectives, whose time is in no total", "stock calls", "MB", "our calls", "MB")]
    for operator, sums in totals.items():
        stock, ours = ((f"{sums[x]:,}", f"{sums[f'{x} bytes'] / 1e6:,.1f}") for x in ("stock", "ours"))
        rows.append((operator, *stock, *ours))
    return _table("<>>>>", rows)


def _layers(figures: Report) -> Iterator[str]:
    rows = [("layer", "default", "saves µs", "of stock's", "with older versions at their limits", "")]
    for layer in figures["layers"]:
        cells = "", "", ""
        if not layer["note"]:
            saved, at_limit = layer["saves_us"], layer["saves_us_older_at_limit"]
            shares = saved / figures["stock_us"], at_limit / figures["older_at_limit"]["stock_us"]
            cells = f"{saved:,.0f}", f"{shares[0]:z.2%}", f"{shares[1]:z.2%}"
        rows.append((layer["name"], "on" if layer["on"] else "off", *cells, layer["note"]))
    return _table("<<>>><", rows)


def _kernels(figures: Report) -> Iterator[str]:
    rows = [("kernel", "stock launches", "our launches", "each µs", "priced by", "operands")]
    for row in figures["rows"]:
        rows.append((row["group"], "", "", "", "", ""))
        for each in row["kernels"]:
            numbers = str(each["stock_launches"]), str(each["ours_launches"]), f"{each['each_us']:,.1f}"
            rows.append((f"  {each['operator']}", *numbers, each["priced_by"], each["operands"]))
    return _table("<>>><<", rows)
