"""`bench serve` and `bench profile` on the demo model. No test here judges a time."""

import json
import subprocess
import sys

import pytest

from tests.support.serving import user_environment
from vllm_ascend_k3.bench.serve.step_timer import PARTS

SMALL = ["--input-len=70", "--output-len=4", "--rounds=1"]


def bench(*arguments):
    program = "import sys; from vllm_ascend_k3.cli import main; sys.exit(main())"
    environment = user_environment()
    command = [sys.executable, "-c", program, "bench", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_serve_has_a_row_for_each_backend_and_load_until_a_server_fails():
    # The twin's kernels take no float32, so the first server falls back and the second stops as it starts.
    result = bench(
        "serve", *SMALL, "--backend", "default", "ascendc", "--concurrency", "1", "3", "--", "--dtype=float32"
    )
    assert result.stdout, result.stderr
    heading, *rows = (line.split() for line in result.stdout.splitlines())
    assert heading[5:] == ["ttft_ms", "tpot_ms", "output_tokens_per_s", "total_tokens_per_s"]
    assert [row[:5] for row in rows] == [
        ["tiny-k3-mxfp4", "default", "cpu", "70", streams] for streams in "13"
    ]
    for *_, first, each, output_rate, total_rate in rows:
        assert float(first) > 0 and float(each) > 0
        # The generator sends text, so a prompt may be a few tokens off.
        assert float(total_rate) * 4 / 74 == pytest.approx(float(output_rate), rel=0.1, abs=0.1)
    assert result.returncode == 1
    assert "No time here is an NPU's" in result.stderr
    assert result.stderr.count("kda_decode runs on the torch backend, because ascendc cannot serve") == 1
    assert "VLLM_ASCEND_K3_BACKEND=ascendc cannot serve this" in result.stderr


@pytest.mark.long
def test_profile_finds_every_part_in_the_steps_of_two_ranks():
    result = bench("profile", *SMALL, "--backend=torch", "--concurrency=1", "--json", "--", "-tp=2")
    assert result.returncode == 0, result.stderr
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(row["phase"], row["steps"]) for row in rows] == [("prefill", 1), ("decode", 3)]
    assert all(row[f"{part}_ms"] > 0 for row in rows for part in PARTS)
