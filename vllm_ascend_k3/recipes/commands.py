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
from vllm_ascend_k3.recipes import off_switch
from vllm_ascend_k3.recipes.connectors import transfer_config
from vllm_ascend_k3.recipes.merging import merged
from vllm_ascend_k3.recipes.placement import Placed, Share, addresses, place
from vllm_ascend_k3.recipes.schema import MAX_PORT, PARTITION_VARIABLE, Recipe, RecipeError, Role
from vllm_ascend_k3.recipes.stores import Config, store_of

# Mooncake's Ascend transport takes 1,000 ports for each of a node's NPUs from 20,000 on.
FIRST_KV_PORT = 36000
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
    port: int | None  # None for engines or stages whose API is on another node
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # To be written to its working folder.
    server: str | None = None  # The commands of one server wait for each other, so they start together.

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
        self.store = store_of(recipe, next_port)

    def processes(self) -> Iterator[Process]:
        for name, node, port, command, config in self.store.services() if self.store else ():
            yield Process("store", name, node, self.addresses[node], port, command, *_configured(config))
        urls: dict[arguments.Kind, list[str]] = {"prefill": [], "decode": [], "both": []}
        kv_port = FIRST_KV_PORT
        for server in self.servers:
            for process in self._server(server, kv_port):
                urls[server.kind] += [f"http://{process.address}:{process.port}"] * bool(process.port)
                yield process
            role = self.recipe.roles[server.kind]
            kv_port += role.npus + role.dp  # One for each worker, then one for each scheduler.
        if self.recipe.has_router:
            yield from self._entry(urls)

    def _entry(self, urls: dict[arguments.Kind, list[str]]) -> Iterator[Process]:
        front, metrics_port, port = self.addresses[0], self.next_port(), self.next_port()
        command = ["python3", "-m", arguments.ROUTER_WITH_KEY] if self.key_environment else ["vllm-router"]
        command += arguments.router_arguments(
            port, front, metrics_port, urls, **self.recipe.router.model_dump()
        )
        yield Process("router", "the router", 0, front, port, command, self.key_environment)
        retries = 0 if urls["both"] else self.recipe.router.retries  # There the router itself retries.
        files = {proxy.CONFIG_FILE: proxy.config(front, self.front_port, port, self.recipe.api_key, retries)}
        yield Process("proxy", "the proxy", 0, front, self.front_port, list(proxy.COMMAND), files=files)

    def _server(self, server: Placed, kv_port: int) -> Iterator[Process]:
        recipe, role = self.recipe, self.recipe.roles[server.kind]
        with_api = server.shares if role.external_lb and role.dp > 1 else server.shares[:1]
        ports = {share: self.next_port() if recipe.has_router else self.front_port for share in with_api}
        options = self._parallelism(server) | self._options(server, kv_port)
        shared = {} if options["allowed_media_domains"] == NO_MEDIA_DOMAIN else dict(NO_REDIRECTS)
        shared |= off_switch.handoff_environment(recipe)
        if role.pp_layer_partition:
            shared[PARTITION_VARIABLE] = ",".join(map(str, role.pp_layer_partition))
        name: str = "the server" if server.kind == "both" else server.kind
        name += f" {server.number}" * (role.count > 1)

        for share in server.shares:
            address, port = self.addresses[share.node], ports.get(share)
            part, where = _part(server, role, share)
            if port:
                where = {"host": address, "port": port} | where
                shared |= {} if self.on_npus else self._host_environment()
            else:
                where = {"headless": True} | where
                options.pop("api_server_count", None)  # vLLM refuses it there.
            environment = (self._npu_environment(share) if self.on_npus else {}) | shared | role.environment
            command = ["vllm", "serve", recipe.model.path, *flags(where | options)]
            if self.key_environment and port:
                command += ["--middleware", arguments.KEY_MIDDLEWARE]
                environment |= self.key_environment
            if port and self._is_asked_for_tokens(server.kind):
                command += ["--middleware", arguments.PREFIX_MIDDLEWARE]
            variables, files = _configured(
                self.store.client(share) if self.store and server.kind != "decode" else None
            )
            environment |= variables
            yield Process(
                server.kind, name + part, share.node, address, port, command, environment, files, name
            )

    def _is_asked_for_tokens(self, kind: arguments.Kind) -> bool:
        """Without the plugin there is no middleware, and the router compares only prompts of token ids."""
        recipe, role = self.recipe, self.recipe.roles[kind]
        policy = recipe.router.decode_policy if kind == "decode" else recipe.router.policy
        is_open = role.options.given().get("enable_scale_out")
        return policy == "cache_aware" and role.apis > 1 and not is_open and not recipe.is_off(kind)

    def _parallelism(self, server: Placed) -> dict[str, Any]:
        role, head = self.recipe.roles[server.kind], self.addresses[server.shares[0].node]
        options: dict[str, Any] = {"tensor_parallel_size": role.tp}
        sizes = {"data": role.dp, "pipeline": role.pp, "decode_context": role.dcp}
        options |= {f"{name}_parallel_size": size for name, size in sizes.items() if size > 1}
        if len(server.shares) > 1 and role.dp > 1:
            options |= {"data_parallel_address": head, "data_parallel_rpc_port": self.next_port()}
        elif len(server.shares) > 1:
            options |= {"nnodes": len(server.shares), "master_addr": head, "master_port": self.next_port()}
            options["distributed_executor_backend"] = "mp"
        if role.expert_parallel:
            options["enable_expert_parallel"] = True
        return options

    def _options(self, server: Placed, kv_port: int) -> dict[str, Any]:
        recipe, role = self.recipe, self.recipe.roles[server.kind]
        options: dict[str, Any] = {"quantization": "ascend"} if recipe.model.format in MODELSLIM else {}
        options |= role.options.given()
        if draft := recipe.draft:
            config = {"method": "dspark", "model": draft.path} if draft.is_dspark else {"method": draft.kind}
            given = config | {"num_speculative_tokens": draft.tokens} | draft.options
            options["speculative_config"] = merged(given, role.draft_options)
        if recipe.replays(server.kind):
            options["use_replayssm"] = True
        if transfer := transfer_config(recipe, server, kv_port):
            options["kv_transfer_config"] = transfer
        if recipe.is_off(server.kind):
            options = off_switch.with_workarounds(options, recipe)
        options.pop("api_key", None)  # Every user of a machine can read a command line.
        options["allowed_media_domains"] = options.get("allowed_media_domains") or NO_MEDIA_DOMAIN
        return options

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


def _part(server: Placed, role: Role, share: Share) -> tuple[str, dict[str, Any]]:
    """What tells one of a server's commands from the others: the end of its name, and flags."""
    index, first = server.shares.index(share), share.engines.start
    if len(server.shares) == 1:
        return "", {}
    if role.dp == 1:
        return f", from stage {share.stages.start}" * bool(index), {"node_rank": index}
    if role.external_lb:
        return f", engine {first}", {"data_parallel_rank": first}
    local = {"data_parallel_size_local": len(share.engines)}
    return (f", from engine {first}", {"data_parallel_start_rank": first} | local) if index else ("", local)


def _configured(config: Config | None) -> tuple[dict[str, str], dict[str, str]]:
    """As an environment and files."""
    return ({config.variable: config.file}, {config.file: config.text}) if config else ({}, {})
