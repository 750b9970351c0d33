"""Time the operators, a whole step, a server under load, the parts of its steps, or a transfer."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_ascend_k3.cli import bench_serving, bench_step, bench_transfer
from vllm_ascend_k3.cli.model_options import print_profile, soc_and_part, trace_file, write_trace
from vllm_ascend_k3.errors import CommandError

if TYPE_CHECKING:
    from vllm_ascend_k3.bench.cases.work import Case
    from vllm_ascend_k3.bench.ops.timing import Row, Subject

_OPS = "Time the operators at K3's shapes: measured on an NPU or a GPU, and elsewhere modelled in the twin."
_MODULES = {"step": bench_step, "transfer": bench_transfer}
_DEFAULT_BACKENDS = {None: ["ascendc"], "cuda": ["triton"], "npu": ["ascendc"]}
_HEADINGS = "op", "case", "backend", "soc", "kind", "time µs", "limit µs", "x limit", "busiest"
_COLUMNS = "{:<20} {:<18} {:<11} {:<16} {:<8} {:>10} {:>9} {:>7}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(dest="benchmark", required=True)
    ops = benchmarks.add_parser("ops", help=_OPS, description=_OPS)
    bench_serving.add_parsers(benchmarks)
    for name, module in _MODULES.items():
        module.add_arguments(benchmarks.add_parser(name, help=module.__doc__, description=module.__doc__))
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    ops.add_argument("--op", **several, help="operators, such as chunk_kda_fwd (default: all)")
    ops.add_argument("--case", **several, help="cases, such as h6_t8192 or 'b128_*' (default: all)")
    ops.add_argument(
        "--soc",
        **several,
        help="model these chips, even beside a device: a3, a5, or a part such as Ascend950PR_9579",
    )
    ops.add_argument("--backend", **several, choices=("ascendc", "triton", "torch"))
    ops.add_argument(
        "--peer",
        action="store_true",
        help="also model vllm-ascend's kernels on an A3; on a GPU, time FlashKDA, FlashMLA and other peers",
    )
    ops.add_argument(
        "--calls",
        type=int,
        default=1,
        metavar="N",
        help="measure N calls in a row, each on its own tensors, and report the time of one (default: 1)",
    )
    ops.add_argument("--json", action="store_true", help="print a list of rows")
    ops.add_argument("--trace", type=Path, metavar="FILE", help="write the modelled timelines for Perfetto")
    ops.add_argument(
        "--profile",
        nargs="?",
        type=int,
        const=25,
        metavar="LINES",
        help="show each pipe's time, and the source lines that work and wait longest",
    )
    ops.add_argument(
        "--double-guesses",
        action="store_true",
        help="double the model's constants that no measurement covers",
    )


def run(args: argparse.Namespace) -> None:
    if args.benchmark in _MODULES:
        return _MODULES[args.benchmark].run(args)
    if args.benchmark != "ops":
        return bench_serving.run(args)
    from vllm_ascend_k3.bench.ops.measure import peaks
    from vllm_ascend_k3.bench.ops.timing import time_case

    cases, subjects = _cases(args), _subjects(args)
    pairs = [(case, subject) for case in cases for subject in subjects if subject.serves(case)]
    _check(args, pairs)
    rows = []
    if not args.json:
        print(_COLUMNS.format(*_HEADINGS))
    for case, subject in pairs:
        try:
            row = time_case(
                case, subject, trace=bool(args.trace), guesses_doubled=args.double_guesses, calls=args.calls
            )
        except (ValueError, RuntimeError) as error:
            if subject.peer and isinstance(error, NotImplementedError):
                continue
            raise CommandError(f"{case.op} {case.name} on {subject.backend}: {error}") from None
        rows.append(row)
        if not args.json:
            _print_row(row)
        if args.profile and row.timing:
            print_profile(row.timing, args.profile)
    if args.json:
        print(json.dumps([row.as_json() for row in rows], indent=1))
    _print_comparisons(rows, {subject.backend for subject in subjects if subject.peer and subject.device})
    for device in {subject.device for _, subject in pairs if subject.device}:
        launch_us, bandwidth, rate = peaks(device, args.calls)
        rates = f"a copy moves {bandwidth / 1e3:,.0f} GB/s and a product makes {rate / 1e6:,.1f} TFLOP/s"
        print(f"On this {device} device a launch takes {launch_us:.1f} µs, {rates}.", file=sys.stderr)
    if args.calls > 1:
        print(f"Each time, the launch's too, is the share of {args.calls} calls in a row.", file=sys.stderr)
    if args.trace:
        timings = {f"{row.op} {row.case} {row.backend} {row.soc}": row.timing for row in rows if row.timing}
        write_trace(args.trace, timings)


def _cases(args: argparse.Namespace) -> list[Case]:
    from vllm_ascend_k3.bench.cases import ascendc, vllm_ascend

    cases = ascendc.CASES + (vllm_ascend.CASES if args.peer else [])
    for option, patterns, field in (("--op", args.op, "op"), ("--case", args.case, "name")):
        names = dict.fromkeys(getattr(case, field) for case in cases)
        for pattern in patterns or ():
            if not any(fnmatchcase(name, pattern) for name in names):
                raise CommandError(f"{option}: got {pattern!r}, expected one of {', '.join(names)}")
        cases = [case for case in cases if any(fnmatchcase(getattr(case, field), p) for p in patterns or "*")]
    return cases


def _subjects(args: argparse.Namespace) -> list[Subject]:
    from vllm_ascend_k3.bench.ops import measure
    from vllm_ascend_k3.bench.ops.timing import Subject
    from vllm_ascend_k3.ops.ascendc import twin
    from vllm_ascend_k3.twin.installation import NOT_BUILT

    device = measure.accelerator()
    subjects = []
    for backend in dict.fromkeys(args.backend or _DEFAULT_BACKENDS[None if args.soc else device]):
        if backend == "ascendc" and (args.soc or device != "npu"):
            if not twin.is_built(twin.SOCS[0]):
                raise CommandError(NOT_BUILT)
            chips = map(soc_and_part, dict.fromkeys(args.soc or twin.SOCS))
            subjects += [Subject(backend, soc, part=part) for soc, part in chips]
        elif backend == "triton" and device is None:
            raise CommandError("--backend triton needs a GPU or an NPU")
        else:
            subjects.append(Subject(backend, measure.device_name(device or "cpu"), device or "cpu"))
    if args.peer:
        peers = _peers(subjects)
        if not peers and not any(subject.device == "cuda" for subject in subjects):
            raise CommandError("--peer needs a CUDA GPU, or the model of an A3")
        subjects += peers
    return subjects


def _peers(ours: list[Subject]) -> list[Subject]:
    from vllm_ascend_k3.bench.ops import ascend_peers, measure
    from vllm_ascend_k3.bench.ops.timing import Subject

    peers = [
        dataclasses.replace(ascend_peers.SUBJECT, part=subject.part)
        for subject in ours
        if subject.soc == ascend_peers.SOC and subject.device is None
    ]
    if any(subject.device == "cuda" for subject in ours):
        from vllm_ascend_k3.bench.ops import gpu_peers

        card = measure.device_name("cuda")
        peers += [Subject(name, card, "cuda", each) for name, each in gpu_peers.installed().items()]
    return peers


def _check(args: argparse.Namespace, pairs: list[tuple[Case, Subject]]) -> None:
    from vllm_ascend_k3.bench.ops.measure import MOST_CALLS

    if not 1 <= args.calls <= MOST_CALLS:
        raise CommandError(f"--calls: got {args.calls}, expected 1 to {MOST_CALLS}")
    if not pairs:
        raise CommandError("no chosen backend has a chosen operator on a chosen chip")
    if args.profile is not None and (args.json or args.profile < 1):
        raise CommandError("--profile takes at least one line, and does not go with --json")
    if all(subject.device for _, subject in pairs):
        for option in ("soc", "trace", "profile", "double_guesses"):
            if getattr(args, option):
                raise CommandError(
                    f"--{option.replace('_', '-')} is for the model, and these runs are measured"
                )
    elif args.calls > 1:
        raise CommandError("--calls is for measured runs, and some of these are modelled")
    if args.trace:
        trace_file(args.trace).check()


def _print_row(row: Row) -> None:
    busiest = ""
    if row.timing:
        pipe, busy_us = next(iter(row.timing.busy_us.items()))
        busiest = f"{pipe} {busy_us / row.time_us:.0%}"
    figures = f"{row.time_us:.1f}", f"{row.limit_us:.1f}", f"{row.time_us / row.limit_us:.2f}"
    print(_COLUMNS.format(row.op, row.case, row.backend, row.soc, row.kind, *figures, busiest), flush=True)


def _print_comparisons(rows: list[Row], peers: set[str]) -> None:
    ours = {(row.op, row.case): row.time_us for row in rows if row.backend == "triton"}
    ratios = defaultdict(list)
    for row in rows:
        if row.backend in peers and (row.op, row.case) in ours:
            ratios[row.op, row.backend].append(row.time_us / ours[row.op, row.case])
    for (op, peer), each in ratios.items():
        spread, ahead = f"{min(each):.2f} to {max(each):.2f}", sum(ratio < 1 for ratio in each)
        line = (
            f"{op}: {peer} takes {spread} times as long as triton, and is faster in {ahead} of {len(each)}."
        )
        print(line, file=sys.stderr)
