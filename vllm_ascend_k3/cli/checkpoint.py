"""Inspect a checkpoint, shrink it, or turn it into another format."""

import argparse
import codecs
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_ascend_k3.errors import CommandError
from vllm_ascend_k3.quantization import layout
from vllm_ascend_k3.quantization.checkpoint.recipes import FORMATS
from vllm_ascend_k3.quantization.errors import CheckpointError

# These import torch, which `--help` should not wait for.
if TYPE_CHECKING:
    from vllm_ascend_k3.quantization.checkpoint.folder import Checkpoint
    from vllm_ascend_k3.quantization.checkpoint.writer import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)

    def add(name: str, summary: str, *, writes: bool) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=summary, description=summary)
        action.add_argument("path", type=Path, metavar="PATH", help="the checkpoint's folder")
        if writes:
            action.add_argument("out", type=Path, metavar="OUT", help="a new or empty folder")
        return action

    inspect = add("inspect", "Report the format, the layers, a rank's bytes and every fault.", writes=False)
    inspect.add_argument("--tp", type=_positive, default=1, help="the tensor-parallel size")
    inspect.add_argument("--ep", type=_positive, default=1, help="the ranks that share the experts out whole")
    inspect.add_argument(
        "--checksums",
        action="store_true",
        help="also read every file, and check the sums in k3_manifest.json",
    )

    shrink = add("shrink", "Copy the first layers and experts, in the same format.", writes=True)
    shrink.add_argument("--layers", type=_positive, metavar="N", help="all by default")
    shrink.add_argument("--experts", type=_positive, metavar="N", help="all by default")

    quantize = add("quantize", "Round a checkpoint to another format, for rehearsals and tests.", writes=True)
    quantize.add_argument("--format", required=True, choices=FORMATS)
    quantize.add_argument("--quarot", action="store_true", help="rotate first (plain and ModelSlim formats)")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer; got {text!r}")
    return int(text)


def run(args: argparse.Namespace) -> None:
    from vllm_ascend_k3.quantization.checkpoint.folder import Checkpoint

    try:
        source = Checkpoint(args.path)
        if args.action == "inspect":
            return _inspect(source, args.tp, args.ep, args.checksums)
        from vllm_ascend_k3.quantization.checkpoint.quantize import quantize
        from vllm_ascend_k3.quantization.checkpoint.shrink import shrink

        with _progress() as progress:
            if args.action == "shrink":
                shrink(source, args.out, args.layers, args.experts, progress)
            else:
                quantize(source, args.out, args.format, args.quarot, progress)
    except (CheckpointError, OSError) as error:
        raise CommandError(str(error)) from error
    print(f"Wrote {args.out.resolve()}")


def _inspect(checkpoint: "Checkpoint", tp: int, ep: int, checksums: bool) -> None:
    from vllm_ascend_k3.quantization.checkpoint import download
    from vllm_ascend_k3.quantization.checkpoint.footprint import bytes_per_rank

    text, weights = layout.text_config(checkpoint.config), checkpoint.manifest.layout
    per_rank = bytes_per_rank(checkpoint, tp, ep)
    layers = range(text["num_hidden_layers"])
    kda = sum(layout.is_kda_layer(text, index) for index in layers)
    moe = sum(layout.is_moe_layer(text, index) for index in layers)
    mtp = sum(name.endswith(".eh_proj.weight") for name in weights)
    schemes = Counter(checkpoint.format.scheme(name.removesuffix(".weight")).name for name in weights)
    stored = sum(tensor.header.nbytes for tensor in checkpoint.tensors.values())
    rows = {
        "Format": checkpoint.format.name,
        "Weights": ", ".join(f"{count:,} {name}" for name, count in schemes.most_common()),
        "Layers": f"{len(layers)}: {kda} KDA and {len(layers) - kda} MLA",
        "Experts": f"{text['num_experts']} in each of {moe} layers",
        "MTP layers": mtp or "none",
        "Vision tower": "yes" if layout.text_prefix(checkpoint.config) else "none",
        "Stored": f"{_size(stored)} in {len(checkpoint.tensors):,} tensors",
        "Per rank": f"{_size(sum(per_rank.values()))} at TP{tp}, EP{ep}",
        **{f"  {group}": _size(count) for group, count in per_rank.items()},
    }
    faults = checkpoint.faults() + download.companion_faults(checkpoint)
    if checksums:
        mismatches = list(download.checksum_faults(checkpoint.path))
        rows["Checksums"] = f"{len(mismatches):,} differ" if mismatches else "all match"
        faults += mismatches
    if (checkpoint.path / "config.json").read_bytes().startswith(codecs.BOM_UTF8):
        faults.append("config.json starts with a byte order mark, which vLLM refuses; save it without one")
    for label, value in (rows | {"Faults": f"{len(faults):,}" if faults else "none"}).items():
        print(f"{label:22}{value}")
    for fault in faults:
        print(f"  {fault}")
    if faults:
        raise CommandError(f"{checkpoint.path} has {len(faults):,} fault(s), first: {faults[0]}")


def _size(count: int) -> str:
    unit, power = ("GiB", 30) if count >= 1 << 30 else ("MiB", 20)
    return f"{count / (1 << power):,.2f} {unit} ({count:,} bytes)"


@contextmanager
def _progress() -> Iterator["Progress"]:
    """A line on stderr for each percent on a terminal, which the next overwrites, or else for each tenth."""
    live = sys.stderr.isatty()
    steps, shown = (100 if live else 10), 0

    def show(done: int, total: int) -> None:
        nonlocal shown
        if (step := steps * done // total) > shown:
            shown = step
            print(f"{100 * done // total:3}% of {_size(total)}", end="\r" if live else "\n", file=sys.stderr)

    yield show
    if live:
        print(file=sys.stderr)
