"""Prefill and decode servers, a store and a router on this machine, in a network of their own."""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from vllm_ascend_k3.deploy import proxy
from vllm_ascend_k3.deploy.network import LOOPBACK, Network, private_network
from vllm_ascend_k3.deploy.server import KEY_VARIABLE, START_TIMEOUT_S, Server, launch, serve_command
from vllm_ascend_k3.errors import CommandError
from vllm_ascend_k3.kv_transfer import CONNECTOR, STORE_CONNECTOR

STORE_BYTES = 512 << 20
LOADING_TIMEOUT_S = 4 * 3600
# By default the router cuts a reply off after 30 minutes, even a stream, and waits ten for its servers.
ROUTER_TIMEOUTS = (
    "--request-timeout-secs",
    str(proxy.REPLY_TIMEOUT_S),
    "--worker-startup-timeout-secs",
    str(LOADING_TIMEOUT_S),
)
ROUTER, ROUTER_WITH_KEY = "vllm_router.launch_router", "vllm_ascend_k3.deploy.router_with_key"
KEY_MIDDLEWARE = "vllm_ascend_k3.deploy.authentication.RequireKey"
KEY_RULE = "an API key is one text of up to 1,024 letters, digits and characters of ._~+/=-"

Kind = Literal["prefill", "decode", "both"]
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer", "both": "kv_both"}


@dataclass(frozen=True)
class Role:
    """One `vllm serve`. A server that does both shares nothing but the store."""

    kind: Kind
    arguments: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)  # Our connectors' extra config.
    model: Path | None = None  # By default the deployment's.


def transfer_config(kind: Kind, settings: Mapping[str, Any], *, store: bool) -> dict[str, Any] | None:
    """The value of `--kv-transfer-config`. Decode has no use for the store: prefill gives it everything."""
    uses = {CONNECTOR: kind != "both", STORE_CONNECTOR: store and kind != "decode"}
    connectors = [
        {"kv_connector": name, "kv_role": _KV_ROLES[kind], "kv_connector_extra_config": dict(settings)}
        for name, used in uses.items()
        if used
    ]
    if len(connectors) < 2:
        return connectors[0] if connectors else None
    return {
        "kv_connector": "MultiConnector",
        "kv_role": _KV_ROLES[kind],
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"connectors": connectors},
    }


def router_arguments(prefill_urls: Sequence[str], decode_urls: Sequence[str]) -> list[str]:
    """For `vllm-router`. Its NIXL mode knows no transport: it passes prefill's answer on to decode."""
    arguments = ["--vllm-pd-disaggregation", "--kv-connector", "nixl"]
    for flag, urls in (("--prefill", prefill_urls), ("--decode", decode_urls)):
        arguments += [word for url in urls for word in (flag, url)]
    return arguments


class Deployment:
    """Each method starts processes, which may be added at any time and stop with the deployment."""

    def __init__(
        self, model: Path, environment: Mapping[str, str], network: Network, stack: ExitStack, forked: bool
    ) -> None:
        self.model, self.network = model, network
        self.servers: dict[Kind, list[Server]] = {"prefill": [], "decode": [], "both": []}
        self.store: list[Server] = []  # The master, and the process that holds the entries.
        self.store_address: str | None = None
        self.router: Server | None = None  # What clients call.
        self._api_key = environment.get(KEY_VARIABLE)
        if self._api_key and not re.fullmatch(proxy.KEY_PATTERN, self._api_key):
            raise CommandError(f"{KEY_VARIABLE}: {KEY_RULE}")
        self._environment = {**environment, "no_proxy": LOOPBACK, "NO_PROXY": LOOPBACK}
        self._stack, self._forked = stack, forked
        self._inner_urls: dict[str, str] = {}
        self._stoppers: dict[str, Callable[[], None]] = {}

    def start_servers(self, *roles: Role, on_wait: Callable[[], None] = lambda: None) -> list[Server]:
        servers = [self._start_server(role) for role in roles]
        for server in servers:
            server.wait_until_ready(on_wait)
        return servers

    def start_store(self) -> None:
        """For the servers that start after it."""
        port, http_port, owner_port = (self.network.port() for _ in range(3))
        self.store_address = f"{LOOPBACK}:{port}"
        master = self.launch(
            [sys.executable, "-m", "mooncake.cli", f"--rpc_port={port}", f"--metrics_port={http_port}"],
            http_port,
        )
        master.wait_until_ready()
        shared = {
            "master_server_address": self.store_address,
            "metadata_server": "P2PHANDSHAKE",
            "protocol": "tcp",
        }
        flags = shared | {"host": LOOPBACK, "port": owner_port, "global_segment_size": STORE_BYTES}
        command = [sys.executable, "-m", "mooncake.cli_client", *(f"--{k}={v}" for k, v in flags.items())]
        owner = self.launch(command, owner_port, MC_FORCE_TCP="1")
        self.store = [master, owner]
        deadline = time.monotonic() + START_TIMEOUT_S
        while not master.text("/get_all_segments").strip():
            if owner.process.poll() is not None or time.monotonic() > deadline:
                raise owner.failure("the store got no memory")
            time.sleep(0.1)

        client = shared | {"mode": "standalone-store", "global_segment_size": 0, "local_buffer_size": "16MB"}
        path = Path(self._stack.enter_context(tempfile.TemporaryDirectory()), "mooncake.json")
        path.write_text(json.dumps(client))
        self._environment["MOONCAKE_CONFIG_PATH"] = str(path)

    def start_router(
        self, prefills: Sequence[Server], decodes: Sequence[Server], arguments: Sequence[str] = ()
    ) -> Server:
        """With its proxy."""
        port, front_port = self.network.port(), self.network.port()
        module = ROUTER_WITH_KEY if self._api_key else ROUTER
        command = [sys.executable, "-m", module, "--host", LOOPBACK, "--port", str(port)]
        command += ["--prometheus-host", LOOPBACK, "--prometheus-port", str(self.network.port())]
        command += ["--policy", "round_robin", "--worker-startup-check-interval", "1", *ROUTER_TIMEOUTS]
        urls = ([self._inner_urls[server.url] for server in servers] for servers in (prefills, decodes))
        router = self.launch([*command, *router_arguments(*urls), *arguments], port)
        return self.start_proxy(router, proxy.config(LOOPBACK, front_port, port, self._api_key), front_port)

    def start_proxy(self, router: Server, config: str, port: int) -> Server:
        """Returns the router under the proxy's URL. `stop` then ends both."""
        router.wait_until_ready()
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / proxy.CONFIG_FILE).write_text(config)
        front = self.launch(proxy.local_command(folder), port)
        front.wait_until_ready()
        both = ExitStack()
        for server in (router, front):
            both.callback(self._stoppers.pop(server.url))
        self._stoppers[front.url] = both.close
        return replace(router, url=front.url)

    def _start_server(self, role: Role) -> Server:
        port, arguments = self.network.port(), list(role.arguments)
        if config := transfer_config(role.kind, role.settings, store=bool(self.store)):
            arguments = ["--kv-transfer-config", json.dumps(config), *arguments]
        if self._api_key:
            arguments += ["--middleware", KEY_MIDDLEWARE]
        command = serve_command(role.model or self.model, port, arguments)
        bootstrap = str(self.network.port())
        server = self.launch(command, port, forked=self._forked, VLLM_MOONCAKE_BOOTSTRAP_PORT=bootstrap)
        self._inner_urls[server.url] = f"http://{LOOPBACK}:{port}"
        self.servers[role.kind].append(server)
        return server

    def launch(self, command: Sequence[str], port: int, *, forked: bool = False, **variables: str) -> Server:
        started = launch(command, port, self._environment | variables, forked=forked, network=self.network)
        own = self._stack.enter_context(ExitStack())
        server = own.enter_context(started)
        self._stoppers[server.url] = own.close
        return server

    def stop(self, server: Server) -> None:
        """Before the others."""
        self._stoppers.pop(server.url)()


@contextmanager
def deployed(
    model: Path,
    roles: Sequence[Role],
    environment: Mapping[str, str],
    *,
    store: bool = False,
    forked: bool = True,
    on_wait: Callable[[], None] = lambda: None,
) -> Iterator[Deployment]:
    """All of `roles` up and ready, behind nginx and a router if they include prefill and decode servers."""
    check_installed()
    if {"prefill", "decode"} <= {role.kind for role in roles}:
        proxy.program()  # Raises before the servers have taken their time.
    with private_network() as network, ExitStack() as stack:
        deployment = Deployment(model, environment, network, stack, forked)
        if store:
            deployment.start_store()
        deployment.start_servers(*roles, on_wait=on_wait)
        prefills, decodes = deployment.servers["prefill"], deployment.servers["decode"]
        if prefills and decodes:
            deployment.router = deployment.start_router(prefills, decodes)
        yield deployment


def check_installed() -> None:
    if missing := [name for name in ("vllm", "mooncake", "vllm_router") if find_spec(name) is None]:
        raise CommandError(
            f"{' and '.join(missing)} cannot be found: install this package with its [cpu] extra"
        )
    # In a process of its own, since the library starts threads.
    check = subprocess.run([sys.executable, "-c", "import mooncake.engine"], capture_output=True, text=True)
    if check.returncode:
        cause = check.stderr.strip().rpartition("\n")[2]
        raise CommandError(
            f"Mooncake does not load ({cause}). It needs Debian's libibverbs1, libnuma1 and libcurl4, "
            "or their like; in a checkout, `make mooncake` gets them"
        )
