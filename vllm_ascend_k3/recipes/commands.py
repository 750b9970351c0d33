"""The processes of a deployment, each with its node, its environment and its command."""

import json
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from vllm_ascend_k3 import envs
from vllm_ascend_k3.checkpoint.output_formats import MODELSLIM
from vllm_ascend_k3.deploy import arguments, proxy
from vllm_ascend_k3.deploy.network import LOOPBACK
from vllm_ascend_k3.deploy.server import KEY_VARIABLE
from vllm_ascend_k3.kv_transfer import CONNECTOR
from vllm_ascend_k3.recipes import off_switch
from vllm_ascend_k3.recipes.placement import Placed, Share, addresses, place
from vllm_ascend_k3.recipes.schema import MAX_PORT, Recipe, RecipeError

# Mooncake's Ascend transport takes 1,000 ports for each of a node's NPUs from 20,000 on.
FIRST_KV_PORT = 36000
STORE_FILE = "k3-mooncake.json"  # The commands replace it, and a user may well have a mooncake.json.
# With several engines, vLLM's API server gives up on them after ten minutes, and K3 has 1.4 TB to read.
LOADING_TIMEOUT = {"VLLM_ENGINE_READY_TIMEOUT_S": str(arguments.LOADING_TIMEOUT_S)}
# As vllm-ascend's guide has it for prefill and decode servers.
STEP_TIMEOUT = {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "30000"}
# To vLLM an empty list of domains allows them all. No URL has a colon in its host's name.
NO_MEDIA_DOMAIN = "none:send-images-inline"
# vLLM checks only the first URL, so a listed domain could send a server anywhere.
NO_REDIRECTS = {"VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0"}
_WITHOUT_NEGATION = ("aggregate_engine_logging", "disable_log_stats", "grpc")


@dataclass(frozen=True)
class Process:
    role: str  # a kind of server, "store", "router" or "proxy"
    name: str
    node: int
    address: str
    port: int | None  # None for engines whose API is on another node
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # To be written to its working folder.

    def shell(self) -> str:
        # A file may hold the API key. The shell has printf built in, so no process shows the text.
        writes = [
            f"(umask 077; printf '%s\\n' {shlex.quote(text)} > {name})\n" for name, text in self.files.items()
        ]
        lines = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        lines.append(shlex.quote(self.command[0]))
        for word in self.command[1:]:
            if word.startswith("--"):
                flag, equals, value = word.partition("=")
                lines.append(f"    {shlex.quote(flag)}{equals}{shlex.quote(value) if equals else ''}")
            else:
                lines[-1] += f" {shlex.quote(word)}"
        return "".join(writes) + " \\\n".join(lines)


def processes(recipe: Recipe, next_port: Callable[[], int] | None = None) -> list[Process]:
    """In the order in which they start. Clients call the proxy, or else the only server."""
    return list(_Renderer(recipe, next_port or _ports(recipe).__next__).processes())


def _ports(recipe: Recipe) -> Iterator[int]:
    roles = recipe.roles.values() if "decode" in recipe.roles else ()
    handoff = range(FIRST_KV_PORT, FIRST_KV_PORT + sum(role.count * (role.npus + role.dp) for role in roles))
    for port in range(recipe.cluster.port, MAX_PORT + 1):
        if port in handoff:
            raise RecipeError("cluster.port", f"the handoff takes the ports {handoff[0]} to {handoff[-1]}")
        yield port
    raise RecipeError("cluster.port", f"the ports that follow it would go past {MAX_PORT}")


def flags(options: dict[str, Any]) -> list[str]:
    words: list[str] = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words += [f"--{flag}"] if value else [f"--no-{flag}"] * (name not in _WITHOUT_NEGATION)
            continue
        items = value if isinstance(value, list) else [value]
        texts = [item if isinstance(item, str) else json.dumps(item, separators=(",", ":")) for item in items]
        is_ambiguous = len(texts) == 1 and texts[0].startswith("-")
        words += [f"--{flag}={texts[0]}"] if is_ambiguous else [f"--{flag}", *texts]
    return words


class _Renderer:
    def __init__(self, recipe: Recipe, next_port: Callable[[], int]) -> None:
        self.recipe, self.next_port = recipe, next_port
        self.servers, self.addresses = place(recipe), addresses(recipe)
        self.on_npus = recipe.chip != "host"
        self.key_environment = {KEY_VARIABLE: recipe.api_key} if recipe.api_key else {}
        self.front_port = next_port()
        # On the host platform `topology` starts the store, with a process that holds its entries.
        self.store_port = next_port() if recipe.store and self.on_npus else None

    def processes(self) -> Iterator[Process]:
        front = self.addresses[0]
        if self.store_port:
            command = [
                "mooncake_master",
                *arguments.store_master_arguments(self.store_port, self.next_port()),
            ]
            yield Process("store", "the store's master", 0, front, self.store_port, command)
        urls: dict[arguments.Kind, list[str]] = {"prefill": [], "decode": [], "both": []}
        kv_port = FIRST_KV_PORT
        for server in self.servers:
            port = self.front_port if len(self.servers) == 1 else self.next_port()
            urls[server.kind].append(f"http://{self.addresses[server.shares[0].node]}:{port}")
            yield from self._server(server, port, kv_port)
            role = self.recipe.roles[server.kind]
            kv_port += role.npus + role.dp  # One for each worker, then one for each scheduler.
        if len(self.servers) > 1:
            yield from self._entry(urls)

    def _entry(self, urls: dict[arguments.Kind, list[str]]) -> Iterator[Process]:
        front, metrics_port, port = self.addresses[0], self.next_port(), self.next_port()
        command = ["python3", "-m", arguments.ROUTER_WITH_KEY] if self.key_environment else ["vllm-router"]
        command += arguments.router_arguments(port, front, metrics_port, urls)
        yield Process("router", "the router", 0, front, port, command, self.key_environment)
        files = {proxy.CONFIG_FILE: proxy.config(front, self.front_port, port, self.recipe.api_key)}
        yield Process("proxy", "the proxy", 0, front, self.front_port, list(proxy.COMMAND), files=files)

    def _server(self, server: Placed, port: int, kv_port: int) -> Iterator[Process]:
        recipe, role, head = self.recipe, self.recipe.roles[server.kind], server.shares[0]
        options: dict[str, Any] = {"tensor_parallel_size": role.tp}
        if role.dp > 1:
            options["data_parallel_size"] = role.dp
        if len(server.shares) > 1:
            options |= {
                "data_parallel_address": self.addresses[head.node],
                "data_parallel_rpc_port": self.next_port(),
            }
        if role.expert_parallel:
            options["enable_expert_parallel"] = True
        if recipe.model.format in MODELSLIM:
            options["quantization"] = "ascend"
        options |= role.options.given() | self._speculation() | self._transfer(server, kv_port)
        if recipe.is_off(server.kind):
            options = off_switch.with_workarounds(options, recipe)
        shared = {} if self.on_npus else self._host_environment()
        options.pop("api_key", None)  # Every user of a machine can read a command line.
        if options.get("allowed_media_domains"):
            shared |= NO_REDIRECTS
        else:
            options["allowed_media_domains"] = NO_MEDIA_DOMAIN
        name: str = "the server" if server.kind == "both" else server.kind
        name += f" {server.number}" * (role.count > 1)

        for share in server.shares:
            address, first = self.addresses[share.node], share.engines.start
            where: dict[str, Any] = {"host": address, "port": port}
            if share is not head:
                where = {"headless": True, "data_parallel_start_rank": first}
                options.pop("api_server_count", None)  # vLLM refuses it there.
            if len(server.shares) > 1:
                where["data_parallel_size_local"] = len(share.engines)
            environment = (self._npu_environment(share) if self.on_npus else {}) | shared | role.environment
            command = ["vllm", "serve", recipe.model.path, *flags(where | options)]
            if self.key_environment and share is head:
                command += ["--middleware", arguments.KEY_MIDDLEWARE]
                environment |= self.key_environment
            files = self._store_files() if server.kind != "decode" else {}
            yield Process(
                server.kind,
                name if share is head else f"{name}, from engine {first}",
                share.node,
                address,
                where.get("port"),
                command,
                environment | ({"MOONCAKE_CONFIG_PATH": STORE_FILE} if files else {}),
                files,
            )

    def _speculation(self) -> dict[str, Any]:
        if (draft := self.recipe.draft) is None:
            return {}
        config = {"method": "dspark", "model": draft.path} if draft.is_dspark else {"method": draft.kind}
        options = {"speculative_config": config | {"num_speculative_tokens": draft.tokens} | draft.options}
        return options | ({"use_replayssm": True} if draft.replay else {})

    def _transfer(self, server: Placed, kv_port: int) -> dict[str, Any]:
        settings = self.recipe.connector.model_dump(exclude={"peers"}, exclude_none=True)
        if self.recipe.chip == "a5" and not self._pages_agree():
            settings.setdefault("flash_mla", False)
        config = arguments.transfer_config(server.kind, settings, store=bool(self.recipe.store))
        if config is None:
            return {}
        if not self.on_npus:
            return {"kv_transfer_config": config}
        for connector in config["kv_connector_extra_config"].get("connectors", [config]):
            if connector["kv_connector"] == CONNECTOR:
                connector["kv_port"] = kv_port
                if server.kind == "decode":
                    connector["kv_connector_extra_config"]["peers"] = self._prefill_addresses()
            else:
                # The "port" names a socket file, which servers on one node must not share.
                connector["kv_connector_extra_config"]["lookup_rpc_port"] = str(server.number)
        if any(map(self.recipe.is_off, self.recipe.roles)):  # Both sides need the same connector.
            config = off_switch.with_stock_connectors(config)
        return {"kv_transfer_config": config}

    def _prefill_addresses(self) -> list[str]:
        shares = (share for server in self.servers if server.kind == "prefill" for share in server.shares)
        named = self.recipe.connector.peers or []
        return list(dict.fromkeys([*(self.addresses[share.node] for share in shares), *named]))

    def _pages_agree(self) -> bool:
        """vllm-ascend chooses FlashMLA by the heads that a rank attends with, and never beside its store."""
        splits = {(x.tp, x.options.decode_context_parallel_size) for x in self.recipe.roles.values()}
        return len(splits) == 1 and not self.recipe.store

    def _store_files(self) -> dict[str, str]:
        if not (self.store_port and self.recipe.store):
            return {}
        client = arguments.store_client_config(f"{self.addresses[0]}:{self.store_port}", "ascend")
        client["global_segment_size"] = f"{self.recipe.store.gib_per_npu}GB"
        return {STORE_FILE: json.dumps(client)}

    def _npu_environment(self, share: Share) -> dict[str, str]:
        environment = {"ASCEND_RT_VISIBLE_DEVICES": ",".join(map(str, share.npus))}
        if (address := self.addresses[share.node]) != LOOPBACK:
            environment |= dict.fromkeys(("VLLM_HOST_IP", "HCCL_IF_IP"), address)
            interface = self.recipe.cluster.interface
            environment |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME"), interface)
        return environment | LOADING_TIMEOUT | (STEP_TIMEOUT if "decode" in self.recipe.roles else {})

    def _host_environment(self) -> dict[str, str]:
        environment = {envs.PLATFORM: "host"}
        if self.recipe.uses_mooncake:
            environment["VLLM_MOONCAKE_BOOTSTRAP_PORT"] = str(self.next_port())
        return environment
