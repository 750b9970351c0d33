"""Compares the cost model with published timings, and rewrites the manual's tables. See `make calibrate`.

timings.csv lists the timings. A row with `recorded_us` is one of asc-devkit's examples, which pip cannot
download. Its modelled time is read from there, and docs/source/calibration.md says how it was made.
"""

import argparse
import csv
import re
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.calibration import operators, stand_ins
from vllm_ascend_k3.bench import model

DOCS = Path(__file__).parents[2] / "docs" / "source"
TABLE = re.compile(r"(<!-- generated: (.+) -->\n)(?s:.*?)(?=<!-- end -->)")

Table = Iterable[list[str]]


class Timing(NamedTuple):
    kernel: str
    case: str
    part: str
    # "vector", "cube" or "mixed".
    cores: str
    # "held out" or "fit".
    use: str
    measured_us: float
    modelled_us: float

    @property
    def error(self) -> float:
        return self.modelled_us / self.measured_us - 1


def timings() -> Iterator[Timing]:
    with Path(__file__).with_name("timings.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            measured_us, recorded_us = float(row.pop("measured_us")), row.pop("recorded_us")
            if row["kernel"] in operators.OPERATORS:
                sizes = {name: int(size) for name, size in re.findall(r"(\w+)=(\d+)", row["case"])}
                modelled_us = operators.modelled_us(row["kernel"], row["part"], **sizes)
            else:
                modelled_us = float(recorded_us)
            yield Timing(**row, measured_us=measured_us, modelled_us=modelled_us)


def summary(rows: list[Timing]) -> Table:
    def cells(group: list[Timing]) -> list[str]:
        errors = [row.error for row in group]
        sizes = len({row.kernel for row in group}), len(group), f"{statistics.median(map(abs, errors)):.0%}"
        return [*map(str, sizes), f"{min(errors):+.0%} to {max(errors):+.0%}"]

    yield ["Use", "Chip", "Cores", "Kernels", "Timings", "Median size of the error", "Range of the error"]
    yield ["---"] * 3 + ["--:"] * 4
    for use in ("held out", "fit"):
        used = [row for row in rows if row.use == use]
        for soc, chip in (("a3", "A3 or A2"), ("a5", "A5")):
            for cores in ("vector", "cube", "mixed"):
                if group := [row for row in used if (model.parts()[row.part].soc, row.cores) == (soc, cores)]:
                    yield [use.capitalize(), chip, cores.capitalize(), *cells(group)]
        yield [f"**{cell}**" for cell in (use.capitalize(), "All", "All", *cells(used))]


def listing(rows: Iterable[Timing]) -> Table:
    yield ["Kernel", "Case", "Part", "Measured µs", "Modelled µs", "Error"]
    yield ["---"] * 3 + ["--:"] * 3
    for row in rows:
        times = f"{row.measured_us:,.1f}", f"{row.modelled_us:,.1f}", f"{row.error:+.0%}"
        yield [f"`{row.kernel}`", row.case, row.part.removeprefix("Ascend"), *times]


def parts() -> Table:
    yield ["Names", "Cube cores", "MHz", "L2, MiB", "Sustained memory bandwidth, TB/s"]
    yield ["---"] + ["--:"] * 4
    for part in dict.fromkeys(model.parts().values()):
        names = ", ".join(f"`{name}`" for name, other in model.parts().items() if other == part)
        sizes = part.cube_cores, part.megahertz, part.l2_mib, f"{part.peaks[1] / 1e6:.2f}"
        yield [names + " (default)" * part.is_default, *map(str, sizes)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("msopmodeling", type=Path, help="the folder that msopmodeling 1.0.9 is installed in")
    folder = parser.parse_args().msopmodeling
    if not (folder / stand_ins.PROFILES).parent.is_dir():
        parser.error(f"{folder} does not hold msopmodeling's profiles")

    rows = list(timings())
    tables = {use: listing([row for row in rows if row.use == use]) for use in ("held out", "fit")}
    tables |= {"summary": summary(rows), "stand-ins": stand_ins.table(folder), "parts": parts()}
    texts = {name: "".join(f"| {' | '.join(row)} |\n" for row in table) for name, table in tables.items()}
    for page in (DOCS / "cost-model.md", DOCS / "calibration.md"):
        page.write_text(TABLE.sub(lambda marker: marker[1] + texts[marker[2]], page.read_text()))
    print(texts["held out"], texts["summary"], f"{DOCS / 'calibration.md'} has every row.", sep="\n")


if __name__ == "__main__":
    main()
