"""Rewrites the tables of docs/source/against-vllm-ascend.md from the cost model."""

import re
from collections.abc import Iterator
from pathlib import Path

from vllm_ascend_k3.bench.cases.ascendc import CASES
from vllm_ascend_k3.bench.ops import ascend_peers
from vllm_ascend_k3.bench.ops.timing import Subject, time_case

PAGE = Path(__file__).parents[1] / "docs" / "source" / "against-vllm-ascend.md"
TABLE = re.compile(r"(<!-- generated: (.+) -->\n)(?s:.*?)(?=<!-- end -->)")


def line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |\n"


def table() -> Iterator[str]:
    """The peer has no fused decode, so ours stands beside its recurrence alone."""
    ours = Subject("ascendc", ascend_peers.SOC)
    peer = Subject(ascend_peers.BACKEND, ascend_peers.SOC, peer=ascend_peers.OPERATORS)
    theirs = {(case.op, case.name): time_case(case, peer).time_us for case in CASES if peer.serves(case)}
    yield line("Operator", "Case", "Ours, modelled µs", "vllm-ascend's, modelled µs", "Speed-up")
    yield line("---", "---", "--:", "--:", "--:")
    for case in sorted(filter(ours.serves, CASES), key=lambda case: case.op != "kda_decode"):
        op = "recurrent_kda" if case.op == "kda_decode" else case.op
        if other := theirs.get((op, case.name.removesuffix("_replay"))):
            time = time_case(case, ours).time_us
            yield line(
                f"`{case.op}`", f"`{case.name}`", f"{time:,.1f}", f"{other:,.1f}", f"{other / time:.2f}"
            )


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda marker: marker[1] + "".join(table()), PAGE.read_text()))
