"""`Server`'s requests, answered with what a real server gives only when something is wrong."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from vllm_ascend_k3.deploy.server import Server, free_port
from vllm_ascend_k3.errors import CommandError

METRICS = r"""# TYPE hits_total counter
hits_total{engine="0",model="a \"b\" {c}"} 1.5e3
hits_total{engine="1",model="a \"b\" {c}"} 2
hits_total{other_engine="1",model="d"} 40
"""
REPLIES = {
    "/metrics": (200, METRICS),
    "/whole": (200, ': keep-alive\n\ndata: {"text": "中"}\n\ndata: [DONE]\n\n'),
    "/short": (200, 'data: {"text": "a"}\n\n'),
    "/failing": (200, 'data: {"error": {"message": "no room"}}\n\n'),
    "/invalid": (400, "too long"),
    "/broken": (500, ""),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, text = REPLIES[self.path]
        self.send_response_only(status)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(text.encode())

    do_POST = do_GET


@pytest.fixture
def server(tmp_path, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")  # No request may go there.
    (log := tmp_path / "log").write_text("ValueError: the cause\n")
    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        yield Server(f"http://127.0.0.1:{http.server_port}", None, log)
        http.shutdown()


def test_a_metric_is_summed_over_the_samples_with_these_labels(server):
    assert server.metric("hits_total") == 1542
    assert server.metric("hits_total", engine="1") == 2
    assert server.metric("hits_total", model='a "b" {c}') == 1502
    with pytest.raises(CommandError, match="no metric hits"):
        server.metric("hits")


def test_a_stream_gives_its_events_without_comments(server):
    assert list(server.stream("/whole", {})) == [{"text": "中"}]


@pytest.mark.parametrize(
    ("path", "complaint"),
    [
        ("/short", "(?s)broke off.*the cause"),
        ("/failing", "failed: no room"),
        ("/invalid", "answered 400: too long"),
        ("/broken", "(?s)answered 500.*the cause"),
    ],
)
def test_a_request_that_fails_names_the_cause(server, path, complaint):
    with pytest.raises(CommandError, match=complaint):
        list(server.stream(path, {}))
