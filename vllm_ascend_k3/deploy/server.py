"""A `vllm serve` process on loopback that lives as long as a `with` block."""

import json
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_ascend_k3 import envs
from vllm_ascend_k3.deploy.forking import ForkedCommand, socket_folder
from vllm_ascend_k3.deploy.network import LOOPBACK, Network
from vllm_ascend_k3.errors import CommandError
from vllm_ascend_k3.platforms import host

# These come with vLLM. `recipe render` imports this module, and works without it.
if TYPE_CHECKING:
    from httpx2 import Response
    from prometheus_client.samples import Sample

logger = logging.getLogger(__name__)

VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
START_TIMEOUT_S = 900
REQUEST_TIMEOUT_S = 600
STOP_TIMEOUT_S = 15
KEY_VARIABLE = "VLLM_API_KEY"

_PRIVATE = {
    "VLLM_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}
# A stray API key would lock clients out, and without bytecode every process compiles vLLM anew.
_NOT_INHERITED = (KEY_VARIABLE, "PYTHONDONTWRITEBYTECODE")
# The last line of a traceback, after the prefixes that vLLM gives its processes and errors.
_EXCEPTION = re.compile(r"^(\(.*?\) )?(ERROR .*?\] )?[\w.]+(Error|Exception): ")

Process = subprocess.Popen[bytes] | ForkedCommand


@dataclass(frozen=True)
class Server:
    url: str
    process: Process
    log_path: Path
    api_key: str | None = field(default=None, repr=False)

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def call(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        with self._request(path, body) as reply:
            return json.loads(reply.read())

    def text(self, path: str) -> str:
        with self._request(path) as reply:
            return reply.read().decode()

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the Prometheus samples that have this name and these labels."""
        if not (found := samples(self.text("/metrics"), name)):
            raise CommandError(f"{self.url} has no metric {name}")
        return float(sum(sample.value for sample in found if labels.items() <= sample.labels.items()))

    def stream(self, path: str, body: Mapping[str, Any]) -> Iterator[Any]:
        from httpx2 import EventSource

        with self._request(path, {**body, "stream": True}) as reply:
            for event in EventSource(reply, max_event_size=None):
                if event.data == "[DONE]":
                    return
                if "error" in (chunk := json.loads(event.data)):
                    raise self.failure(f"the request failed: {chunk['error']['message']}")
                yield chunk
        raise self.failure("the server broke off its reply")

    def wait_until_ready(self, on_wait: Callable[[], None] = lambda: None) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while time.monotonic() < deadline:
            if self.process.poll() is not None:
                raise self.failure("the server stopped while starting")
            with suppress(CommandError), self._request("/health", timeout=1):
                return
            on_wait()
            time.sleep(0.25)
        raise self.failure(f"the server was not ready after {START_TIMEOUT_S} s")

    def failure(self, what: str) -> CommandError:
        """An error that quotes the log's first exception, which the later ones follow from."""
        lines = self.log().splitlines()
        causes = (i for i, line in enumerate(lines) if _EXCEPTION.search(line))
        start = next(causes, max(len(lines) - 8, 0))
        excerpt = "".join(f"\n  {line}" for line in lines[start : start + 8])
        return CommandError(f"{what}. From its log, {self.log_path}:{excerpt}")

    @contextmanager
    def _request(
        self, path: str, body: Mapping[str, Any] | None = None, timeout: float = REQUEST_TIMEOUT_S
    ) -> Iterator["Response"]:
        import httpx2

        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        key = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        headers = {"Content-Type": "application/json"} | key
        # Plain HTTP on loopback: no proxy from the environment, and no certificates to load.
        client = httpx2.Client(headers=headers, timeout=timeout, trust_env=False, verify=False)
        try:
            with client, client.stream(method, self.url + path, content=content) as reply:
                if reply.is_server_error:  # The reply hides the cause.
                    raise self.failure(f"{path} answered {reply.status_code}")
                if not reply.is_success:
                    raise CommandError(f"{path} answered {reply.status_code}: {reply.read().decode()}")
                yield reply
        except httpx2.RequestError as error:
            raise self.failure(f"{path} did not answer ({error})") from error


def samples(metrics: str, name: str) -> list["Sample"]:
    """Those of one name in the text of `/metrics`."""
    from prometheus_client.parser import text_string_to_metric_families

    families = text_string_to_metric_families(metrics)
    return [sample for family in families for sample in family.samples if sample.name == name]


@contextmanager
def serve(
    model: Path, arguments: Sequence[str], environment: Mapping[str, str], *, forked: bool = False
) -> Iterator[Server]:
    """Start a server on a free port. Its log is deleted unless a `CommandError` ends the block.

    `forked` suits a caller that starts several servers on the host platform; see `forking`.
    """
    port = free_port()
    with launch(serve_command(model, port, arguments), port, environment, forked=forked) as server:
        yield server


def serve_command(model: Path, port: int, arguments: Sequence[str]) -> list[str]:
    return [*VLLM, "serve", str(model), "--host", LOOPBACK, "--port", str(port), *arguments]


@contextmanager
def launch(
    command: Sequence[str],
    port: int,
    environment: Mapping[str, str],
    *,
    forked: bool = False,
    network: Network | None = None,
) -> Iterator[Server]:
    """Start any program that will listen on `port`, inside `network` if given. Only `VLLM` can be forked."""
    url = f"http://{LOOPBACK}:{network.expose(port) if network else port}"
    inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    inherited.setdefault("VLLM_RPC_BASE_PATH", socket_folder())
    environment = {**inherited, **environment, **_PRIVATE}
    if environment.get(envs.PLATFORM) == "host":
        _warn_of_layers(environment.get(envs.LAYERS, ""))
    process: Process
    with tempfile.NamedTemporaryFile(prefix="vllm-ascend-k3-", suffix=".log", delete=False) as log:
        if forked:
            process = ForkedCommand(command[len(VLLM) :], environment, Path(log.name), network)
        else:
            process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # One group for all of vLLM's processes.
                preexec_fn=network.enter if network else None,
            )
    server = Server(url, process, Path(log.name), environment.get(KEY_VARIABLE))
    failed = False
    try:
        yield server
    except CommandError:
        failed = True
        raise
    finally:
        _stop(process)
        if not failed:
            server.log_path.unlink(missing_ok=True)


@cache
def _warn_of_layers(setting: str) -> None:
    """The server does so too, but in a log that nobody sees."""
    try:
        if warning := host.ignored_layers(setting):
            logger.warning(warning)
    except ValueError as error:
        raise CommandError(str(error)) from error


def free_port() -> int:
    with socket.socket() as sock:
        sock.bind((LOOPBACK, 0))
        return int(sock.getsockname()[1])


def _stop(process: Process) -> None:
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_TIMEOUT_S)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
