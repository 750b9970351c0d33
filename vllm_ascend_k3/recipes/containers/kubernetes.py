"""A deployment as Kubernetes objects.

Its commands name the nodes' addresses, and decode reads from no others. So each pod is tied to its nodes,
by a label that holds the address.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from ipaddress import IPv4Address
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
from vllm_ascend_k3.recipes.containers.startup import (
    KEY_FILE,
    KEY_FILE_MODE,
    KEY_SECRET,
    health_check,
    startup,
)
from vllm_ascend_k3.recipes.placement import addresses
from vllm_ascend_k3.recipes.schema import Recipe, RecipeError

ADDRESS_LABEL = "vllm-ascend-k3/address"

Object = dict[str, Any]
Pod = list[Container]


def render(recipe: Recipe, settings: Settings, comments: Sequence[str]) -> str:
    found = {name: by_node(list(map(_renumbered, group))) for name, group in groups(recipe).items()}
    _check_requests(recipe, list(found.values()))
    builder = _Builder(recipe, settings)
    objects = [builder.workload(name, pods) for name, pods in found.items()]

    comments = [*comments, "Label the nodes first, each with its address:"]
    comments += [f"  kubectl label node NODE{n} {ADDRESS_LABEL}={x}" for n, x in enumerate(addresses(recipe))]
    if recipe.api_key:
        create = f"kubectl create secret generic {builder.secret} --from-file={KEY_SECRET}=/dev/stdin"
        comments += ["This file does not hold the API key. Store it first:"]
        comments += [f'  printf %s "${KEY_VARIABLE}" | {create}']
    return yaml_output.dump(comments, [*objects, *builder.service()])


def _renumbered(container: Container) -> Container:
    """The device plugin chooses a pod's NPUs, and inside they count from 0."""
    if not container.npus:
        return container
    visible = {"ASCEND_RT_VISIBLE_DEVICES": ",".join(map(str, range(container.npus)))}
    process = replace(container.process, environment=container.process.environment | visible)
    return replace(container, process=process)


def _check_requests(recipe: Recipe, workloads: list[list[Pod]]) -> None:
    """All workers of a LeaderWorkerSet have the same containers, and ask for as many NPUs as the largest."""
    requested: Counter[int] = Counter()
    is_uneven = False
    for leader, *workers in workloads:
        requested[leader[0].process.node] += _npus(leader)
        requested.update({pod[0].process.node: max(map(_npus, workers)) for pod in workers})
        is_uneven |= len(set(map(len, workers))) > 1
    if is_uneven or max(requested.values()) > recipe.npus_per_node:
        problem = "a server fills only a part of its last node, and a LeaderWorkerSet's workers are all alike"
        raise RecipeError("roles", f"{problem}; choose a dp that fills whole nodes")


def _npus(pod: Pod) -> int:
    return sum(container.npus for container in pod)


@dataclass(frozen=True)
class _Builder:
    recipe: Recipe
    settings: Settings

    @property
    def secret(self) -> str:
        return f"{self.settings.name}-{KEY_SECRET}"

    def workload(self, name: str, pods: list[Pod]) -> Object:
        leader, *workers = pods
        metadata = {"name": f"{self.settings.name}-{name}", "labels": self._labels(name)}
        if not workers:
            spec = {
                "replicas": 1,
                "strategy": {"type": "Recreate"},  # The new pod needs the old one's ports and NPUs.
                "progressDeadlineSeconds": leader[0].start_timeout_s,
                "selector": {"matchLabels": self._labels(name)},
                "template": self._pod(name, [leader]),
            }
            return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}
        spec = {
            "replicas": 1,
            "startupPolicy": "LeaderCreated",  # The leader is not ready until its workers are.
            "leaderWorkerTemplate": {
                "size": len(pods),
                "restartPolicy": "RecreateGroupOnPodRestart",
                "leaderTemplate": self._pod(name, [leader]),
                "workerTemplate": self._pod(name, workers),
            },
        }
        version = "leaderworkerset.x-k8s.io/v1"
        return {"apiVersion": version, "kind": "LeaderWorkerSet", "metadata": metadata, "spec": spec}

    def service(self) -> Iterator[Object]:
        """For the port that clients call. A selector would pick the node's main address instead."""
        address, name = addresses(self.recipe)[0], self.settings.name
        if IPv4Address(address).is_loopback:
            return
        ports, labels = [{"name": "http", "port": self.recipe.cluster.port}], self._labels("entry")
        metadata = {"name": name, "labels": labels}
        yield {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": ports}}
        owner = {
            "kubernetes.io/service-name": name,
            "endpointslice.kubernetes.io/managed-by": "vllm-ascend-k3",
        }
        yield {
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": name, "labels": labels | owner},
            "addressType": "IPv4",
            "ports": ports,
            "endpoints": [{"addresses": [address]}],
        }

    def _labels(self, component: str) -> dict[str, str]:
        labels = {"name": "vllm-ascend-k3", "instance": self.settings.name, "component": component}
        return {f"app.kubernetes.io/{key}": value for key, value in labels.items()}

    def _pod(self, name: str, pods: list[Pod]) -> Object:
        """One template for all of them."""
        nodes = {"key": ADDRESS_LABEL, "operator": "In", "values": [pod[0].process.address for pod in pods]}
        required = "requiredDuringSchedulingIgnoredDuringExecution"
        affinity: Object = {
            "nodeAffinity": {required: {"nodeSelectorTerms": [{"matchExpressions": [nodes]}]}}
        }
        if len(pods) > 1:
            apart = {"labelSelector": {"matchLabels": self._labels(name)}, "topologyKey": ADDRESS_LABEL}
            affinity["podAntiAffinity"] = {required: [apart]}
        alike = list(zip(*pods, strict=True))
        names = [name] if len(alike) == 1 else [f"{name}-{number}" for number in range(len(alike))]
        spec = {
            "affinity": affinity,
            "hostNetwork": True,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,  # A service named vllm would set VLLM_PORT.
            "terminationGracePeriodSeconds": STOP_TIMEOUT_S,
            "containers": list(map(self._container, names, alike)),
        }
        if volumes := [volume for volume, _ in self._volumes(pods[0][0])]:
            spec["volumes"] = volumes
        return {"metadata": {"labels": self._labels(name)}, "spec": spec}

    def _container(self, name: str, containers: Sequence[Container]) -> Object:
        start, first = startup(containers, self.recipe.api_key), containers[0]
        # `command` would replace the image's entry point.
        container: Object = {"name": name, "image": self.settings.image_for(self.recipe.chip)}
        container["args"] = yaml_output.escaped(start.command)
        if start.environment:
            variables = yaml_output.escaped(start.environment)
            container["env"] = [{"name": key, "value": value} for key, value in variables.items()]
        if npus := max(x.npus for x in containers):
            resource = self.settings.npu_resource or host.NPU_RESOURCES[self.recipe.chip]
            container["resources"] = {"requests": {resource: npus}, "limits": {resource: npus}}
        elif first.shares_npus:  # The device plugin gives an NPU to only one container.
            container["securityContext"] = {"privileged": True}
        else:
            limits = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["NET_RAW"]}}
            container["securityContext"] = limits
        if mounts := [{"name": volume["name"], **mount} for volume, mount in self._volumes(first)]:
            container["volumeMounts"] = mounts
        return container | _probes(containers)

    def _volumes(self, container: Container) -> Iterator[tuple[Object, Object]]:
        """Each with its mount."""
        if container.has_key:
            secret = {"secretName": self.secret, "defaultMode": KEY_FILE_MODE}
            mount = {"mountPath": KEY_FILE, "subPath": KEY_SECRET, "readOnly": True}
            yield {"name": KEY_SECRET, "secret": secret}, mount
        if container.needs_driver:
            memory = {"medium": "Memory", "sizeLimit": f"{host.SHARED_MEMORY_GIB}Gi"}
            yield {"name": "shm", "emptyDir": memory}, {"mountPath": "/dev/shm"}
            for number, each in enumerate(host.mounts(self.recipe, self.settings.mount)):
                volume = {"name": f"host-{number}", "hostPath": {"path": each.path, "type": each.kind}}
                yield volume, {"mountPath": each.path, "readOnly": not each.is_cache}


def _probes(containers: Sequence[Container]) -> Object:
    first = containers[0]
    if (health := first.health) is None:
        return {}
    where = {"host": health.host, "port": health.port}
    connects: Object = {"tcpSocket": where}
    ready = {"httpGet": where | {"path": health.path}} if health.path else connects
    if len(containers) > 1:
        ready = {"exec": {"command": yaml_output.escaped(health_check(containers))}}
    # nginx is ready only if the servers are, and restarting it would not help them.
    alive = ready if first.npus else connects
    timing = {"periodSeconds": CHECK_INTERVAL_S, "timeoutSeconds": CHECK_TIMEOUT_S}
    return {
        "startupProbe": alive | timing | {"failureThreshold": first.start_timeout_s // CHECK_INTERVAL_S},
        "livenessProbe": alive | timing | {"failureThreshold": CHECK_FAILURES},
        "readinessProbe": ready | timing,
    }
