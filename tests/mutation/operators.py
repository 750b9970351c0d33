"""The operators in csrc, with their chips and their cases."""

import importlib
from pathlib import Path

from tests.mutation.cases import CASES

CSRC = Path(__file__).parents[2] / "csrc"
OPERATORS = sorted(folder.parent.name for folder in CSRC.glob("*/op_kernel"))
UNITS = {"a3": "ascend910_93", "a5": "ascend950"}


def socs_of(operator):
    definition = (CSRC / operator / "op_host" / f"{operator}_k3.cpp").read_text()
    return [soc for soc, unit in UNITS.items() if f'AddConfig("{unit}"' in definition]


def cases_of(operator):
    """Functions that make inputs and return the call, the quick ones first."""
    if operator in CASES:
        return CASES[operator]
    return importlib.import_module(f"tests.ut.ops.test_{operator}").MUTATION_CASES
