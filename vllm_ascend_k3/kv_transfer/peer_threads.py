"""Threads by peer, so that a frozen prefill server holds up only what is meant for it."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from cachetools import TTLCache

MAX_PEERS = 1024
# A prefill server comes back from a restart under a new address, so a quiet peer is forgotten.
FORGET_AFTER_S = 600


class PeerExecutor:
    """For one thread to submit to. The threads of a forgotten peer finish their work, and end."""

    def __init__(self, name: str, width: int = 1, initializer: Callable[[], object] | None = None) -> None:
        self._name, self._width, self._initializer = name, width, initializer
        self._pools: TTLCache[Hashable, ThreadPoolExecutor] = TTLCache(MAX_PEERS, FORGET_AFTER_S)

    def submit(self, peer: Hashable, work: Callable[..., None], *args: Any) -> Future[None]:
        pool = self._pools.get(peer) or ThreadPoolExecutor(self._width, self._name, self._initializer)
        self._pools[peer] = pool  # Starts its time anew.
        return pool.submit(work, *args)
