"""Rewrites the tables of docs/source/against-vllm-ascend.md from the cost model."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from vllm_ascend_k3.bench.cases import ascendc, vllm_ascend
from vllm_ascend_k3.bench.ops import ascend_peers
from vllm_ascend_k3.bench.ops.timing import Row, Subject, time_case

PAGE = Path(__file__).parents[1] / "docs" / "source" / "against-vllm-ascend.md"
TABLE = re.compile(r"(<!-- generated: (.+) -->\n)(?s:.*?)(?=<!-- end -->)")
CASES = ascendc.CASES + vllm_ascend.CASES
OURS = Subject("ascendc", ascend_peers.SOC)
# By table.
COMPARED = {
    "prefill": ["chunk_kda_fwd"],
    "decode": ["kda_decode", "recurrent_kda"],
    "others": ["dequant_situ_quant", "kda_gate_cumsum", "kda_layout_swap12"],
}

# By operator and case.
Rows = dict[tuple[str, str], Row]


def line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |\n"


def their_rows() -> Rows:
    rows = {}
    for case in filter(ascend_peers.SUBJECT.serves, CASES):
        with contextlib.suppress(NotImplementedError):
            rows[case.op, case.name] = time_case(case, ascend_peers.SUBJECT)
    return rows


def side_by_side(operators: list[str], theirs: Rows) -> Iterator[str]:
    """The peer has no fused decode, so ours stands beside its recurrence alone."""
    yield line("Operator", "Case", "Ours, modelled µs", "vllm-ascend's, modelled µs", "Speed-up")
    yield line("---", "---", "--:", "--:", "--:")
    for case in (case for op in operators for case in CASES if case.op == op and OURS.serves(case)):
        op = "recurrent_kda" if case.op == "kda_decode" else case.op
        if other := theirs.get((op, case.name.removesuffix("_replay"))):
            ours = time_case(case, OURS).time_us
            times = f"{ours:,.1f}", f"{other.time_us:,.1f}", f"{other.time_us / ours:.2f}"
            yield line(f"`{case.op}`", f"`{case.name}`", *times)


def alone(theirs: Rows) -> Iterator[str]:
    yield line("Operator", "Case", "vllm-ascend's, modelled µs", "x limit")
    yield line("---", "---", "--:", "--:")
    for row in sorted(theirs.values(), key=lambda row: row.op):
        if not any(row.op in operators for operators in COMPARED.values()):
            yield line(
                f"`{row.op}`", f"`{row.case}`", f"{row.time_us:,.1f}", f"{row.time_us / row.limit_us:.2f}"
            )


def main() -> None:
    theirs = their_rows()
    tables = {name: side_by_side(ops, theirs) for name, ops in COMPARED.items()} | {"theirs": alone(theirs)}
    PAGE.write_text(TABLE.sub(lambda marker: marker[1] + "".join(tables[marker[2]]), PAGE.read_text()))


if __name__ == "__main__":
    main()
