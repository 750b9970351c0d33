"""The manual's prefill-then-decode example, as it is printed, against the float64 definition."""

import re
from pathlib import Path

import pytest
import torch

from tests.support.ops.kda_case import Case, assert_close

PAGE = Path(__file__).parents[3] / "docs/source/operators.md"


@pytest.mark.parametrize("backend", ["ascendc-a3", "torch"], indirect=True)
def test_prefill_then_decode(backend, seeded):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        exec(block, names)
    case = Case(*names["inputs"], names["A_log"], names["dt_bias"])
    want, want_state = case.definition()

    assert_close(torch.cat([names["first"], names["second"]]), want[:100])
    assert_close(names["decoded"], want[100:])
    assert_close(names["pool"][5], want_state)
    assert_close(names["decoded_again"], want[100:])
    assert_close(names["state"][0], want_state)
