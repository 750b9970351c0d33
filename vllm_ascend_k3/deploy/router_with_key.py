"""`vllm-router` for servers that have an API key, which is in VLLM_API_KEY.

To prefill and decode servers the router sends its own key in place of the client's, so it must check the
client's itself. It has a setting for that, but no flag: a URL that it asks once about each key. It takes
silence for a no, and keeps that for ever. So it asks a child process, and not a server that may be down.
"""

import multiprocessing
import os
import secrets
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from vllm_router.launch_router import launch_router, parse_router_args

from vllm_ascend_k3.deploy.network import LOOPBACK
from vllm_ascend_k3.deploy.server import KEY_VARIABLE


class _KeyCheck(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        given, right = self.headers.get("Authorization", ""), f"Bearer {os.environ[KEY_VARIABLE]}"
        is_right = secrets.compare_digest(given.encode(), right.encode())
        self.send_response_only(HTTPStatus.OK if is_right else HTTPStatus.UNAUTHORIZED)
        self.end_headers()


def _serve_while_the_router_lives(server: ThreadingHTTPServer) -> None:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    if router := multiprocessing.parent_process():
        router.join()


def main() -> None:
    args = parse_router_args(sys.argv[1:])
    args.api_key = os.environ["OPENAI_API_KEY"] = os.environ[KEY_VARIABLE]
    with ThreadingHTTPServer((LOOPBACK, 0), _KeyCheck) as server:
        fork = multiprocessing.get_context("fork")  # A thread would never run: the router keeps the GIL.
        fork.Process(target=_serve_while_the_router_lives, args=(server,), daemon=True).start()
    args.api_key_validation_urls = [f"http://{LOOPBACK}:{server.server_port}"]
    direct = os.environ.get("NO_PROXY") or os.environ.get("no_proxy")
    os.environ["NO_PROXY"] = f"{direct},{LOOPBACK}" if direct else LOOPBACK  # No key goes to an HTTP proxy.
    launch_router(args)


if __name__ == "__main__":
    main()
