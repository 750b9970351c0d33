"""The real router with a preset's settings, before stand-ins for the servers."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import pytest

from tests.support.disaggregation import wait_for
from vllm_ascend_k3.deploy import arguments, proxy
from vllm_ascend_k3.deploy.network import LOOPBACK
from vllm_ascend_k3.deploy.server import free_port, launch
from vllm_ascend_k3.recipes.schema import Router

pytestmark = pytest.mark.slow


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200 if self.path == "/health" else 404)

    def do_POST(self):
        self.server.prompts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"])
        self.server.may_answer.wait()
        self.answer(self.server.status)

    def answer(self, status):
        self.send_response_only(status)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"{}")


class StandIn(ThreadingHTTPServer):
    def __init__(self):
        super().__init__((LOOPBACK, 0), Handler)
        self.prompts, self.status, self.may_answer = [], 200, threading.Event()
        self.may_answer.set()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def stop(self):
        self.may_answer.set()
        self.shutdown()
        self.server_close()


@contextmanager
def routed(retries=0, **counts):
    """Gives a function from a prompt to the reply's status, and the servers. `retries` adds nginx."""
    with ExitStack() as stack:
        servers = {kind: [StandIn() for _ in range(count)] for kind, count in counts.items()}
        urls = {kind: [f"http://{LOOPBACK}:{x.server_port}" for x in each] for kind, each in servers.items()}
        flags = arguments.router_arguments(port := free_port(), LOOPBACK, free_port(), urls, **dict(Router()))
        command = [sys.executable, "-m", arguments.ROUTER, *flags, "--worker-startup-check-interval=1"]
        router = stack.enter_context(launch(command, port, {"no_proxy": LOOPBACK}))
        for server in (everyone := [server for each in servers.values() for server in each]):
            stack.callback(server.stop)
        router.wait_until_ready()
        if retries:
            folder = Path(stack.enter_context(TemporaryDirectory()))
            config = proxy.config(LOOPBACK, front := free_port(), port, "key", retries)
            (folder / proxy.CONFIG_FILE).write_text(config)
            router = stack.enter_context(launch(proxy.local_command(folder), front, {}))
            router.wait_until_ready()
            (folder / "k3-nginx.tmp").rmdir()  # So a request that nginx wrote to the disk would fail.
        client = stack.enter_context(httpx.Client(trust_env=False, timeout=60, verify=False))
        client.headers["Authorization"] = "Bearer key"
        yield (
            lambda prompt: client.post(f"{router.url}/v1/completions", json={"prompt": prompt}).status_code,
            everyone,
        )


@pytest.mark.parametrize("counts", [{"both": 2}, {"prefill": 2, "decode": 1}], ids=" ".join)
def test_a_prefix_stays_on_its_server_until_that_is_much_busier(counts):
    with routed(**counts) as (send, [first, second, *_]), ThreadPoolExecutor(10) as pool:
        first.may_answer.clear()
        second.may_answer.clear()
        shares = []
        for sent in range(arguments.MAX_IMBALANCE + 2):
            pool.submit(send, [7] * 100 + [sent])
            wait_for(lambda sent=sent: len(first.prompts + second.prompts) > sent, "a server has it")
            shares.append(sorted(len(x.prompts) for x in (first, second)))
        first.may_answer.set()
        second.may_answer.set()
    assert shares[-2:] == [[0, arguments.MAX_IMBALANCE + 1], [1, arguments.MAX_IMBALANCE + 1]]


@pytest.mark.long
def test_a_failed_request_is_sent_once_more_when_a_dead_server_has_been_left_out():
    with routed(both=3) as (send, servers):
        assert send([7] * 100) == 200
        next(server for server in servers if server.prompts).stop()
        assert send([7] * 100) == 200

        for server in servers:
            server.status, server.prompts = 500, []
        assert send([8] * 100) == 500
        assert sum(len(server.prompts) for server in servers) == 2


def test_a_dead_prefill_server_loses_its_prefixes():
    with routed(prefill=2, decode=1) as (send, [*prefills, _]):
        assert send([7] * 100) == 200
        next(server for server in prefills if server.prompts).stop()
        wait_for(lambda: send([7] * 100) == 200, "the router has left it out", seconds=50)


@pytest.mark.long
@pytest.mark.parametrize("dead", ["prefill", "decode"])
def test_nginx_sends_a_request_again_once_a_dead_prefill_or_decode_server_has_been_left_out(dead):
    with routed(retries=1, prefill=2, decode=2) as (send, servers):
        prompt = [7] * 500_000
        assert send(prompt) == 200
        # The prefix leads to the same prefill server again, and the other decode server has its turn.
        side = servers[:2] if dead == "prefill" else servers[2:]
        victim, other = sorted(side, key=lambda server: bool(server.prompts), reverse=dead == "prefill")
        victim.stop()
        other.prompts.clear()
        assert send(prompt) == 200 and other.prompts == [prompt]


@pytest.mark.parametrize(
    ("retries", "status", "attempts"),
    [(1, 503, 2), pytest.param(proxy.MAX_RETRIES, 500, 1 + proxy.MAX_RETRIES, marks=pytest.mark.long)],
)
def test_nginx_sends_it_again_only_so_often_and_never_for_the_client_s_own_fault(
    retries, status, attempts, monkeypatch
):
    monkeypatch.setattr(proxy, "RETRY_AFTER_S", 0)
    with routed(retries, prefill=1, decode=1) as (send, [_, decode]):
        decode.status = 400
        assert (send([7]), len(decode.prompts)) == (400, 1)
        decode.status, decode.prompts = status, []
        assert (send([7]), len(decode.prompts)) == (status, attempts)
