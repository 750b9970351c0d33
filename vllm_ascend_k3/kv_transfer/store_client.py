"""Mooncake's store client, made to return only once nothing more can be written to the blocks.

The client queues all of a call's transfers, and waits for them for 60 s at most. Those that are still
queued then would run once a frozen store wakes, into blocks that have a new owner. So a call is cut into
rounds that the transport starts at once and ends by its own timeout, and no round follows one that stalled.
"""

import copy
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vllm_ascend_k3.logger import logger

# Fixed in Mooncake's `TransferEngineOperationState::wait_for_completion`.
CLIENT_PATIENCE_S = 60
_FAILED = -1
# Of Mooncake's Ascend transport: its threads, its tries of a transfer, and its wait for a peer's description.
_ASCEND_THREADS, _ASCEND_TRIES, _HANDSHAKE_S = 8, 2, 60

Buffers = Sequence[Sequence[int]]  # For each key.


def bounded(client: Any, timeout_s: float) -> "StoreClient":
    """For the transport that this process's variables choose."""

    def setting(name: str, default: float) -> int:
        return int(os.environ.get(name, default))

    if "MC_FORCE_TCP" in os.environ:  # Each buffer takes a connection.
        silence = (setting(f"MC_TCP_{wait}_TIMEOUT_SEC", timeout_s) for wait in ("STATUS", "PROGRESS"))
        width = setting("MC_TCP_LANES_PER_PEER", 1)
        return StoreClient(client, width=width, transfers=len, stall_s=timeout_s, longest_s=sum(silence))
    # Each key takes a thread. With a pool of staging buffers there is only one.
    is_staged = os.environ.get("ASCEND_BUFFER_POOL", "0:0") != "0:0"
    width = 1 if is_staged else setting("ASCEND_THREAD_POOL_SIZE", _ASCEND_THREADS)
    try_s = (
        _HANDSHAKE_S
        + sum(setting(f"ASCEND_{wait}_TIMEOUT", 10_000) for wait in ("CONNECT", "TRANSFER")) / 1000
    )
    return StoreClient(
        client, width=width, transfers=lambda _: 1, stall_s=timeout_s, longest_s=_ASCEND_TRIES * try_s
    )


class StoreClient:
    def __init__(
        self,
        client: Any,
        *,
        width: int,
        transfers: Callable[[Sequence[int]], int],
        stall_s: float,
        longest_s: float,
    ) -> None:
        """The transport runs `width` transfers at once, and `transfers` says how many a key's buffers make.

        It ends a silent one within `longest_s`. A round that fails after `stall_s` has stalled.
        """
        self._client, self._width, self._transfers = client, width, transfers
        self._stall_s, self._longest_s = min(stall_s, CLIENT_PATIENCE_S), longest_s
        self._turn = threading.Lock()  # Saves share the transport's queue with loads.
        self._resume_at = 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def batch_get_into_multi_buffers(self, keys: list[str], addresses: Buffers, sizes: Buffers) -> list[int]:
        get = self._client.batch_get_into_multi_buffers
        return self._in_rounds(sizes, lambda part: get(keys[part], addresses[part], sizes[part]))

    def batch_put_from_multi_buffers(
        self, keys: list[str], addresses: Buffers, sizes: Buffers, config: Any
    ) -> list[int]:
        groups = copy.copy(getattr(config, "group_ids", None))  # One for each key.

        def put(part: slice) -> Any:
            if groups:
                config.group_ids = groups[part]
            return self._client.batch_put_from_multi_buffers(keys[part], addresses[part], sizes[part], config)

        return self._in_rounds(sizes, put)

    def _in_rounds(self, sizes: Buffers, call: Callable[[slice], Sequence[int]]) -> list[int]:
        results: list[int] = []
        for part, transfers in self._rounds(sizes):
            with self._turn:
                # Otherwise every request in the queue would sit out a timeout of its own.
                if (started := time.monotonic()) < self._resume_at:
                    break
                results += (codes := call(part))
                took = time.monotonic() - started
                if min(codes, default=0) >= 0 or took < 0.9 * self._stall_s:
                    continue
                logger.warning(
                    "The store was silent for %.0f s, and is left alone for %.0f s", took, self._stall_s
                )
                if took >= CLIENT_PATIENCE_S:  # The client has given up, and the transport may not have.
                    time.sleep(max(-(-transfers // self._width) * self._longest_s - CLIENT_PATIENCE_S, 0))
                self._resume_at = time.monotonic() + self._stall_s
        return results + [_FAILED] * (len(sizes) - len(results))

    def _rounds(self, sizes: Buffers) -> Iterator[tuple[slice, int]]:
        """Each with its number of transfers. A key that has more than `width` is a round by itself."""
        first = transfers = 0
        for index, count in enumerate(map(self._transfers, sizes)):
            if transfers and transfers + count > self._width:
                yield slice(first, index), transfers
                first, transfers = index, 0
            transfers += count
        if first < len(sizes):
            yield slice(first, len(sizes)), transfers
