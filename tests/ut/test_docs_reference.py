"""The manual's pages for look-up agree with the code."""

import inspect
import re
from pathlib import Path

import pytest

from docs import generate
from vllm_ascend_k3 import envs, ops

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "docs/source"
# A tensor's description gives its shape, refers to another tensor's, or says that it must be absent.
SHAPE = re.compile(r"\[.+\]|\bshapes?\b|^The same\b|^Must be None\.$")


@pytest.mark.parametrize("name", [name for name in ops.__all__ if name.startswith("npu_")])
def test_every_argument_of_an_operator_is_documented_and_each_tensor_has_a_shape(name):
    function = getattr(ops, name)
    signature, docstring = inspect.signature(function), inspect.getdoc(function)
    section = docstring.partition("\nArgs:\n")[2].partition("\n\n")[0]
    described = dict(re.findall(r"^    (\w+): (.+)$", re.sub(r"\n {8}", " ", section), re.MULTILINE))

    assert list(described) == list(signature.parameters)
    tensors = [
        key for key, parameter in signature.parameters.items() if "Tensor" in str(parameter.annotation)
    ]
    assert [key for key in tensors if not SHAPE.search(described[key])] == []
    assert ("\nReturns:\n" in docstring) == (signature.return_annotation is not None)


def test_the_table_of_environment_variables_is_current():
    page = (SOURCE / "environment.md").read_text()
    assert re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE) == list(envs.VARIABLES), "run `make docs`"
    assert page == generate.regenerated(page), "run `make docs`"


def test_the_files_and_tests_in_the_list_of_overrides_exist():
    lines = (SOURCE / "overrides.md").read_text().splitlines()
    rows = [line.split("|")[-3:-1] for line in lines if line.startswith("| ") and "| File |" not in line]
    assert rows
    for row in rows:
        for folder, cell in zip(("vllm_ascend_k3", "tests"), row, strict=True):
            paths = re.findall(r"`(.+?)`", cell)
            assert paths and all((ROOT / folder / path).is_file() for path in paths), cell
