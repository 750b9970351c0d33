import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from vllm_ascend_k3.deploy.network import private_network
from vllm_ascend_k3.kv_transfer import store_client


def test_a_frozen_store_writes_nothing_once_the_load_has_failed():
    with private_network() as network:
        command = [sys.executable, Path(__file__).parents[2] / "support/scripts/store_loads.py"]
        quiet = os.environ | {"MC_LOG_LEVEL": "WARNING", "VLLM_LOGGING_LEVEL": "ERROR"}
        seen = json.loads(subprocess.check_output(command, env=quiet, preexec_fn=network.enter, timeout=300))
    whole = [1000, True]
    assert seen == {"saved": 1000, "loaded": whole, "frozen": 0, "late values": 0, "thawed": whole}


@pytest.fixture
def ascend_load(monkeypatch):
    """Loads 20 keys on a made-up clock. Returns the codes, the sizes of the rounds, and the time taken."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(store_client, "time", clock)
    monkeypatch.delenv("MC_FORCE_TCP", raising=False)
    monkeypatch.setenv("ASCEND_TRANSFER_TIMEOUT", "33000")

    def load(seconds, code):
        rounds = []

        def get(keys, *_):
            rounds.append(len(keys))
            clock.sleep(seconds)
            return [code] * len(keys)

        store = store_client.bounded(SimpleNamespace(batch_get_into_multi_buffers=get), 10)
        return (
            store.batch_get_into_multi_buffers(["key"] * 20, [[0] * 24] * 20, [[1] * 24] * 20),
            rounds,
            clock.now,
        )

    return load


def test_on_ascend_a_load_that_the_client_gave_up_is_held_until_the_transport_has_too(ascend_load):
    codes, rounds, seconds = ascend_load(60, -800)
    assert max(codes) < 0 and len(codes) == 20 and rounds == [8]
    assert seconds >= 2 * (10 + 33) + 60  # Two tries to connect and read, and a handshake between them.


def test_missing_keys_are_no_stall(ascend_load):
    assert ascend_load(0, -704) == ([-704] * 20, [8, 8, 4], 0)
