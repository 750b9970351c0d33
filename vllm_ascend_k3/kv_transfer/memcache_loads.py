"""Tells a miss in MemCache, which has copied nothing, from a fault, whose copies may still land.

A get cannot: it answers -1 both for a key that is gone and for a copy that failed. Nor can a lookup after
it, because the keys of a node that fails are dropped too. So the lookup comes first. It also makes the keys
the last to be evicted, and one that goes before the get all the same counts as a fault.
"""

from collections.abc import Callable, Sequence
from typing import Any

from vllm_ascend_k3.logger import logger

_EXISTS = 1
# The key's copies have ended, or MemCache has refused its arguments (MMC_INVALID_PARAM) and started none.
_NOTHING_IN_FLIGHT = {0, -3000}


class MemCacheLoads:
    def __init__(
        self, exists: Callable[[list[str]], Sequence[int]], get: Callable[..., Sequence[int] | None]
    ) -> None:
        """From vllm-ascend's backend, whose `get` gives None for a load that failed as a whole."""
        self._exists, self._get = exists, get
        self.had_fault = False  # Set before the load is reported, and for good.

    def get(self, keys: list[str], *buffers: Any, **options: Any) -> Sequence[int] | None:
        try:
            found = list(self._exists(keys))
        except Exception:  # It would end the thread that loads.
            logger.exception("MemCache could not look up the keys of a load")
            return None
        if found != [_EXISTS] * len(keys):
            logger.warning("MemCache lists only %d of a load's %d keys", found.count(_EXISTS), len(keys))
            return None
        codes = None
        try:
            codes = self._get(keys, *buffers, **options)
        finally:
            if codes is None or len(codes) != len(keys) or not _NOTHING_IN_FLIGHT.issuperset(codes):
                self.had_fault = True
        return codes
