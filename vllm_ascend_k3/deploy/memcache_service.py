"""Gives a node's memory to MemCache, as the file in MMC_LOCAL_CONFIG_PATH says, until it is stopped."""

import logging
import signal

from memcache_hybrid import DistributedObjectStore


def main() -> None:
    logging.basicConfig(level=logging.INFO)
    store = DistributedObjectStore()
    if status := store.init(0):
        raise SystemExit(f"MemCache did not start: its status is {status}")
    logging.getLogger(__name__).info("MemCache is ready. Start this node's servers now")
    signal.pause()


if __name__ == "__main__":
    main()
