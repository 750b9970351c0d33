"""Rewrites the tables and the roofline plot of docs/source/performance.md from the cost model."""

import re
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

from matplotlib import pyplot

from vllm_ascend_k3.bench import model
from vllm_ascend_k3.bench.cases.ascendc import CASES
from vllm_ascend_k3.bench.cases.work import Case, Tensors
from vllm_ascend_k3.bench.ops.timing import Row, Subject, time_case
from vllm_ascend_k3.ops.ascendc.twin import SOCS

PAGE = Path(__file__).parents[1] / "docs" / "source" / "performance.md"
TABLE = re.compile(r"(<!-- generated: (.+) -->\n)(?s:.*?)(?=<!-- end -->)")
# A rank's heads in the presets, which run TP16 on A3 and TP8 on A5.
SERVED_HEADS = {"a3": "h6", "a5": "h12"}
NOT_SERVED = ("recurrent_kda", "kda_gate_cumsum", "kda_layout_swap12")

# By case and chip.
Rows = dict[tuple[Case, str], Row]


def line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |\n"


def cells_of(row: Row | None) -> list[str]:
    if row is None or row.timing is None:
        return [""] * 3
    pipe, busy_us = next(iter(row.timing.busy_us.items()))
    return [f"{row.time_us:,.1f}", f"{row.time_us / row.limit_us:.2f}", f"{pipe} {busy_us / row.time_us:.0%}"]


def table_name(case: Case, soc: str) -> str:
    """The table of the page in which this time stands."""
    if case.op in NOT_SERVED:
        return "not served"
    if case.op == "expert_ffn":
        return case.op
    if case.op in ("attn_res_fwd", "moe_front"):
        return "moe front"
    if case.op == "moe_tail":
        return case.op
    if "situ" in case.op:
        return "situ"
    return f"{soc} served" if SERVED_HEADS[soc] in case.name.split("_") else f"{soc} other heads"


def limits_table(rows: Rows) -> Iterator[str]:
    socs = sorted({soc for _, soc in rows})
    yield line("Operator", "Case", *(f"{soc.upper()}, modelled µs | x limit | Busiest" for soc in socs))
    yield line("---", "---", *["--: | --: | ---"] * len(socs))
    for case in dict.fromkeys(case for case, _ in rows):
        cells = [cell for soc in socs for cell in cells_of(rows.get((case, soc)))]
        yield line(f"`{case.op}`", f"`{case.name}`", *cells)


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
    groups: dict[str, Rows] = {}
    for key, row in rows.items():
        groups.setdefault(table_name(*key), {})[key] = row
    tables = {name: limits_table(group) for name, group in groups.items()}
    page = TABLE.sub(lambda marker: marker[1] + "".join(tables.pop(marker[2])), PAGE.read_text())
    if tables:
        raise SystemExit(f"{PAGE} has no place for these tables: {', '.join(tables)}")
    roofline(rows, PAGE.with_name("roofline.svg"))
    PAGE.write_text(page)


if __name__ == "__main__":
    main()
