"""Reads between two processes with the real engine. `test_reader.py` runs it in a private network."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
from mooncake.engine import TransferEngine

from vllm_ascend_k3.kv_transfer.plan import TransferError
from vllm_ascend_k3.kv_transfer.reader import Reader, use_tcp

TIMEOUT_S = 2
NUMBERS = np.arange(1, 1 + 5000 * 64, dtype=np.int64)

use_tcp(TIMEOUT_S)
engine, pool = TransferEngine(), NUMBERS.copy()
assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
assert engine.register_memory(pool.ctypes.data, pool.nbytes) == 0
if sys.argv[1:]:
    os.write(1, f"{engine.get_rpc_port()} {pool.ctypes.data}\n".encode())
    sys.stdin.read()
    sys.exit()

peer = subprocess.Popen([sys.executable, __file__, "peer"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
port, base = map(int, peer.stdout.readline().split())
reader = Reader(engine, [(pool.ctypes.data, pool.nbytes)], TIMEOUT_S)


def read(count, local=0, remote=0):
    starts = np.arange(count) * 512
    pool[:] = 0
    try:
        reader.read(
            f"127.0.0.1:{port}",
            np.c_[pool.ctypes.data + local + starts, base + remote + starts, [512] * count],
        )
    except TransferError as error:
        return str(error)
    return "right" if (pool == NUMBERS)[: count * 64].all() else "wrong"


results = {"many": read(5000), "past our end": read(5000, local=1), "before our start": read(1, local=-1)}
try:
    peer.send_signal(signal.SIGSTOP)
    os.waitpid(peer.pid, os.WUNTRACED)
    results["frozen"], results["behind a frozen one"] = read(200), read(200)
    peer.send_signal(signal.SIGCONT)
    time.sleep(TIMEOUT_S)
    results["late values"] = int(np.count_nonzero(pool))
    if (thawed := read(200)) != "right":  # Mooncake may fail one more before it connects again.
        time.sleep(TIMEOUT_S)
        thawed = read(200)
    results["thawed"] = thawed
    results["past its end"] = read(1, remote=pool.nbytes)
finally:
    peer.kill()
os.write(1, json.dumps(results).encode())
