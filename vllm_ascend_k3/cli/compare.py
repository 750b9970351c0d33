"""Record a server's log probabilities, or check that two servers or records agree token by token."""

import argparse
import logging
import os
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_ascend_k3.cli.argument_types import seconds
from vllm_ascend_k3.cli.output_file import OutputFile
from vllm_ascend_k3.errors import CommandError

if TYPE_CHECKING:
    from vllm_ascend_k3.diagnostics.compare.differences import Comparison
    from vllm_ascend_k3.diagnostics.compare.record import Record

SAME, DIFFERENT, FAILED = 0, 1, 2
MAX_PREFIX_TOKENS = 65536
_COLUMNS = "{:<8} {:>7} {:>9} {:>9}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The exit status is 0 if they agree within rounding, 1 if they differ, and 2 if it could not tell."
        " An API key is read from VLLM_API_KEY."
    )
    parser.add_argument("a", metavar="A", help="a server's URL, or a record")
    other = parser.add_mutually_exclusive_group(required=True)
    other.add_argument("b", metavar="B", nargs="?", help="the URL or record to compare A with")
    other.add_argument("--save", type=Path, metavar="FILE", help="record the server A instead")
    parser.add_argument("--model", help="default: the first that a server lists")
    parser.add_argument(
        "--prefix-tokens",
        type=_prefix_tokens,
        metavar="N",
        help="the shared prefix: some whole cache blocks, or 0 for none (default: a record's, or 3072)",
    )
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=600,
        metavar="SECONDS",
        help="for each request (default: %(default)s)",
    )


def _prefix_tokens(text: str) -> int:
    if not text.isdecimal() or int(text) > MAX_PREFIX_TOKENS:
        raise argparse.ArgumentTypeError(f"expected 0 to {MAX_PREFIX_TOKENS}; got {text!r}")
    return int(text)


def run(args: argparse.Namespace) -> int:
    try:
        if missing := [name for name in ("aiohttp", "prometheus_client", "pydantic") if not find_spec(name)]:
            raise CommandError(f"compare needs {', '.join(missing)}, which come with vLLM")
        return _compare(args) if args.save is None else _save(args)
    except CommandError as error:
        print(f"\nvllm-ascend-k3: {error}", file=sys.stderr)
    except Exception:  # Python's own status, 1, would say that the servers differ.
        traceback.print_exc()
    return FAILED


def _is_url(source: str) -> bool:
    return "://" in source


def _save(args: argparse.Namespace) -> int:
    from vllm_ascend_k3.diagnostics.compare import differences

    if not _is_url(args.a):
        raise CommandError(
            f"--save records a server: expected a URL such as http://127.0.0.1:8000; got {args.a!r}"
        )
    output = OutputFile("--save", args.save, ("format", "version", "url", "requests"))
    output.check()
    made = _record(args.a, args.prefix_tokens, args)
    output.write(made.model_dump_json())
    print(f"Wrote {args.save}: {len(made.requests)} requests to {made.model}.")
    if made.prefix_tokens:
        print(f"The server {differences.describe_hits(made)}.")
        if differences.hits(made) == []:
            print(differences.NO_HIT_ADVICE)
    return SAME


def _compare(args: argparse.Namespace) -> int:
    from vllm_ascend_k3.diagnostics.compare import client, differences, record

    sources = {"A": args.a, "B": args.b}
    # All that can be refused at once comes before a server is kept busy.
    urls = {name: client.base_url(source) for name, source in sources.items() if _is_url(source)}
    if unknown := [x for x in sources.values() if not _is_url(x) and not os.path.exists(x)]:
        raise CommandError(f"there is no file {unknown[0]!r}, and a URL starts with http:// or https://")
    records = {name: record.load(Path(source)) for name, source in sources.items() if name not in urls}
    for name, url in urls.items():
        lengths = (args.prefix_tokens, *(x.prefix_tokens for x in records.values()))
        records[name] = _record(url, next((x for x in lengths if x is not None), None), args)

    for name in sources:
        print(f"{name}: {records[name].model} on {records[name].url}, at {records[name].recorded_at}")
    if records["A"] == records["B"]:
        print("These are one and the same record.")
    result = differences.compare(records["A"], records["B"])
    _print_table(result)
    if result.start:
        _print_start(result, records["A"], records["B"])
        return DIFFERENT
    if result.gaps:
        raise CommandError(f"cannot tell whether they agree: {'; '.join(result.gaps)}")
    print("\nThey agree within rounding.")
    return SAME


def _record(url: str, prefix_tokens: int | None, args: argparse.Namespace) -> "Record":
    from vllm_ascend_k3.diagnostics.compare import recording

    progress = logging.StreamHandler(sys.stderr)
    recording.logger.addHandler(progress)
    recording.logger.setLevel(logging.INFO)
    try:
        return recording.record(url, prefix_tokens=prefix_tokens, model=args.model, timeout=args.timeout)
    finally:
        recording.logger.removeHandler(progress)


def _print_table(result: "Comparison") -> None:
    print("\n" + _COLUMNS.format("part", "tokens", "median", "far off", "").rstrip())
    for part in result.parts:
        result_text = "DIFFERENT" if part.start else "ok"
        print(_COLUMNS.format(part.part, part.tokens, f"{part.median:.3f}", part.outliers, result_text))
    a, b = result.rounding
    print(f"\nThe limit for a median is {result.limit:.3f}. A's own rounding is {a:.3f}, and B's {b:.3f}.")
    for note in result.notes:
        print(note)


def _print_start(result: "Comparison", a: "Record", b: "Record") -> None:
    assert result.start
    name, position, distance = result.start
    length = a.by_name()[name].prompt_length
    where = f"prompt token {position + 1} of {length}"
    if position >= length:
        where = f"output token {position - length + 1}, after a prompt of {length}"
    print(f"\nThey differ. It starts in `{name}`, at {where}, where they are {distance:.2f} apart:")
    for side, its_record in (("A", a), ("B", b)):
        top = its_record.by_name()[name].logprobs[position]
        likeliest = sorted(top, key=top.__getitem__, reverse=True)[:5]
        print(f"  {side}  " + "  ".join(f"id {token}: {top[token]:.2f}" for token in likeliest))
