"""`bench serve` and `bench profile`, which load a server of each model and backend in turn."""

import argparse
import json
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

from vllm_ascend_k3 import envs
from vllm_ascend_k3.bench.serve.load import Load, send
from vllm_ascend_k3.cli.argument_types import count
from vllm_ascend_k3.deploy.server import Server, serve
from vllm_ascend_k3.errors import CommandError
from vllm_ascend_k3.fixtures import MODEL

_COMMANDS = {
    "serve": ("Time requests with vLLM's load generator.", [1024, 2048, 4096], [1, 8, 32]),
    "profile": ("Split a step's time into KDA, MLA, MoE, communication and the rest.", [1024], [8]),
}
_DEFAULT = "default"
_FALLBACK = re.compile(r"\w+ runs on the \w+ backend, because .*")


def add_parsers(subparsers: Any) -> None:
    for name, (purpose, lengths, concurrencies) in _COMMANDS.items():
        parser = subparsers.add_parser(name, help=purpose, description=purpose)
        add, shown = parser.add_argument, "default: %(default)s"
        add("--model", nargs="+", type=Path, default=[MODEL], metavar="DIR", help="default: the demo's")
        add("--backend", nargs="+", default=[_DEFAULT], help=f"values of {envs.BACKEND}, or default")
        add("--input-len", nargs="+", type=count, default=lengths, metavar="N", help=shown)
        add("--concurrency", nargs="+", type=count, default=concurrencies, metavar="N", help=shown)
        add("--output-len", type=count, default=64, metavar="N", help=shown)
        add("--rounds", type=count, default=2, metavar="N", help=f"requests for each stream; {shown}")
        add("--json", action="store_true", help="print a line of JSON for each row")
        add("serve_arguments", nargs="*", metavar="-- ARGUMENT", help="for `vllm serve`")


def run(args: argparse.Namespace) -> None:
    _check(args)
    headed = False
    for row in _rows(args):
        if args.json:
            print(json.dumps(row), flush=True)
            continue
        if not headed:
            print(_line(args, row, list(row)))
            headed = True
        print(_line(args, row, list(row.values())), flush=True)


def _check(args: argparse.Namespace) -> None:
    """All that can be refused before the first server takes minutes to start."""
    if find_spec("vllm") is None:
        raise CommandError("this benchmark needs vLLM: install this package with its [cpu] extra")
    from vllm_ascend_k3.ops import policy

    for model in args.model:
        if not (model / "config.json").is_file():
            raise CommandError(f"--model: got {model}, expected a checkpoint's folder with a config.json")
    if args.output_len < 2:
        raise CommandError("--output-len: got 1, expected 2 or more, to have a time per token")
    for setting in args.backend:
        try:
            policy.parse(envs.BACKEND, "" if setting == _DEFAULT else setting)
        except ValueError as error:
            raise CommandError(f"--backend: {error}") from None


def _rows(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    from vllm_ascend_k3.bench.ops import measure
    from vllm_ascend_k3.bench.serve import step_timer
    from vllm_ascend_k3.platforms import host

    device = "cpu" if host.is_wanted() else measure.accelerator()
    if device not in ("cpu", "npu"):
        raise CommandError(f"vLLM would serve its own K3 here; set {envs.PLATFORM}=host to serve ours")
    profiled, trusted = args.benchmark == "profile", "--trust-remote-code" in args.serve_arguments
    arguments = [*(step_timer.SERVE_ARGUMENTS if profiled else ()), *args.serve_arguments]
    if device == "cpu":
        print("Measured on this CPU, where `ascendc` is the twin. No time here is an NPU's.", file=sys.stderr)
    for model, backend in product(args.model, args.backend):
        print(f"Starting {model} with the {backend} backend", file=sys.stderr, flush=True)
        setting = {envs.BACKEND: "" if backend == _DEFAULT else backend}
        with serve(model.resolve(), arguments, setting, forked=device == "cpu") as server:
            server.wait_until_ready()
            _check_room(server, max(args.input_len) + args.output_len)
            told: set[str] = set()
            for length, streams in product(args.input_len, args.concurrency):
                # Kernels compile at their first call with a shape.
                send(server, model, Load(min(length, 128), 2, streams, streams), trusted)
                if profiled:
                    server.call(step_timer.StepTimes.path)
                load = Load(length, args.output_len, streams, streams * args.rounds)
                figures = send(server, model, load, trusted)
                # The log is deleted, and with it the only sign that a row holds another backend's time.
                for fallback in sorted(set(_FALLBACK.findall(server.log())) - told):
                    print(fallback, file=sys.stderr, flush=True)
                    told.add(fallback)
                point = dict(model=model.resolve().name, backend=backend, device=device, input_len=length)
                for row in server.call(step_timer.StepTimes.path) if profiled else [figures]:
                    yield point | {"concurrency": streams} | row


def _check_room(server: Server, tokens: int) -> None:
    if tokens > (room := server.call("/v1/models")["data"][0]["max_model_len"]):
        raise CommandError(f"--input-len and --output-len: got {tokens} tokens, and the server takes {room}")


def _line(args: argparse.Namespace, row: dict[str, Any], cells: Sequence[Any]) -> str:
    longest = {"model": [model.resolve().name for model in args.model], "backend": args.backend}
    texts = []
    for (name, value), cell in zip(row.items(), cells, strict=True):
        width = max(7, len(name), *map(len, longest.get(name, [""])))
        text = f"{cell:.1f}" if isinstance(cell, float) else str(cell)
        texts.append(text.ljust(width) if isinstance(value, str) else text.rjust(width))
    return "  ".join(texts)
