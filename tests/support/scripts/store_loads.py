"""Loads from a real store whose owner freezes. `test_store_client.py` runs it in a private network."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
from mooncake.store import MooncakeDistributedStore, ReplicateConfig

from vllm_ascend_k3.kv_transfer import store_client
from vllm_ascend_k3.kv_transfer.reader import use_tcp

TIMEOUT_S, MASTER = 4, "127.0.0.1:8001"
# Sixteen at a time, these would take Mooncake's client more than its 60 s to fail.
NUMBERS = np.arange(1, 1 + 1000 * 64, dtype=np.int64).reshape(1000, 64)
KEYS = [f"key {index}" for index in range(len(NUMBERS))]


def connect(segment_bytes):
    store = MooncakeDistributedStore()
    assert store.setup("127.0.0.1", "P2PHANDSHAKE", segment_bytes, 1 << 20, "tcp", "", MASTER) == 0
    return store


def main():
    store, pool = store_client.bounded(connect(0), TIMEOUT_S), NUMBERS.copy()
    assert store.register_buffer(pool.ctypes.data, pool.nbytes) == 0
    buffers = [[row.ctypes.data] for row in pool], [[row.nbytes] for row in pool]

    def load():
        pool[:] = 0
        return sum(code >= 0 for code in store.batch_get_into_multi_buffers(KEYS, *buffers))

    config = ReplicateConfig()
    config.group_ids = [f"group {index // 3}" for index in range(len(KEYS))]
    seen = {"saved": store.batch_put_from_multi_buffers(KEYS, *buffers, config).count(0)}
    seen["loaded"] = load(), np.array_equal(pool, NUMBERS)
    owner.send_signal(signal.SIGSTOP)
    os.waitpid(owner.pid, os.WUNTRACED)
    seen["frozen"] = load()
    owner.send_signal(signal.SIGCONT)
    time.sleep(TIMEOUT_S)
    seen["late values"] = int(np.count_nonzero(pool))
    seen["thawed"] = load(), np.array_equal(pool, NUMBERS)
    os.write(1, json.dumps(seen).encode())


use_tcp(TIMEOUT_S)
if sys.argv[1:]:
    held = connect(32 << 20)
    os.write(1, b"ready\n")
    signal.pause()

flags = ["--rpc_port=8001", "--metrics_port=8002", "--client_ttl=600", "--default_kv_lease_ttl=600000"]
master = subprocess.Popen([sys.executable, "-m", "mooncake.cli", *flags], stdout=sys.stderr, process_group=0)
owner = subprocess.Popen([sys.executable, __file__, "owner"], stdout=subprocess.PIPE)
try:
    assert owner.stdout.readline()
    main()
finally:
    owner.kill()
    os.killpg(master.pid, signal.SIGKILL)
os._exit(0)  # The client would wait for its master.
