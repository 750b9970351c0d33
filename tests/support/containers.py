"""Stands in for Docker and the kubelet: reads rendered containers as they would, and runs their commands."""

import io
import json
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import yaml

from tests.support.full_size import SHIPPED
from vllm_ascend_k3.cli import main
from vllm_ascend_k3.recipes import loading, placement

BIN = Path(sys.executable).parent
KEY = "s3cret._~+/=-"
KEY_FILE = "/run/secrets/api-key"
# All of 127/8 is this machine. No other test's process has these.
NETWORK = f"127.{1 + os.getpid() // 256 % 254}.{os.getpid() % 256}"
# Those that differ from another one only in their flags are left to `make test-long`.
EVERY_PRESET = [
    pytest.param(name, point, marks=[pytest.mark.long] * (name.startswith("a3-4node-") or point == "256k"))
    for name, point in SHIPPED
]
PROGRAMS = ("vllm", "vllm-router", "mooncake_master", "nginx", "python3")
RECORDER = """#!/bin/sh
printf '%s\\0' "${0##*/}" "$@" > .arguments
exec env -0 > .environment
"""


@cache
def render(*arguments):
    with redirect_stdout(io.StringIO()) as output:
        assert main(["recipe", "render", *arguments]) == 0
    return output.getvalue()


def here(name, point=None, *settings):
    """The arguments of `render` for a preset whose nodes are this machine."""
    nodes = placement.node_count(loading.read(name).at(point, list(map(loading.override, settings))))
    addresses = f"cluster.addresses={json.dumps([f'{NETWORK}.{1 + node}' for node in range(nodes)])}"
    return [name, *["--point", point] * bool(point), *(f"--set={x}" for x in (addresses, *settings))]


def compose_config(text, *flags):
    """What Docker Compose makes of a file."""
    if not (program := BIN / "docker-compose").exists():
        pytest.skip("Docker Compose is missing: `make compose` gets it")
    command = [program, "--file=-", *flags, "config", "--format=json"]
    run = subprocess.run(command, input=text, text=True, capture_output=True)
    assert (run.returncode, run.stderr) == (0, "")
    return json.loads(run.stdout.replace("$$", "$"))  # It writes a file that could be read again.


class GoLoader(yaml.CSafeLoader):
    """With the words that Kubernetes' parser does not take for text, although PyYAML does."""


for tag, pattern in {
    "bool": "[yYnN]",
    "float": r"[-+]?[\d.]+[eE][-+]?\d+",
    "int": r"0[oO][0-7]+|0\d+",
}.items():
    GoLoader.add_implicit_resolver(f"!{tag}", re.compile(f"^({pattern})$"), None)


def kubernetes_objects(text):
    return list(yaml.load_all(text, GoLoader))


def pod_templates(objects):
    """Each with the number of its pods."""
    for each in objects:
        if each["kind"] == "Deployment":
            yield each["spec"]["template"], each["spec"]["replicas"]
        elif each["kind"] == "LeaderWorkerSet":
            group = each["spec"]["leaderWorkerTemplate"]
            yield group["leaderTemplate"], each["spec"]["replicas"]
            yield group["workerTemplate"], each["spec"]["replicas"] * (group["size"] - 1)


@dataclass
class Container:
    name: str
    address: str  # of its node
    command: list[str]
    environment: dict[str, str]
    has_secret: bool
    mounts: dict[str, bool]  # Whether each is writable.
    npus: int | None  # From the device plugin.
    check: list[str] | None

    def start(self, folder, key=KEY, record=True, **popen):
        """In a new `folder`, with the image's programs replaced by recorders unless `record` is false."""
        programs = self._install(folder, PROGRAMS if record else ())
        if self.has_secret and key is not None:
            (programs / "secret").write_text(key)
        command = [word.replace(KEY_FILE, str(programs / "secret")) for word in self.command]
        environment = {"PATH": f"{programs}:{BIN}:/usr/sbin:/usr/bin:/bin"} | self.environment
        popen.setdefault("stdin", subprocess.DEVNULL)
        return subprocess.Popen(command, cwd=folder, env=environment, **popen)

    def is_healthy(self, folder, **popen):
        environment = {"PATH": f"{self._install(folder, ())}:/usr/bin:/bin"}
        return not subprocess.run(self.check, env=environment, capture_output=True, **popen).returncode

    def _install(self, folder, recorders):
        (programs := folder / "bin").mkdir(parents=True, exist_ok=True)
        hostname = f"#!/bin/sh\necho {NETWORK}.0 {self.address}0 {self.address} ''\n"
        for name, text in ({"hostname": hostname} | dict.fromkeys(recorders, RECORDER)).items():
            (programs / name).write_text(text)
            (programs / name).chmod(0o755)
        return programs


def recorded(folder):
    """The command, the environment and the files with which a recorder was started."""
    command, variables = (
        (folder / name).read_bytes().decode().split("\0")[:-1] for name in (".arguments", ".environment")
    )
    files = {path.name: path for path in folder.iterdir() if path.is_file() and path.name[0] != "."}
    return command, dict(variable.split("=", 1) for variable in variables), files


def containers(format, text):
    return list({"compose": _services, "kubernetes": _pods}[format](text))


def _services(text):
    for name, service in compose_config(text, "--profile=*")["services"].items():
        [profile] = service.get("profiles", ["node0"])
        assert service["network_mode"] == "host" and service.get("entrypoint") is None
        assert all(x["source"] == x["target"] for x in service.get("volumes", []))
        yield Container(
            name,
            f"{NETWORK}.{1 + int(profile.removeprefix('node'))}",
            service["command"],
            service.get("environment", {}),
            [(x["target"], x["mode"]) for x in service.get("secrets", [])] == [(KEY_FILE, "0400")],
            {x["target"]: not x.get("read_only") for x in service.get("volumes", [])},
            None,
            service["healthcheck"]["test"][1:] if "healthcheck" in service else None,
        )


def _pods(text):
    for template, count in pod_templates(kubernetes_objects(text)):
        spec, required = template["spec"], "requiredDuringSchedulingIgnoredDuringExecution"
        [term] = spec["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"]
        addresses = term["matchExpressions"][0]["values"]
        assert spec["hostNetwork"] and len(addresses) == count
        if count > 1:
            [apart] = spec["affinity"]["podAntiAffinity"][required]
            assert apart["labelSelector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
        volumes = {volume["name"]: volume for volume in spec.get("volumes", [])}
        for address in addresses:
            yield from (_in_pod(container, address, volumes) for container in spec["containers"])


def _in_pod(container, address, volumes):
    assert "command" not in container
    environment = {}
    for variable in container.get("env", []):
        environment[variable["name"]] = _expanded(variable["value"], environment)
    mounts, has_secret = {}, False
    for mount in container.get("volumeMounts", []):
        volume = volumes[mount["name"]]
        if "hostPath" in volume:
            assert volume["hostPath"]["path"] == mount["mountPath"]
            mounts[mount["mountPath"]] = not mount["readOnly"]
        has_secret |= mount["mountPath"] == KEY_FILE and volume["secret"]["defaultMode"] == 0o400
    command, check = (
        [_expanded(word, environment) for word in x] for x in (container["args"], _probe(container))
    )
    npus = sum(container.get("resources", {}).get("limits", {}).values())
    return Container(
        container["name"], address, command, environment, has_secret, mounts, npus, check or None
    )


def _probe(container):
    probe = container.get("readinessProbe", {})
    if "httpGet" in probe:
        return ["curl", "-f", "http://{host}:{port}{path}".format(**probe["httpGet"])]
    if "tcpSocket" in probe:
        return ["bash", "-c", ": < /dev/tcp/{host}/{port}".format(**probe["tcpSocket"])]
    return probe.get("exec", {}).get("command", [])


def _expanded(text, environment):
    """As the kubelet does."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda x: "$" if x[0] == "$$" else environment.get(x[1], x[0]), text)


def awaited(processes):
    """Where the stores listen, and where a server's first node awaits the others."""
    found = {(x["address"], x["port"]) for x in processes if x["role"] == "store" and x["port"]}
    for process in processes:
        flags = dict(zip(process["command"], process["command"][1:], strict=False))
        for host, port in (
            ("--data-parallel-address", "--data-parallel-rpc-port"),
            ("--master-addr", "--master-port"),
        ):
            found |= {(flags[host], int(flags[port]))} if port in flags else set()
    return found


@contextmanager
def listening(endpoints):
    with ExitStack() as stack:
        for endpoint in endpoints:
            stack.enter_context(socket.create_server(endpoint))
        yield
