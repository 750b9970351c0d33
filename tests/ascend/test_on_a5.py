"""Runs this folder on a mocked A5. Each chip has a file, so that they go to different workers."""

from tests.support.ascend import environment


def test_under_vllm_ascend(capsys):
    summary = environment.run_tests("a5")
    with capsys.disabled():
        print(f"\n  on a mocked A5: {summary}")  # noqa: T201
