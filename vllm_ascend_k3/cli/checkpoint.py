"""Inspect a checkpoint, shrink it, or turn it into another format."""

import argparse
import json
import sys
from contextlib import ExitStack
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from vllm_ascend_k3.checkpoint import report
from vllm_ascend_k3.checkpoint.errors import CheckpointError
from vllm_ascend_k3.checkpoint.folder import Checkpoint
from vllm_ascend_k3.checkpoint.output_formats import FORMATS
from vllm_ascend_k3.cli.argument_types import count
from vllm_ascend_k3.errors import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)

    def add(name: str, summary: str, *, writes: bool) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=summary, description=summary)
        action.add_argument("path", type=Path, metavar="PATH", help="the checkpoint's folder")
        if writes:
            action.add_argument("out", type=Path, metavar="OUT", help="a new or empty folder")
        return action

    inspect = add("inspect", "Report the format, the layers, a rank's bytes and every fault.", writes=False)
    inspect.add_argument("--tp", type=count, default=1, help="the tensor-parallel size")
    inspect.add_argument("--ep", type=count, default=1, help="the ranks that share the experts out whole")
    inspect.add_argument(
        "--checksums",
        action="store_true",
        help="also read every file, and check the sums in k3_manifest.json",
    )
    inspect.add_argument("--json", action="store_true", help="print JSON")

    shrink = add("shrink", "Copy the first layers and experts, in the same format.", writes=True)
    shrink.add_argument("--layers", type=count, metavar="N", help="all by default")
    shrink.add_argument("--experts", type=count, metavar="N", help="all by default")

    quantize = add("quantize", "Round a checkpoint to another format, for rehearsals and tests.", writes=True)
    quantize.add_argument("--format", required=True, choices=FORMATS)
    quantize.add_argument("--quarot", action="store_true", help="rotate first (plain and ModelSlim formats)")


def run(args: argparse.Namespace) -> None:
    try:
        if args.action == "inspect":
            _inspect(args)
        else:
            _write(args)
    except BrokenPipeError:
        raise
    except (CheckpointError, OSError) as error:
        raise CommandError(str(error)) from error


def _inspect(args: argparse.Namespace) -> None:
    try:
        found = report.inspect(Checkpoint(args.path), args.tp, args.ep, checksums=args.checksums)
    except CheckpointError as error:
        if args.json:
            _print_json({"faults": [str(error)]})
        raise
    if args.json:
        _print_json(asdict(found))
    else:
        _print_report(found)
    if found.faults:
        raise CommandError(f"{args.path} has {len(found.faults):,} fault(s), first: {found.faults[0]}")


def _print_json(fields: dict[str, Any]) -> None:
    print(json.dumps({"version": report.VERSION, **fields}, indent=2))


def _print_report(found: report.Report) -> None:
    rows = {
        "Format": found.format,
        "Weights": ", ".join(f"{number:,} {name}" for name, number in found.weights.items()),
        "Layers": f"{found.kda_layers + found.mla_layers}: {found.kda_layers} KDA and {found.mla_layers} MLA",
        "Experts": f"{found.experts} in each of {found.moe_layers} layers",
        "MTP layers": found.mtp_layers or "none",
        "Vision tower": "yes" if found.vision_tower else "none",
        **({"Cache scales": "yes, but K3 is served without them"} if found.cache_scales else {}),
        "Stored": f"{_size(found.stored_bytes)} in {found.tensors:,} tensors",
        "Per rank": f"{_size(sum(found.bytes_per_rank.values()))} at TP{found.tp}, EP{found.ep}",
        **{f"  {group}": _size(nbytes) for group, nbytes in found.bytes_per_rank.items()},
    }
    if (mismatches := found.checksum_mismatches) is not None:
        rows["Checksums"] = f"{mismatches:,} differ" if mismatches else "all match"
    rows["Faults"] = f"{len(found.faults):,}" if found.faults else "none"
    for label, value in rows.items():
        print(f"{label:22}{value}")
    for fault in found.faults:
        print(f"  {fault}")


def _size(nbytes: int) -> str:
    unit, power = ("GiB", 30) if nbytes >= 1 << 30 else ("MiB", 20)
    return f"{nbytes / (1 << power):,.2f} {unit} ({nbytes:,} bytes)"


def _write(args: argparse.Namespace) -> None:
    from vllm_ascend_k3.checkpoint.quantize import quantize
    from vllm_ascend_k3.checkpoint.shrink import shrink

    # isort: split
    from tqdm import tqdm  # Last, so that a user who has neither is told about torch.

    with ExitStack() as stack:

        @cache  # The bar appears with the first byte, after the checks.
        def bar(total: int) -> tqdm:
            seconds = 0.1 if sys.stderr.isatty() else 60
            return stack.enter_context(
                tqdm(total=total, unit="B", unit_scale=True, mininterval=seconds, miniters=1)
            )

        def progress(done: int, total: int) -> None:
            bar(total).update(done - bar(total).n)

        source = Checkpoint(args.path)
        if args.action == "shrink":
            shrink(source, args.out, args.layers, args.experts, progress)
        else:
            quantize(source, args.out, args.format, args.quarot, progress)
    print(f"Wrote {args.out.resolve()}")
