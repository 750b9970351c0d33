"""Running all of a recipe's commands on this machine."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vllm_ascend_k3.deploy import proxy
from vllm_ascend_k3.deploy.server import VLLM, Server, free_port, launch
from vllm_ascend_k3.deploy.topology import Deployment, deployed
from vllm_ascend_k3.recipes.commands import Process, processes
from vllm_ascend_k3.recipes.schema import Recipe


@dataclass(frozen=True)
class Running:
    front: Server  # What clients call.
    servers: dict[str, list[Server]]  # By role, each API.
    router: Server | None = None  # At its own port, behind the front.


@contextmanager
def running(recipe: Recipe, environment: Mapping[str, str]) -> Iterator[Running]:
    """Every address must be loopback. Mooncake and the router get a network that has nothing else."""
    with ExitStack() as stack:
        start: Callable[..., Server]
        if recipe.uses_mooncake or recipe.has_router:
            site = stack.enter_context(
                deployed(Path(recipe.model.path), [], environment, store=bool(recipe.store))
            )
            start, next_port = site.launch, site.network.port
        else:
            start, next_port = partial(_start, stack, environment), free_port

        servers: dict[str, list[Server]] = {kind: [] for kind in recipe.roles}
        headless: list[Server] = []
        rendered = processes(recipe, next_port)
        if is_routed := rendered[-1].role == "proxy":
            proxy.program()  # Raises before the servers have taken their time.
        for process in rendered:
            if process.role in servers:
                command, forked = [*VLLM, *process.command[1:]], recipe.chip == "host"
                server = start(command, process.port or next_port(), forked=forked, **process.environment)
                (servers[process.role] if process.port else headless).append(server)
        for started in servers.values():
            for front in started:
                front.wait_until_ready(partial(_require_alive, headless))
        router = None
        if is_routed:
            router, front = _start_entry(site, *rendered[-2:])
        yield Running(front, servers, router)


def _start_entry(site: Deployment, router: Process, front: Process) -> tuple[Server, Server]:
    assert router.port and front.port
    flags = router.command[router.command.index("--host") :]
    started = site.launch_router(flags, router.port, **router.environment)
    return started, site.start_proxy(started, front.files[proxy.CONFIG_FILE], front.port)


def _start(
    stack: ExitStack, shared: Mapping[str, str], command: list[str], port: int, *, forked: bool, **own: str
) -> Server:
    return stack.enter_context(launch(command, port, {**shared, **own}, forked=forked))


def _require_alive(headless: list[Server]) -> None:
    """The API server would wait for them for ever."""
    for engines in headless:
        if engines.process.poll() is not None:
            raise engines.failure("a node's engines or stages stopped while starting")
