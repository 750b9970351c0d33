"""Which NPUs of which node each server takes."""

from dataclasses import dataclass
from ipaddress import IPv4Address

from vllm_ascend_k3.deploy.arguments import Kind
from vllm_ascend_k3.deploy.network import LOOPBACK
from vllm_ascend_k3.recipes.schema import Recipe, RecipeError

MAX_NODES = 254
# Reserved for documentation, so that a command that is pasted as it is reaches nobody.
_EXAMPLE_NETWORK = IPv4Address("192.0.2.0")


@dataclass(frozen=True)
class Share:
    """A server's engines on one node."""

    node: int
    npus: range
    engines: range


@dataclass(frozen=True)
class Placed:
    kind: Kind
    number: int  # among the servers of its kind
    shares: list[Share]  # The first has the API.


def place(recipe: Recipe) -> list[Placed]:
    """In order. Small servers share a node, and one that needs several starts on an empty one."""
    room, node, used = recipe.npus_per_node, 0, 0
    servers = []
    for kind, role in recipe.roles.items():
        if role.tp > room:
            raise RecipeError(f"roles.{kind}.tp", f"{role.tp} is more than a node's {room} NPUs; raise dp")
        for number in range(role.count):
            shares = []
            for first in range(0, role.dp, room // role.tp):
                engines = range(first, min(first + room // role.tp, role.dp))
                if used + len(engines) * role.tp > room:
                    node, used = node + 1, 0
                if node >= MAX_NODES:
                    raise RecipeError(f"roles.{kind}", f"the limit is {MAX_NODES} nodes")
                shares.append(Share(node, range(used, used := used + len(engines) * role.tp), engines))
            servers.append(Placed(kind, number, shares))
    return servers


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
