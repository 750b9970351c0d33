"""Rewrites the tables and the roofline plot of docs/source/performance.md from the cost model."""

import re
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

from matplotlib import pyplot

from vllm_ascend_k3.bench import model
from vllm_ascend_k3.bench.cases.ascendc import CASES
from vllm_ascend_k3.bench.cases.work import Case, Tensors
from vllm_ascend_k3.bench.ops import ascend_peers
from vllm_ascend_k3.bench.ops.timing import Row, Subject, time_case
from vllm_ascend_k3.ops.ascendc.twin import SOCS

PAGE = Path(__file__).parents[1] / "docs" / "source" / "performance.md"
START, END = "<!-- generated -->\n", "<!-- end -->"

# By case and chip.
Rows = dict[tuple[Case, str], Row]


def line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |\n"


def cells_of(row: Row | None) -> list[str]:
    if row is None or row.timing is None:
        return [""] * 3
    pipe, busy_us = next(iter(row.timing.busy_us.items()))
    return [f"{row.time_us:,.1f}", f"{row.time_us / row.limit_us:.2f}", f"{pipe} {busy_us / row.time_us:.0%}"]


def limits_table(rows: Rows) -> Iterator[str]:
    yield line("Operator", "Case", *(f"{soc.upper()} µs | x limit | Busiest" for soc in SOCS))
    yield line("---", "---", *["--: | --: | ---"] * len(SOCS))
    for case in dict.fromkeys(case for case, _ in rows):
        cells = [cell for soc in SOCS for cell in cells_of(rows.get((case, soc)))]
        yield line(f"`{case.op}`", f"`{case.name}`", *cells)


def peer_table(rows: Rows) -> Iterator[str]:
    """The peer has no fused decode, so ours stands beside its recurrence alone."""
    subject = Subject(ascend_peers.BACKEND, ascend_peers.SOC, peer=ascend_peers.OPERATORS)
    theirs = {(case.op, case.name): time_case(case, subject) for case in CASES if subject.serves(case)}
    yield line("Operator", "Case", "Ours, µs", "vllm-ascend's, µs", "Speed-up")
    yield line("---", "---", "--:", "--:", "--:")
    for (case, soc), ours in rows.items():
        op = "recurrent_kda" if case.op == "kda_decode" else case.op
        if soc == ascend_peers.SOC and (other := theirs.get((op, case.name.removesuffix("_replay")))):
            times = f"{ours.time_us:,.1f}", f"{other.time_us:,.1f}", f"{other.time_us / ours.time_us:.2f}"
            yield line(f"`{case.op}`", f"`{case.name}`", *times)


def roofline(rows: Rows, path: Path) -> None:
    """Operations a second against operations a byte, both by the definition."""
    pyplot.rcParams.update({"svg.hashsalt": "roofline", "svg.fonttype": "none"})
    figure, plots = pyplot.subplots(1, len(SOCS), figsize=(11, 4.6), sharey=True, layout="constrained")
    works = {case: case.work(Tensors("meta", filled=False)) for case, _ in rows}
    operators = dict.fromkeys(case.op for case, work in works.items() if work.operations)
    for soc, plot in zip(SOCS, plots, strict=True):
        _, bytes_per_us, operations_per_us = model.peaks(soc)
        intensities = [0.4, operations_per_us / bytes_per_us, 2000]
        roof = [min(x * bytes_per_us, operations_per_us) / 1e6 for x in intensities]
        plot.loglog(intensities, roof, color="black", label="memory, then the cube's peak")
        for operator, marker in zip(operators, cycle("os^vDPX*")):
            ran = [(works[case], row) for (case, on), row in rows.items() if (case.op, on) == (operator, soc)]
            x = [work.operations / work.compulsory_bytes for work, _ in ran]
            y = [work.operations / row.time_us / 1e6 for work, row in ran]
            plot.scatter(x, y, marker=marker, label=operator)
        plot.set(title=f"{soc.upper()}, modelled", xlabel="operations per compulsory byte")
    plots[0].set_ylabel("TFLOP/s")
    plots[0].legend(loc="lower right", fontsize="small")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    subjects = [Subject("ascendc", soc) for soc in SOCS]
    rows = {(case, on.soc): time_case(case, on) for case in CASES for on in subjects if on.serves(case)}
    tables = (START + "".join(table(rows)) + END for table in (limits_table, peer_table))
    page = re.sub(f"(?s){START}.*?{END}", lambda _: next(tables), PAGE.read_text())
    roofline(rows, PAGE.with_name("roofline.svg"))
    PAGE.write_text(page)


if __name__ == "__main__":
    main()
