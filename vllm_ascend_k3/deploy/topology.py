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
from typing import Any

from vllm_ascend_k3.deploy import arguments, proxy
from vllm_ascend_k3.deploy.arguments import Kind
from vllm_ascend_k3.deploy.network import LOOPBACK, Network, private_network
from vllm_ascend_k3.deploy.server import KEY_VARIABLE, START_TIMEOUT_S, Server, launch, serve_command
from vllm_ascend_k3.errors import CommandError

STORE_BYTES = 512 << 20


@dataclass(frozen=True)
class Role:
    """One `vllm serve` of a deployment.

    Args:
        kind: "prefill", "decode" or "both". A server that does both shares nothing but the store.
        arguments: Further arguments for `vllm serve`.
        settings: The `kv_connector_extra_config` of our connectors.
        model: This server's checkpoint. By default it is the deployment's.
    """

    kind: Kind
    arguments: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    model: Path | None = None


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
            raise CommandError(f"{KEY_VARIABLE}: {proxy.KEY_RULE}")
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
        master_arguments = arguments.store_master_arguments(port, http_port)
        master = self.launch([sys.executable, "-m", "mooncake.cli", *master_arguments], http_port)
        master.wait_until_ready()
        shared = arguments.store_client_config(self.store_address, "tcp")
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

    def start_router(self, prefills: Sequence[Server], decodes: Sequence[Server]) -> Server:
        """With its proxy."""
        port, front_port, metrics_port = (self.network.port() for _ in range(3))
        prefill, decode = ([self._inner_urls[x.url] for x in servers] for servers in (prefills, decodes))
        urls: dict[Kind, list[str]] = {"prefill": prefill, "decode": decode}
        router = self.launch_router(arguments.router_arguments(port, LOOPBACK, metrics_port, urls), port)
        return self.start_proxy(router, proxy.config(LOOPBACK, front_port, port, self._api_key), front_port)

    def launch_router(self, flags: Sequence[str], port: int, **variables: str) -> Server:
        has_key = self._api_key or KEY_VARIABLE in variables
        command = [sys.executable, "-m", arguments.ROUTER_WITH_KEY if has_key else arguments.ROUTER, *flags]
        command += ["--worker-startup-check-interval", "1"]
        return self.launch(command, port, forked=False, **variables)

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
        port, flags = self.network.port(), list(role.arguments)
        if config := arguments.transfer_config(role.kind, role.settings, store=bool(self.store)):
            flags = ["--kv-transfer-config", json.dumps(config), *flags]
        if self._api_key:
            flags += ["--middleware", arguments.KEY_MIDDLEWARE]
        command = serve_command(role.model or self.model, port, flags)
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
    """Starts servers in a private network on this machine, and stops them when the `with` block ends.

    Args:
        model: The checkpoint's folder.
        roles: The servers to start.
        environment: Environment variables to add for every process.
        store: Whether to start a Mooncake store too.
        forked: Whether the servers are forked from a process that has imported vLLM, which is faster.
        on_wait: It is called repeatedly while the servers start.

    Yields:
        The deployment, once it is ready. Its `servers` maps each kind of role to a list of servers. If there
        are prefill and decode servers, its `router` stands in front of them. A server or router has
        `call(path, body)`, which sends a request and returns the JSON reply.
    """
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
