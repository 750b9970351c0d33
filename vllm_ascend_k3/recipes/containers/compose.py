"""A deployment as a file for Docker Compose, which runs on each node by itself."""

from collections.abc import Iterator, Sequence
from typing import Any

from vllm_ascend_k3.deploy.server import KEY_VARIABLE
from vllm_ascend_k3.recipes.containers import host, yaml_output
from vllm_ascend_k3.recipes.containers.container import (
    CHECK_FAILURES,
    CHECK_INTERVAL_S,
    CHECK_TIMEOUT_S,
    STOP_TIMEOUT_S,
    Container,
    by_node,
    groups,
)
from vllm_ascend_k3.recipes.containers.settings import Settings
from vllm_ascend_k3.recipes.containers.startup import KEY_FILE_MODE, KEY_SECRET, health_check, startup
from vllm_ascend_k3.recipes.placement import node_count
from vllm_ascend_k3.recipes.schema import Recipe


def render(recipe: Recipe, settings: Settings, comments: Sequence[str], node: int | None = None) -> str:
    """With several nodes each has a profile, unless the file is for one `node`."""
    containers = {name: x for name, x in _named(recipe) if node in (None, x.process.node)}
    has_profiles = node is None and node_count(recipe) > 1
    services = {}
    for name, container in containers.items():
        service = {"profiles": [f"node{container.process.node}"]} if has_profiles else {}
        services[name] = service | _service(recipe, settings, container) | _order(container, containers)
    project: dict[str, Any] = {"name": settings.name, "services": services}

    start = "On each node N, counting from 0: docker compose --profile nodeN up --detach"
    comments = [*comments, start if has_profiles else "On the node: docker compose up --detach"]
    if any(container.has_key for container in containers.values()):
        project["secrets"] = {KEY_SECRET: {"environment": KEY_VARIABLE}}
        comments.append(f"This file does not hold the API key. Export it as {KEY_VARIABLE} before that.")
    return yaml_output.dump(comments, [yaml_output.escaped(project)])


def _named(recipe: Recipe) -> Iterator[tuple[str, Container]]:
    for name, group in groups(recipe).items():
        nodes = by_node(group)
        for on_node in nodes:
            for number, container in enumerate(on_node):
                suffix = f"-node{container.process.node}" * (len(nodes) > 1)
                yield name + suffix + f"-{number}" * (len(on_node) > 1), container


def _service(recipe: Recipe, settings: Settings, container: Container) -> dict[str, Any]:
    start = startup([container], recipe.api_key)
    service: dict[str, Any] = {"image": settings.image_for(recipe.chip), "command": start.command}
    if start.environment:
        service["environment"] = start.environment
    if container.has_key:
        service["secrets"] = [{"source": KEY_SECRET, "mode": KEY_FILE_MODE}]
    service |= {
        "network_mode": "host",
        "init": True,
        "restart": "unless-stopped",
        "stop_grace_period": f"{STOP_TIMEOUT_S}s",
    }
    if container.needs_driver:
        service |= {
            "privileged": True,  # As in vllm-ascend's guide to K3.
            "shm_size": f"{host.SHARED_MEMORY_GIB}g",
            "devices": host.devices(recipe),
            "volumes": list(map(_volume, host.mounts(recipe, settings.mount))),
        }
    else:
        service |= {"cap_drop": ["NET_RAW"], "security_opt": ["no-new-privileges:true"]}
    if container.health:
        service["healthcheck"] = {
            "test": ["CMD", *health_check([container])],
            "interval": f"{CHECK_INTERVAL_S}s",
            "timeout": f"{CHECK_TIMEOUT_S}s",
            "retries": CHECK_FAILURES,
            "start_period": f"{container.start_timeout_s}s",
        }
    return service


def _volume(mount: host.Mount) -> dict[str, Any]:
    # By default Docker makes a folder in place of a missing path, even for a file of the driver.
    paths = {"type": "bind", "source": mount.path, "target": mount.path}
    return paths | {"read_only": not mount.is_cache, "bind": {"create_host_path": mount.is_cache}}


def _order(container: Container, containers: dict[str, Container]) -> dict[str, Any]:
    """`up` waits for the health of nothing that needs another node, which may not have been started yet."""
    conditions = {}
    for name, other in containers.items():
        roles = container.process.role, other.process.role
        if other.process.node != container.process.node:
            continue
        if other.health in container.waits_for:
            conditions[name] = {"condition": "service_started" if other.waits_for else "service_healthy"}
        elif roles == ("proxy", "router") or (roles[0] == "router" and other.npus):
            conditions[name] = {"condition": "service_started"}
    return {"depends_on": conditions} if conditions else {}
