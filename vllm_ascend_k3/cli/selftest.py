"""Check each operator against its definition on this machine's device, time it, and write a report."""

import argparse
import dataclasses
import json
import math
from collections.abc import Iterable, Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vllm_ascend_k3.cli.argument_types import seconds
from vllm_ascend_k3.cli.output_file import OutputFile
from vllm_ascend_k3.diagnostics.selftest.advice import (
    TOLERANCE,
    Layer,
    Row,
    advise,
    default_layers,
    runs_on_ascend,
)
from vllm_ascend_k3.errors import CommandError
from vllm_ascend_k3.isolated import Isolated, IsolatedError
from vllm_ascend_k3.platforms.ascend.support import installed_version

REPORT_VERSION = 1
_PACKAGES = ("vllm-ascend-k3", "vllm", "vllm-ascend", "torch", "torch-npu", "triton", "triton-ascend")
_HEADINGS = "op", "case", "backend", "result", "error", "measured µs", "modelled µs", "stock µs", ""
_COLUMNS = "{:<19} {:<17} {:<8} {:<6} {:>8} {:>11} {:>11} {:>9}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--op", nargs="+", action="extend", help="operators (default: all)")
    parser.add_argument("--report", type=Path, default=Path("selftest.json"), help="default: %(default)s")
    parser.add_argument(
        "--timeout", type=seconds, default=300, metavar="SECONDS", help="for each step (default: %(default)s)"
    )


def _step(name: str, *arguments: object) -> Any:
    """In the isolated process, so that this one never loads torch or holds a device."""
    steps = import_module("vllm_ascend_k3.diagnostics.selftest.steps")
    steps.load_packages()  # A step that fails is followed by a new process.
    return getattr(steps, name)(*arguments)


def run(args: argparse.Namespace) -> None:
    if find_spec("torch") is None:
        raise CommandError("the operators need torch, which `pip install 'vllm-ascend-k3[cpu]'` brings")
    output = OutputFile("--report", args.report, ("version", "tolerance", "rows"))
    output.check()
    with Isolated(args.timeout) as isolated:
        try:
            machine = isolated.call(_step, "survey")
        except IsolatedError as error:
            raise CommandError(f"cannot start ({error}); try `vllm-ascend-k3 doctor`") from None
        operators = machine.pop("operators")
        if unknown := set(args.op or ()) - operators.keys():
            raise CommandError(
                f"--op: got {', '.join(sorted(unknown))}, expected some of {', '.join(operators)}"
            )
        print(_heading(machine))
        print(_COLUMNS.format(*_HEADINGS).rstrip())
        rows = []
        wanted = dict.fromkeys(args.op or operators)
        for operator in wanted:
            found = operators[operator]
            for row in _rows(isolated, machine, operator, found["cases"], found["backends"]):
                is_served = found["served"] and (machine["device"] != "npu" or runs_on_ascend(row.case))
                row.used = row.backend == found["chosen"] and (is_served or bool(args.op))
                rows.append(row)
                print(_line(row), flush=True)

    if left_out := [operator for operator in wanted if all(row.op != operator for row in rows)]:
        print(f"\nOnly their definitions run on a CPU, so there is nothing to check: {', '.join(left_out)}")
    settings, layers = advise(rows, machine["device"], machine["soc"])
    _print_advice(settings, layers, machine["device"], machine["soc"])
    _write(output, machine, rows, settings, layers)
    print(f"Wrote {args.report}")
    if unused := _failures(row for row in rows if not row.used):
        print(f"Failed, but not used with the present settings: {unused}")
    if failed := _failures(row for row in rows if row.used):
        raise CommandError(f"failed: {failed}")


def _failures(rows: Iterable[Row]) -> str:
    return ", ".join(dict.fromkeys(f"{row.op} on {row.backend}" for row in rows if row.failure))


def _print_advice(settings: dict[str, str], layers: dict[str, Layer], device: str, soc: str) -> None:
    if layers:
        print("\nWho should serve each layer:")
    for name, layer in layers.items():
        print(f"  {name:<14} {'ours' if layer.ours else 'vllm-ascend':<12} {layer.reason}")
    defaults = default_layers(soc)
    unknown = [x for x in defaults if x not in layers or (layers[x].ours and not layers[x].compared)]
    if device == "npu" and unknown:
        print(f"\nNot compared with vllm-ascend, so these defaults may be slower: {', '.join(unknown)}")
    elif not settings:
        print("\nNothing here speaks against the defaults.")
    if settings:
        print("\nSettings for this machine, in place of any that are set now:")
    for variable, value in settings.items():
        print(f"  export {variable}={value}")


def _rows(
    isolated: Isolated, machine: dict[str, str], operator: str, cases: list[str], backends: list[str]
) -> Iterator[Row]:
    device = machine["device"]

    def aside(row: Row, label: str, step: str, *arguments: str) -> float | None:
        """A figure for comparison. Its absence is no fault of the operator's."""
        try:
            figure: float | None = isolated.call(_step, step, operator, row.case, *arguments)
        except IsolatedError as error:
            figure, row.note = None, f"{row.note} No {label} time: {error}".strip()
        return figure

    for case in cases:
        stock_us = None
        # On the CPU, the torch backend is the definition.
        for backend in (name for name in backends if (name, device) != ("torch", "cpu")):
            row = Row(operator, case, backend)
            try:
                error = isolated.call(_step, "error_of", operator, case, backend, device)
                row.error = error if math.isfinite(error) else None
                if error > TOLERANCE:
                    row.failure = f"it is off by {error:.2g} of its definition, and may be by {TOLERANCE}"
                elif device != "cpu":
                    row.measured_us = isolated.call(_step, "measured_us", operator, case, backend, device)
            except IsolatedError as failure:
                row.failure = str(failure)
            if backend == "ascendc":
                row.modelled_us = aside(row, "modelled", "modelled_us", machine["soc"])
            if device == "npu" and backend == backends[0]:
                stock_us = aside(row, "stock", "stock_us")
            row.stock_us = stock_us
            yield row


def _heading(machine: dict[str, str]) -> str:
    chip = machine["soc"].upper()
    if machine["device"] == "cpu":
        return f"No accelerator: the AscendC kernels run on the twin of an {chip}, and nothing is measured.\n"
    return f"Measured on this {machine['name']}; modelled for an {chip}; stock is vllm-ascend's.\n"


def _line(row: Row) -> str:
    times = ("" if us is None else f"{us:,.1f}" for us in (row.measured_us, row.modelled_us, row.stock_us))
    error = "" if row.error is None else f"{row.error:.1e}"
    remark = (row.failure or row.note).partition("\n")[0]
    result = "FAILED" if row.failure else "ok"
    return _COLUMNS.format(row.op, row.case, row.backend, result, error, *times, remark).rstrip()


def _write(
    output: OutputFile,
    machine: dict[str, str],
    rows: list[Row],
    settings: dict[str, str],
    layers: dict[str, Layer],
) -> None:
    report = {
        "version": REPORT_VERSION,
        **machine,
        "packages": {package: installed_version(package) for package in _PACKAGES},
        "tolerance": TOLERANCE,
        "rows": [dataclasses.asdict(row) for row in rows],
        "settings": settings,
        "layers": {name: dataclasses.asdict(layer) for name, layer in layers.items()},
    }
    output.write(json.dumps(report, indent=2))
