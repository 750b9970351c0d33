"""Gives a node's memory to MemCache, as the file in MMC_LOCAL_CONFIG_PATH says, until it is stopped.

Once it has, it listens at the address and the port in its arguments, so that others can wait for it.
"""

import logging
import socket
import sys

from memcache_hybrid import DistributedObjectStore


def main() -> None:
    logging.basicConfig(level=logging.INFO)
    address, port = sys.argv[1:]
    store = DistributedObjectStore()
    if status := store.init(0):
        raise SystemExit(f"MemCache did not start: its status is {status}")
    with socket.create_server((address, int(port))) as server:
        logging.getLogger(__name__).info("MemCache is ready. Start this node's servers now")
        while True:
            server.accept()[0].close()


if __name__ == "__main__":
    main()
