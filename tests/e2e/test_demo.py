"""The installed `vllm-ascend-k3 demo`, run from outside the checkout."""

import re
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from tests.sensitivity.servers import A_LOG, changed
from tests.support.serving import CHECKS, get, running, user_environment
from vllm_ascend_k3 import cli
from vllm_ascend_k3.fixtures import MODEL

COMMAND = [Path(sys.executable).with_name("vllm-ascend-k3"), "demo"]
KDA_LAYERS = 3


class Demo(subprocess.Popen):
    def read_until(self, marker):
        output = ""
        for line in self.stdout:
            output += line
            if marker in line:
                self.descendants = psutil.Process(self.pid).children(recursive=True)
                return output
        pytest.fail(f"the demo ended without {marker!r}:\n{output}")

    def finish(self):
        output = self.stdout.read()
        self.wait()
        assert "Traceback" not in output
        _, alive = psutil.wait_procs(self.descendants, timeout=10)
        assert self.descendants and all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
        return output


def heed_ctrl_c():
    """A shell's background job, as these tests may be, passes an ignored SIGINT on."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.fixture
def tmp_path(tmp_path):
    """Too long to hold a Unix socket."""
    folder = tmp_path / ("long" * 10)
    folder.mkdir()
    return folder


@contextmanager
def started(folder, *arguments, **environment):
    environment = user_environment() | environment | {"TMPDIR": str(folder)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    demo = Demo([*COMMAND, *arguments], cwd=folder, env=environment, preexec_fn=heed_ctrl_c, **pipes)
    try:
        yield demo
    finally:
        demo.terminate()
        demo.communicate()


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:
        yield lambda *arguments, **environment: stack.enter_context(
            started(tmp_path, *arguments, **environment)
        )


@pytest.fixture(scope="module")
def keep(tmp_path_factory):
    """Gives a running `demo --keep`, its output and its folder. Tests share it until one stops it."""
    runs = []

    def keep():
        if not runs or runs[-1][0].poll() is not None:
            folder = tmp_path_factory.mktemp("kept") / ("long" * 10)
            folder.mkdir()
            # Beside a vllm-ascend, the demo has to select the host platform itself.
            (folder / "vllm_ascend.py").write_text("raise RuntimeError('no NPU')")
            environment = {"PYTHONPATH": str(folder), CHECKS: "0"}  # The checks are off for a user too.
            demo = stack.enter_context(started(folder, "--keep", "--max-tokens=20", **environment))
            runs.append((demo, demo.read_until("curl"), folder))
        return runs[-1]

    with ExitStack() as stack:
        yield keep


@pytest.fixture
def kept(keep):
    return keep()


@pytest.fixture(scope="module")
def torch_record(tmp_path_factory):
    """Of a server with no flag, whose hits only its metrics show. The prefix is one block."""
    path = tmp_path_factory.mktemp("records") / "torch.json"
    with running(MODEL, VLLM_ASCEND_K3_BACKEND="torch") as server:
        assert cli.main(["compare", server.url, "--save", str(path), "--prefix-tokens=256"]) == 0
    return str(path)


def url_in(output):
    return re.search(r"http://127\.0\.0\.1:\d+", output)[0]


def test_it_recites_and_counts_kernels(kept):
    _, output, _ = kept
    assert 'The "if" statement is used for conditional exe' in output
    assert "no NPU" in output
    assert re.findall(r"^  (\w+) +(ascendc) +(\d+)$", output, re.MULTILINE) == [
        ("chunk_kda_fwd", "ascendc", str(KDA_LAYERS)),
        ("kda_decode", "ascendc", str(KDA_LAYERS * 19)),
        ("mla_prolog_v3", "ascendc", "20"),
        ("situ_and_mul", "ascendc", str(7 * 20)),  # The dense layer, and each MoE layer's two kinds.
        ("state_copy", "ascendc", "20"),
    ]


@pytest.mark.long
def test_compare_passes_it_against_the_torch_backend(kept, torch_record, capsys):
    assert cli.main(["compare", torch_record, url_in(kept[1])]) == 0
    printed = capsys.readouterr().out
    medians = dict(re.findall(r"^(\w+) +\d+ +([\d.]+) +\d+  ok$", printed, re.MULTILINE))
    assert list(medians) == ["prefill", "decode", "batch", "prefix"] and all(map(float, medians.values()))
    assert printed.count("hit its prefix cache 12 times, for up to 256 of 256") == 2


def test_it_keeps_the_server_until_ctrl_c(kept):
    demo, output, folder = kept
    assert "tiny-k3-mxfp4" in get(f"{url_in(output)}/v1/models")
    demo.send_signal(signal.SIGINT)
    demo.finish()
    assert demo.returncode == 0
    assert not list(folder.glob("*.log"))


@pytest.mark.long
def test_compare_fails_a_server_with_another_a_log(torch_record, tmp_path, capsys):
    model = changed(MODEL, tmp_path / "changed", {A_LOG: lambda x: x + 0.1})
    with running(model, VLLM_ASCEND_K3_BACKEND="torch") as server:
        assert cli.main(["compare", torch_record, server.url]) == 1, server.log()[-5000:]
    assert "It starts in `prefill text 1`, at prompt token" in capsys.readouterr().out


@pytest.mark.long
def test_compare_passes_a_router_and_drafts(start, torch_record, capsys):
    output = start("--pd", "--speculative", "--keep").read_until("curl")
    assert cli.main(["compare", torch_record, url_in(output)]) == 0
    assert "B has no prompt log probabilities" in capsys.readouterr().out


def test_with_pd_the_prompt_comes_by_transfer_and_no_server_faces_outward(start, tmp_path):
    demo = start("--pd", "--keep", "--max-tokens=16")
    output = demo.read_until("curl")
    assert 'The "if" statement is used for conditional exe' in output
    assert "29 of 30 prompt tokens came by transfer" in output and "chunk_kda_fwd" not in output
    here = psutil.net_connections()
    pids = {process.pid for process in demo.descendants}
    assert {x.laddr.ip for x in here if x.pid in pids and x.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    with httpx.Client(base_url=url_in(output), trust_env=False, timeout=600) as client:
        closed = [
            client.get(path) for path in ("/workers", "/list_workers", "/v1/models/%2e%2e/%2e%2e/workers")
        ]
        closed += [
            client.post(path, json={"prompt": "A"}) for path in ("/invocations", "/remove_worker?url=a")
        ]
        assert {reply.status_code for reply in closed} == {404}
        assert client.get("/health").is_success
    demo.send_signal(signal.SIGINT)
    demo.finish()
    assert demo.returncode == 0
    assert not list(tmp_path.glob("*.log"))


@pytest.mark.long
def test_it_shows_how_many_drafts_were_accepted(start):
    demo = start("--speculative", "--max-tokens=40")
    output = demo.read_until("importing vLLM") + demo.finish()
    assert demo.returncode == 0 and "is used for conditional execution" in output
    accepted, drafted, rate = map(
        int, re.search(r"(\d+) of (\d+) draft tokens were accepted \((\d+)%", output).groups()
    )
    assert accepted > 0 and rate == round(100 * accepted / drafted)


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_start_leaves_no_process(start, signum):
    demo = start()
    demo.read_until("importing vLLM")
    demo.send_signal(signum)
    assert "Stopped" in demo.finish()
    assert demo.returncode == 130


@pytest.mark.long
def test_a_server_that_cannot_start_is_explained(start, tmp_path):
    demo = start(VLLM_ASCEND_K3_BACKEND="abacus")
    demo.read_until("importing vLLM")
    output = demo.finish()
    assert demo.returncode == 1
    assert re.search(r"VLLM_ASCEND_K3_BACKEND.*abacus", output)
    (log,) = tmp_path.glob("*.log")
    assert str(log) in output and "Loading weights" not in log.read_text()
