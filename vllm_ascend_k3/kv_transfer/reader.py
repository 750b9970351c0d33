"""Reads from a peer's cache into ours, with Mooncake's transfer engine.

Decode always reads and prefill never writes, so no peer chooses an address in our memory, and one
that wakes up late cannot write into blocks that have a new owner.
"""

import os
import threading
import time
from collections import defaultdict, deque
from typing import Any

import numpy as np

from vllm_ascend_k3.kv_transfer.plan import Memory, Ranges, TransferError

TCP_LANES = 16  # Connections to a peer: the most that Mooncake allows.
_FAILED = 0  # The number of a batch that Mooncake did not take.


def use_tcp(timeout_s: int) -> None:
    """Set up the engines that this process creates from now on. The user's own settings stay."""
    defaults = {
        "MC_FORCE_TCP": 1,
        "MC_TCP_ENABLE_CONNECTION_POOL": 1,
        "MC_TCP_LANES_PER_PEER": TCP_LANES,
        # These two close a silent connection.
        "MC_TCP_PROGRESS_TIMEOUT_SEC": timeout_s,
        "MC_TCP_STATUS_TIMEOUT_SEC": timeout_s,
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, str(value))
    wait_for_the_transport()


def wait_for_the_transport() -> None:
    """Has a read return only once its transport has ended it, in engines that are created from now on.

    Mooncake's own timeout, 30 s by default, stops the waiting and not the read, which could then land in
    blocks that have a new owner. On an NPU it comes before the transport's. So a user's value goes too.
    """
    os.environ["MC_TRANSFER_TIMEOUT"] = str(24 * 3600)


class Reader:
    def __init__(self, engine: Any, memory: Memory, timeout_s: float) -> None:
        self._engine, self._timeout_s = engine, timeout_s
        self._memory = np.array(memory, np.int64)
        self._turns: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._failed_at: dict[str, float] = {}

    def read(self, session: str, ranges: Ranges) -> None:
        starts, ends = ranges[:, :1], ranges[:, :1] + ranges[:, 2:]
        inside = (self._memory[:, 0] <= starts) & (starts < ends) & (ends <= self._memory.sum(axis=1))
        if not inside.any(axis=1).all():
            raise TransferError("a range lies outside the registered cache")
        if "MC_FORCE_TCP" in os.environ:
            self._read_over_tcp(session, ranges)
        elif (status := self._engine.batch_transfer_sync_read(session, *ranges.T.tolist())) < 0:
            raise TransferError(f"Mooncake's read from {session} ended with {status}")

    def _read_over_tcp(self, session: str, ranges: Ranges) -> None:
        """One range a connection at a time, and none is left in flight.

        Mooncake fails a batch at its first bad range but keeps the rest queued, and they would
        land in reused blocks once a frozen peer thaws. It also rejects a batch of over 2,048.
        """
        with self._turns[session]:
            # Otherwise every request in the queue would sit out a timeout of its own.
            if time.monotonic() < self._failed_at.get(session, -np.inf) + self._timeout_s:
                raise TransferError(f"a read from {session} has just failed")
            in_flight: deque[int] = deque()
            for local, remote, length in ranges.tolist():
                in_flight.append(self._engine.batch_transfer_async_read(session, [local], [remote], [length]))
                if len(in_flight) == TCP_LANES and not self._arrives(in_flight.popleft()):
                    in_flight.append(_FAILED)
                    break
            if not all([self._arrives(batch) for batch in in_flight]):
                self._failed_at[session] = time.monotonic()
                raise TransferError(f"Mooncake's read from {session} failed")

    def _arrives(self, batch: int) -> bool:
        return batch != _FAILED and self._engine.get_batch_transfer_status([batch]) == 0
