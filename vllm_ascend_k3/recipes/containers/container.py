"""Each process of a deployment with its name, what it waits for, and how its health is checked."""

from dataclasses import dataclass
from itertools import groupby, islice
from typing import NamedTuple

from vllm_ascend_k3.deploy.arguments import LOADING_TIMEOUT_S
from vllm_ascend_k3.deploy.network import LOOPBACK
from vllm_ascend_k3.deploy.server import KEY_VARIABLE
from vllm_ascend_k3.recipes.commands import Process, processes
from vllm_ascend_k3.recipes.placement import place
from vllm_ascend_k3.recipes.schema import Recipe

# A server that is busy with a long prompt answers late, and a restart reads all weights again.
CHECK_INTERVAL_S, CHECK_TIMEOUT_S, CHECK_FAILURES = 10, 10, 30
STOP_TIMEOUT_S = 60
# With one of these, a server's port does not speak plain HTTP.
_NOT_HTTP = {"--ssl-certfile", "--ssl-keyfile", "--grpc"}
# Where a server's first node awaits the others. With both, it opens the first one first.
_RENDEZVOUS = ("--data-parallel-rpc-port", "--master-port")


class Endpoint(NamedTuple):
    host: str
    port: int
    path: str | None = None  # Without one, it only has to take a connection.


@dataclass(frozen=True)
class Container:
    process: Process
    npus: int = 0  # That are its own.
    waits_for: tuple[Endpoint, ...] = ()
    has_key: bool = False
    shares_npus: bool = False  # It opens those of its node's servers.

    @property
    def needs_driver(self) -> bool:
        return self.npus > 0 or self.shares_npus

    @property
    def health(self) -> Endpoint | None:
        """Headless engines have no port. Their process ends when one of them dies."""
        process = self.process
        if process.port is None or "--uds" in process.command:
            return None
        if process.role == "router":  # With a key, it answers nothing without it.
            return Endpoint(LOOPBACK, process.port)
        if process.role == "proxy":
            return Endpoint(process.address, process.port, "/readiness")
        is_http = self.npus and _NOT_HTTP.isdisjoint(process.command)
        return Endpoint(process.address, process.port, "/health" if is_http else None)

    @property
    def start_timeout_s(self) -> int:
        """Longer than vLLM's own, so that its error is the one that is seen."""
        own = self.process.environment.get("VLLM_ENGINE_READY_TIMEOUT_S", "")
        return max(int(own[:8]) if own.isdecimal() else 0, LOADING_TIMEOUT_S) + 3600


def groups(recipe: Recipe) -> dict[str, list[Container]]:
    """By name, in the order in which they start. Only a server has several, of which the first leads."""
    everything = processes(recipe)
    stores = [process for process in everything if process.role == "store"]
    master, lenders = stores[:1], stores[1:]  # The latter give their nodes' memory to MemCache.
    found = {"store": [Container(master[0])]} if master else {}
    for process in lenders:
        found[f"store-node{process.node}"] = [Container(process, 0, _ports(master), shares_npus=True)]

    engines = (process for process in everything if process.role in recipe.roles)
    for server in place(recipe):
        name: str = "server" if server.kind == "both" else server.kind
        name += f"-{server.number}" * (recipe.roles[server.kind].count > 1)
        members, nodes = list(islice(engines, len(server.shares))), {share.node for share in server.shares}
        store = _ports(master + [x for x in lenders if x.node in nodes]) if members[0].files else ()
        found[name] = []
        for process, share in zip(members, server.shares, strict=True):
            awaited = store if process is members[0] else (*store, _rendezvous(members[0]))
            found[name].append(
                Container(process, len(share.npus), awaited, KEY_VARIABLE in process.environment)
            )

    # The router waits for the servers by itself, and until then nginx answers 502.
    for process in everything:
        if name := {"router": "router", "proxy": "nginx"}.get(process.role, ""):
            found[name] = [Container(process, has_key=bool(recipe.api_key))]
    return found


def by_node(group: list[Container]) -> list[list[Container]]:
    return [list(containers) for _, containers in groupby(group, lambda x: x.process.node)]


def _ports(services: list[Process]) -> tuple[Endpoint, ...]:
    return tuple(Endpoint(process.address, process.port) for process in services if process.port)


def _rendezvous(leader: Process) -> Endpoint:
    flag = next(flag for flag in _RENDEZVOUS if flag in leader.command)
    return Endpoint(leader.address, int(leader.command[leader.command.index(flag) + 1]))
