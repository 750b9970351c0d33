"""The real router, before a stand-in for a server."""

import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psutil

from vllm_ascend_k3.deploy.arguments import ROUTER_WITH_KEY
from vllm_ascend_k3.deploy.network import LOOPBACK
from vllm_ascend_k3.deploy.server import free_port, launch


class OnlyHealth(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/health" else 503)
        self.end_headers()


def test_a_server_that_is_down_locks_nobody_out_and_the_workers_need_the_key():
    with ThreadingHTTPServer((LOOPBACK, 0), OnlyHealth) as worker:
        threading.Thread(target=worker.serve_forever, daemon=True).start()
        port = free_port()
        command = [sys.executable, "-m", ROUTER_WITH_KEY, "--host", LOOPBACK, "--port", str(port)]
        command += ["--prometheus-host", LOOPBACK, "--prometheus-port", str(free_port())]
        command += ["--worker-urls", f"http://{LOOPBACK}:{worker.server_port}"]
        with (
            launch(command, port, {"VLLM_API_KEY": "right", "no_proxy": LOOPBACK}) as router,
            httpx.Client(transport=httpx.HTTPTransport(retries=7), trust_env=False) as client,
        ):
            headers = [{"Authorization": f"Bearer {key}"} for key in ("right", "wrong", "righ")]
            replies = [client.get(f"{router.url}/workers", headers=x) for x in (*headers, {})]
            assert [reply.status_code for reply in replies] == [200, 401, 401, 401]

            children = psutil.Process(router.process.pid).children()
            router.process.kill()
            _, alive = psutil.wait_procs(children, timeout=5)
            assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
        worker.shutdown()
