"""The tutorial "Your own kernel", as a reader would follow it."""

import runpy
import sys

import pytest

from docs import generate
from vllm_ascend_k3 import twin
from vllm_ascend_k3.bench.model import modelled

pytestmark = pytest.mark.slow

PAGE = generate.KERNEL_TUTORIAL.read_text()


def test_the_kernel_has_a_race_then_waits_and_then_overlaps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    steps = generate.follow(PAGE, tmp_path)

    def run_next_version(*blocks):
        next(steps)
        monkeypatch.setattr(sys, "argv", ["run.py", *blocks])
        with modelled(computes=True) as timing:
            runpy.run_path("run.py")
        return timing.launches

    with pytest.raises(twin.TwinError, match=r"(?s)missing event V_MTE2.*missing event MTE3_V"):
        run_next_version("8")
    [single] = run_next_version("8")
    double, on_all_cores = run_next_version("8", "48")

    assert max(single.busy_us.values()) < 0.5 * single.time_us
    assert double.busy_us["vector V"] > 0.5 * double.time_us
    assert single.time_us > 2 * double.time_us
    assert max(on_all_cores.busy_us, key=on_all_cores.busy_us.get) == "memory"


def test_a_command_that_breaks_does_not_get_into_the_page():
    page = "```python\n# run.py\n1 / 0\n```\n```text\n$ vllm-ascend-k3 twin run run.py\n```\n"
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        generate.replayed(page)


@pytest.mark.long
def test_the_outputs_are_those_of_the_commands():
    assert generate.replayed(PAGE) == PAGE, "run `make docs`"
