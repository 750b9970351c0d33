"""Each limit on a parameter, an address or a dtype, from both sides. See faults/parameters.cpp."""

import functools
import re
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import torch

from vllm_ascend_k3 import twin

PATH = Path(__file__).resolve().parent / "faults" / "parameters.cpp"
TABLE = re.compile(r"^__global__ __aicore__ void (\w+)\(.*?^}", re.MULTILINE | re.DOTALL)
ROW = re.compile(r'^  (?:VALUE|DTYPE)\([^"]*"([^"]*)"', re.MULTILINE)


def rows():
    source = PATH.read_text()
    for table in TABLE.finditer(source):
        name = table[1]
        for index, row in enumerate(ROW.finditer(source, *table.span())):
            line = 1 + source.count("\n", 0, row.start())
            for soc in [name[-2:]] if name.endswith(("_a3", "_a5")) else ["a3", "a5"]:
                yield pytest.param(name, index, soc, row[1], id=f"{name}-line{line}-{soc}")


@functools.cache
def kernels(soc):
    # These checks must hold without the hazard checks, and a row then needs no data and no events.
    return twin.Kernels(PATH, soc=soc, checks=False)


@pytest.mark.parametrize(("table", "row", "soc", "answer"), list(rows()))
def test_the_bad_value_is_refused_and_the_good_one_passes(table, row, soc, answer):
    def launch(mended):
        inputs, outputs = {"x": torch.ones(1024), "y": None}, {"y": torch.ones(1024)}
        kernels(soc).launch(
            table, inputs, outputs, workspace=256, tiling=bytes([mended, row]), batch_schedule=True
        )

    with pytest.raises(twin.TwinError) as caught:
        launch(mended=False)
    (report,) = caught.value.reports
    reason, place = report.split("\n", 1)
    assert fnmatchcase(reason, answer), report
    assert f"{PATH}:" in place
    launch(mended=True)
