"""Which NPUs of which node each server takes."""

from dataclasses import dataclass
from ipaddress import IPv4Address

from vllm_ascend_k3.deploy.arguments import Kind
from vllm_ascend_k3.deploy.network import LOOPBACK
from vllm_ascend_k3.recipes.schema import Recipe, RecipeError, Role

MAX_NODES = 254
# Reserved for documentation, so that a command that is pasted as it is reaches nobody.
_EXAMPLE_NETWORK = IPv4Address("192.0.2.0")


@dataclass(frozen=True)
class Share:
    """What one `vllm serve` runs: some of a server's engines, or some stages of its only engine."""

    node: int
    npus: range
    engines: range
    stages: range


@dataclass(frozen=True)
class Placed:
    kind: Kind
    number: int  # among the servers of its kind
    shares: list[Share]  # The first has the API. With `external_lb`, each has one.


def place(recipe: Recipe) -> list[Placed]:
    """In order. Small servers share a node, and one that needs several starts on an empty one."""
    room, node, used = recipe.npus_per_node, 0, 0
    servers = []
    for kind, role in recipe.roles.items():
        parts = _parts(role, room, f"roles.{kind}")
        for number in range(role.count):
            shares = []
            for engines, stages in parts:
                npus = len(engines) * len(stages) * role.tp
                if used + npus > room or (used and len(stages) < role.pp):
                    node, used = node + 1, 0
                if node >= MAX_NODES:
                    raise RecipeError(f"roles.{kind}", f"the limit is {MAX_NODES} nodes")
                shares.append(Share(node, range(used, used := used + npus), engines, stages))
            servers.append(Placed(kind, number, shares))
    return servers


def _parts(role: Role, room: int, where: str) -> list[tuple[range, range]]:
    """The engines and the stages of each of a server's commands."""
    if role.tp > room:
        raise RecipeError(f"{where}.tp", f"{role.tp} is more than a node's {room} NPUs; raise dp or pp")
    if (engine := role.pp * role.tp) <= room:
        step = 1 if role.external_lb else room // engine
        return [(range(at, min(at + step, role.dp)), range(role.pp)) for at in range(0, role.dp, step)]
    if role.dp > 1:
        problem = f"an engine of {engine} NPUs spans nodes, and a server can have only one such; raise count"
        raise RecipeError(f"{where}.dp", problem)
    # vLLM gives each node of an engine the same number of ranks.
    step = max(stages for stages in range(1, room // role.tp + 1) if role.pp % stages == 0)
    return [(range(1), range(at, at + step)) for at in range(0, role.pp, step)]


def node_count(recipe: Recipe) -> int:
    return place(recipe)[-1].shares[-1].node + 1


def addresses(recipe: Recipe) -> list[str]:
    """The cluster's, or else loopback for a single node and examples for more."""
    given, needed = recipe.cluster.addresses, node_count(recipe)
    if not given:
        return [LOOPBACK] if needed == 1 else [str(_EXAMPLE_NETWORK + 1 + node) for node in range(needed)]
    if len(given) != needed:
        raise RecipeError("cluster.addresses", f"the roles take {needed} nodes; got {len(given)} addresses")
    if twice := [address for address in given if given.count(address) > 1 and not address.is_loopback]:
        raise RecipeError("cluster.addresses", f"{twice[0]} is given twice")
    return list(map(str, given))
