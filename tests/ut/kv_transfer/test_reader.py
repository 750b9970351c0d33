import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_ascend_k3.cli import main
from vllm_ascend_k3.deploy.network import private_network


@pytest.fixture(scope="module")
def reads():
    with private_network() as network:
        command = [sys.executable, Path(__file__).parents[2] / "support/scripts/mooncake_reads.py"]
        quiet = os.environ | {"MC_LOG_LEVEL": "WARNING"}
        return json.loads(subprocess.check_output(command, env=quiet, preexec_fn=network.enter, timeout=300))


def test_more_ranges_than_mooncake_queues_arrive(reads):
    assert reads["many"] == "right"


def test_nothing_is_read_outside_either_registered_cache(reads):
    assert reads["past our end"] == reads["before our start"] == "a range lies outside the registered cache"
    assert "failed" in reads["past its end"]


def test_a_frozen_peer_writes_nothing_once_the_read_has_failed(reads):
    assert "read from 127.0.0.1" in reads["frozen"] and "has just failed" in reads["behind a frozen one"]
    assert (reads["late values"], reads["thawed"]) == (0, "right")


def test_the_benchmark_moves_what_k3_caches(capsys):
    assert main(["bench", "transfer", "--tokens=500", "--repeats=1"]) == 0
    nbytes = 69 * (3 * 3 * 768 * 2 + 6 * 128 * 128 * 4) + 24 * 499 * 576 * 2
    assert f"{nbytes / 1e6:.1f} MB" in capsys.readouterr().out
    assert main(["bench", "transfer", "--tokens=1"]) == 1
