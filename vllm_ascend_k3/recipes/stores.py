"""What a store needs: its own processes, and a file for each server that uses it."""

import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

from vllm_ascend_k3.deploy import arguments
from vllm_ascend_k3.recipes.placement import Share, addresses, place
from vllm_ascend_k3.recipes.schema import Recipe, RecipeError, Store

MOONCAKE_FILE = "k3-mooncake.json"  # The commands replace it, and a user may well have a mooncake.json.

META_SERVICE = ("python3", "-c", "from memcache_hybrid import MetaService; MetaService.main()")
LOCAL_SERVICE = ("python3", "-m", "vllm_ascend_k3.deploy.memcache_service")
# The most ranks that may join MemCache, and the most that one may give. Both are from vllm-ascend's guide.
WORLD_SIZE, MAX_GIB = 256, 1024
# On A5 a rank's MemCache listens here, plus its number on the node. Mooncake's ports lie below.
FIRST_RANK_PORT = 35000


class Config(NamedTuple):
    """A file, and the variable that names it."""

    variable: str
    file: str
    text: str


class Service(NamedTuple):
    name: str
    node: int
    port: int | None
    command: list[str]
    config: Config | None = None


class Mooncake:
    """Each rank gives its share of the node's memory."""

    def __init__(self, recipe: Recipe, store: Store, next_port: Callable[[], int]) -> None:
        self.address, self.gib = addresses(recipe)[0], store.gib_per_npu
        self.port, self.metrics_port = next_port(), next_port()

    def services(self) -> Iterator[Service]:
        flags = arguments.store_master_arguments(self.port, self.metrics_port)
        yield Service("the store's master", 0, self.port, ["mooncake_master", *flags])

    def client(self, share: Share) -> Config:
        client = arguments.store_client_config(f"{self.address}:{self.port}", "ascend")
        client["global_segment_size"] = f"{self.gib}GB"
        return Config("MOONCAKE_CONFIG_PATH", MOONCAKE_FILE, json.dumps(client))


class MemCache:
    """On A5 each rank gives its share. On A3 vllm-ascend wants that done by one process for the node."""

    def __init__(self, recipe: Recipe, store: Store, next_port: Callable[[], int]) -> None:
        self.addresses, self.gib, self.is_standalone = (
            addresses(recipe),
            store.gib_per_npu,
            recipe.chip == "a3",
        )
        self.port, self.config_port, self.metrics_port = next_port(), next_port(), next_port()
        self.ready_port = next_port() if self.is_standalone else None
        self.npus: dict[int, int] = {}  # That use the store, by node.
        for share in (
            share for server in place(recipe) if server.kind != "decode" for share in server.shares
        ):
            self.npus[share.node] = self.npus.get(share.node, 0) + len(share.npus)
        if self.gib > (most := MAX_GIB // (max(self.npus.values()) if self.is_standalone else 1)):
            raise RecipeError("store.gib_per_npu", f"with MemCache it can be up to {most}; got {self.gib}")

    def services(self) -> Iterator[Service]:
        settings = {
            "meta_service.config_store_url": f"tcp://{self.addresses[0]}:{self.config_port}",
            "meta_service.metrics_url": f"http://{self.addresses[0]}:{self.metrics_port}",
        }
        config = Config("MMC_META_CONFIG_PATH", "k3-mmc-meta.conf", self._text(settings))
        yield Service("the store's MetaService", 0, self.port, list(META_SERVICE), config)
        for node, npus in self.npus.items() if self.is_standalone else ():
            config = self._local("k3-mmc-standalone.conf", self.gib * npus, protocol="device_sdma")
            command = [*LOCAL_SERVICE, self.addresses[node], str(self.ready_port)]
            yield Service(f"the store's memory on node {node}", node, self.ready_port, command, config)

    def client(self, share: Share) -> Config:
        if self.is_standalone:
            return self._local("k3-mmc-local.conf", 0, protocol="device_sdma")
        first = share.npus.start  # Servers on one node may share their working folder.
        url = f"tcp://{self.addresses[share.node]}:{FIRST_RANK_PORT + first}"
        return self._local(f"k3-mmc-local-{first}.conf", self.gib, protocol="device_urma", hcom_url=url)

    def _local(self, file: str, gib: int, **transport: str) -> Config:
        settings = transport | {
            "config_store_url": f"tcp://{self.addresses[0]}:{self.config_port}",
            "world_size": str(max(WORLD_SIZE, sum(self.npus.values()) + len(self.npus))),
            "dram.size": f"{gib}GB",
            "max.dram.size": f"{MAX_GIB}GB",
        }
        text = self._text({f"local_service.{name}": value for name, value in settings.items()})
        return Config("MMC_LOCAL_CONFIG_PATH", file, text)

    def _text(self, settings: dict[str, str]) -> str:
        settings = {"meta_service_url": f"tcp://{self.addresses[0]}:{self.port}"} | settings
        return "\n".join(f"ock.mmc.{name} = {value}" for name, value in settings.items())


def store_of(recipe: Recipe, next_port: Callable[[], int]) -> Mooncake | MemCache | None:
    """On the host platform `topology` starts the store, with a process that holds its entries."""
    if recipe.store is None or recipe.chip == "host":
        return None
    return (MemCache if recipe.store.backend == "memcache" else Mooncake)(recipe, recipe.store, next_port)
