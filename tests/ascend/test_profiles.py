"""The one file here that plain `pytest` collects. It runs the others, in one process for each chip."""

import pytest

from tests.support.ascend import environment


@pytest.mark.parametrize("chip", environment.CHIPS)
def test_under_vllm_ascend(chip, capsys):
    run = environment.python(chip, "-m", "tests.ascend", chip, "-q", "--tb=short", timeout=3600)
    assert run.returncode == 0, run.stdout
    with capsys.disabled():
        print(f"\n  on a mocked {chip.upper()}: {run.stdout.splitlines()[-1]}")  # noqa: T201
