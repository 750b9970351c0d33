"""What the containers of `recipe render --format compose` and `--format kubernetes` do when they start."""

import json
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import pytest

from tests.support.containers import (
    EVERY_PRESET,
    KEY,
    NETWORK,
    awaited,
    containers,
    here,
    listening,
    recorded,
    render,
)
from tests.support.full_size import label
from vllm_ascend_k3.deploy.network import private_network

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]
both_formats = pytest.mark.parametrize("format", ["compose", "kubernetes"])

WITH_KEY = f"options.api_key={KEY}"
VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"
ODD = """/my models/it's $(touch x) `touch y` $HOME ${HOME} $$ $(HCCL_BUFFSIZE) "K3"; \\ é: #,$"""
WORDS = [
    "y",
    "No",
    "on",
    "null",
    "~",
    "",
    "1e3",
    "0o7",
    "08",
    "0x1F",
    "1_0",
    "1:20",
    ".inf",
    "2026-01-01",
    "<<",
    "=",
]
WORDS += ["- a", "*a", "&a", "!a", "%a", "{a}", " a ", "---", "a\x85b", "a\u2028b", "\ufeffa", "集群 😀"]


def rendered(format, arguments):
    """The containers, and the processes of the shell form."""
    text = render(*arguments, f"--format={format}")
    assert "s3cret" not in text
    return containers(format, text), json.loads(render(*arguments, "--json"))["processes"]


def unordered(command):
    program, *options = "\0".join(command).split("\0--")
    return [program, *sorted(options)]


def check_that_they_run_what_the_shell_runs(format, arguments, folder):
    found, processes = rendered(format, arguments)
    expected = {(x["address"], *unordered(x["command"])): x for x in processes}
    assert len(found) == len(processes)
    with listening(awaited(processes)):
        for number, container in enumerate(found):
            assert container.start(folder / str(number)).wait() == 0
            command, environment, files = recorded(folder / str(number))
            process = expected.pop((container.address, *unordered(command)))

            wanted = process["environment"]
            if container.npus:  # A worker asks for as many as the largest of its server.
                count = len(wanted[VISIBLE].split(","))
                assert container.npus == count or (count < container.npus and process["port"] is None)
                wanted[VISIBLE] = ",".join(map(str, range(count)))
            if process["role"] == "proxy":
                environment.pop("VLLM_API_KEY", None)
            assert {x: environment[x] for x in environment.keys() - {"PATH", "PWD", "SHLVL", "_"}} == wanted
            assert {name: path.read_text()[:-1] for name, path in files.items()} == process["files"]
            assert all(path.stat().st_mode & 0o777 == 0o600 for path in files.values())
            assert bool(container.check) == bool(process["port"])
            if command[0] == "vllm":
                assert container.mounts[command[2]] is False
                assert [path for path, is_writable in container.mounts.items() if is_writable] == [
                    "/root/.cache"
                ]
    return found


@both_formats
@pytest.mark.parametrize(("name", "point"), EVERY_PRESET, ids=label)
def test_every_preset_runs_what_the_shell_runs(name, point, format, tmp_path):
    check_that_they_run_what_the_shell_runs(format, here(name, point), tmp_path)


@both_formats
def test_users_text_stays_text_and_the_key_comes_from_the_secret(format, tmp_path):
    values = {"model.path": ODD, "draft.path": f"{ODD}/draft", "summary": f"{ODD}\u2028kind: x\x85name: x"}
    values["environment"] = {"NOTE": ODD, "y": "n", "on": "off"} | {f"V{n}": x for n, x in enumerate(WORDS)}
    values["options.served_model_name"] = [
        *WORDS,
        "two\nlines",
        "a\n\n",
        " a\n b",
        "a \nb",
        "a\tb\r\n",
        f"--{ODD}",
    ]
    settings = [f"{field}={json.dumps(value, ensure_ascii=False)}" for field, value in values.items()]
    settings = [
        re.sub("[\x85\u2028\ufeff]", lambda x: f"\\u{ord(x[0]):04x}", setting) for setting in settings
    ]
    found = check_that_they_run_what_the_shell_runs(
        format, here("a3-xpyd", None, WITH_KEY, *settings), tmp_path
    )
    servers = [x for x in found if "NOTE" in x.environment]
    assert len(servers) == 8 and all({ODD, f"{ODD}/draft"} <= x.mounts.keys() for x in servers)


SMALL = ("model.layers=8", "model.experts=224")
MEMCACHE = "store={gib_per_npu: 8, backend: memcache}"
SHAPES = {
    "servers that share a node": (
        "a3-pd",
        *SMALL,
        "roles.prefill.tp=4",
        "roles.prefill.count=2",
        "roles.decode.tp=8",
    ),
    "a last node that is half full": ("a3-4node", *SMALL, "roles.both.dp=7", "roles.both.tp=8"),
    "engines with ports that share nodes": (
        "a3-4node",
        *SMALL,
        "roles.both={dp: 14, tp: 8, external_lb: true}",
        WITH_KEY,
    ),
    "MemCache on A3": ("a3-8node-pd", MEMCACHE),
    "MemCache on A5": ("a5-8node-pd", MEMCACHE),
    "the key as a variable": ("a3-4node", f"environment.VLLM_API_KEY={KEY}"),
}


@pytest.mark.parametrize("format", [pytest.param("compose", marks=pytest.mark.long), "kubernetes"])
@pytest.mark.parametrize("shape", SHAPES)
def test_other_shapes_run_what_the_shell_runs(shape, format, tmp_path):
    name, *settings = SHAPES[shape]
    check_that_they_run_what_the_shell_runs(format, here(name, None, *settings), tmp_path)


@pytest.mark.parametrize(
    "key", [None, "", "\n", 'a"; }', "$a", "a\nb", "é", "a" * 1025], ids=lambda x: repr(x)[:9]
)
def test_nothing_starts_without_a_proper_key(key, tmp_path):
    found, _ = rendered("kubernetes", here("a3-pd", None, WITH_KEY))
    assert len(found) == 4
    for container in found if key == "" else found[-1:]:
        process = container.start(tmp_path / container.name, key, stderr=subprocess.PIPE)
        assert b"secret" in process.communicate()[1] and process.returncode == 1
        assert [path.name for path in (tmp_path / container.name).iterdir()] == ["bin"]


def test_a_worker_starts_after_the_store_and_its_leader_and_can_be_stopped_before(tmp_path):
    found, processes = rendered("kubernetes", here("a3-xpyd"))
    worker = next(x for x in found if x.address == f"{NETWORK}.2")
    store, leader = sorted(x for x in awaited(processes) if x[0] == f"{NETWORK}.1")
    with ExitStack() as stack:
        started, stopped = (
            stack.enter_context(worker.start(tmp_path / x, stderr=subprocess.PIPE)) for x in "ab"
        )
        stack.callback(started.kill)
        stack.callback(stopped.kill)
        stopped.stderr.readline()
        stopped.terminate()
        assert stopped.wait() == 143
        for host, port in (store, leader):
            assert started.stderr.readline() == f"Waiting for {host}:{port}\n".encode()
            time.sleep(0.1)
            assert not (tmp_path / "a/.arguments").exists()
            stack.enter_context(listening([(host, port)]))
        assert started.wait() == 0 and recorded(tmp_path / "a")[1]["HCCL_IF_IP"] == worker.address


def test_each_worker_with_a_port_is_checked_at_its_own(tmp_path):
    found, processes = rendered("kubernetes", here("a3-8node-pd"))
    workers = [x for x in found if x.name == "decode"][1:]
    server = next(x for x in processes if x["address"] == workers[1].address)

    class Healthy(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/health" else 404)
            self.end_headers()

    with HTTPServer((server["address"], server["port"]), Healthy) as http:
        Thread(target=http.handle_request, daemon=True).start()
        assert [x.is_healthy(tmp_path / x.address) for x in workers] == [False, True, False]


def test_a_server_waits_until_memcache_has_its_nodes_memory(tmp_path):
    found, processes = rendered("kubernetes", here("a3-8node-pd", None, MEMCACHE))
    lender, server = (next(x for x in found if x.name == name) for name in ("store-node0", "prefill"))
    assert "/usr/local/Ascend/driver" in lender.mounts and not lender.npus
    own = [(x["address"], x["port"]) for x in processes if x["role"] == "store"][1]
    stand_in = "import sys\nclass DistributedObjectStore:\n    init = lambda *_: int(sys.stdin.read())"
    (tmp_path / "memcache_hybrid.py").write_text(stand_in)
    lender.environment["PYTHONPATH"] = str(tmp_path)
    with listening(awaited(processes) - {own}), ExitStack() as stack:
        lending = stack.enter_context(lender.start(tmp_path / "a", record=False, stdin=subprocess.PIPE))
        serving = stack.enter_context(server.start(tmp_path / "b", stderr=subprocess.PIPE))
        stack.callback(lending.kill)
        stack.callback(serving.kill)
        assert "Waiting for {}:{}\n".format(*own).encode() in serving.stderr
        assert not lender.is_healthy(tmp_path / "a") and serving.poll() is None
        lending.stdin.write(b"0")
        lending.stdin.close()
        assert serving.wait() == 0 and lender.is_healthy(tmp_path / "a")


def test_a_worker_on_a_node_with_a_wrong_label_says_so(tmp_path):
    *_, worker = rendered("kubernetes", here("a3-4node"))[0]
    process = replace(worker, address=f"{NETWORK}.9").start(tmp_path, stderr=subprocess.PIPE)
    assert b"none of the addresses" in process.communicate()[1] and process.returncode == 1


@pytest.mark.parametrize("format", ["compose", pytest.param("kubernetes", marks=pytest.mark.long)])
def test_the_real_router_and_nginx_guard_the_entry_and_pass_their_checks(format, tmp_path):
    found, processes = rendered(format, here("a3-1node", None, WITH_KEY, "roles.both.count=2"))
    named = {container.name: container for container in found}
    (tmp_path / "health").touch()
    with ExitStack() as stack:
        inside = {"preexec_fn": stack.enter_context(private_network()).enter}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **inside}

        def keep(process):
            stack.enter_context(process)
            stack.callback(process.terminate)

        def becomes_healthy(name):
            while not named[name].is_healthy(tmp_path, **inside):
                time.sleep(0.2)

        def status(path, key="wrong"):
            request = ["curl", "-sw%{http_code}", "-o/dev/null", f"-HAuthorization: Bearer {key}"]
            return int(subprocess.check_output([*request, f"http://{NETWORK}.1:8000{path}"], **inside))

        keep(named["nginx"].start(tmp_path / "nginx", "another+key\n", record=False, **quiet))
        assert not any(x.is_healthy(tmp_path, **inside) for x in found)
        for number, server in enumerate(processes[:2]):
            command = [sys.executable, "-m", "http.server", "--bind", server["address"], str(server["port"])]
            keep(subprocess.Popen(command, cwd=tmp_path, **quiet))
            becomes_healthy(f"server-{number}")
        keep(named["router"].start(tmp_path / "router", "another+key", record=False, **quiet))
        becomes_healthy("router")
        becomes_healthy("nginx")

        (tmp_path / "v1").mkdir()
        (tmp_path / "v1/models").write_text("{}")
        assert [status("/v1/models", key) for key in ("another+key", KEY)] == [200, 401]
        assert status("/workers", "another+key") == 404


def test_the_image_is_not_built_without_a_program_that_a_container_runs(tmp_path):
    [check] = re.findall(
        r"^RUN (type .*)", (Path(__file__).parents[3] / "Dockerfile").read_text(), re.MULTILINE
    )
    programs = {x["command"][0] for x in rendered("kubernetes", here("a3-xpyd"))[1]} | {"curl", "hostname"}

    def passes(without):
        functions = "".join(f"{name}() {{ :; }}; " for name in check.split()[1:] if name != without)
        return not subprocess.run(
            ["/bin/bash", "-c", functions + check], env={"PATH": tmp_path}, capture_output=True
        ).returncode

    assert passes(None) and not any(map(passes, programs))
