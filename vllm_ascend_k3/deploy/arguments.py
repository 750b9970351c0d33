"""The arguments of the connectors, the store and the router, the same here and in a recipe's commands."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from vllm_ascend_k3.deploy.network import LOOPBACK
from vllm_ascend_k3.deploy.proxy import REPLY_TIMEOUT_S, RETRY_AFTER_S
from vllm_ascend_k3.kv_transfer import CONNECTOR, STORE_CONNECTOR

LOADING_TIMEOUT_S = 4 * 3600
ROUTER, ROUTER_WITH_KEY = "vllm_router.launch_router", "vllm_ascend_k3.deploy.router_with_key"
KEY_MIDDLEWARE = "vllm_ascend_k3.deploy.authentication.RequireKey"
PREFIX_MIDDLEWARE = "vllm_ascend_k3.deploy.tokenizing.WithoutRender"

Kind = Literal["prefill", "decode", "both"]
Policy = Literal["cache_aware", "round_robin", "random", "power_of_two", "consistent_hash"]
# A prefix stays with its server until that has this many requests more than another. The router's own 64
# would put all requests with one system prompt on one engine, which admits 16 or 32.
MAX_IMBALANCE = 4
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer", "both": "kv_both"}


def transfer_config(kind: Kind, settings: Mapping[str, Any], *, store: bool) -> dict[str, Any] | None:
    """The value of `--kv-transfer-config`. Decode has no use for the store: prefill gives it everything."""
    uses = {CONNECTOR: kind != "both", STORE_CONNECTOR: store and kind != "decode"}
    connectors = [
        {"kv_connector": name, "kv_role": _KV_ROLES[kind], "kv_connector_extra_config": dict(settings)}
        for name, used in uses.items()
        if used
    ]
    if len(connectors) < 2:
        return connectors[0] if connectors else None
    return {
        "kv_connector": "MultiConnector",
        "kv_role": _KV_ROLES[kind],
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"connectors": connectors},
    }


def store_master_arguments(port: int, metrics_port: int) -> list[str]:
    return [f"--rpc_port={port}", f"--metrics_port={metrics_port}"]


def store_client_config(master: str, protocol: str) -> dict[str, Any]:
    return {"master_server_address": master, "metadata_server": "P2PHANDSHAKE", "protocol": protocol}


def router_arguments(
    port: int,
    metrics_host: str,
    metrics_port: int,
    urls: Mapping[Kind, Sequence[str]],
    policy: Policy = "round_robin",
    decode_policy: Policy = "round_robin",
    retries: int = 1,
) -> list[str]:
    """Whoever reaches the router can remove its servers, so it stays on loopback."""
    # `cache_aware` has each server tokenise each request, which is for nothing where there is no choice.
    policy = policy if len(urls.get("both") or urls["prefill"]) > 1 else "round_robin"
    arguments = ["--host", LOOPBACK, "--port", str(port), "--policy", policy]
    if "cache_aware" in (policy, decode_policy):
        arguments += ["--balance-abs-threshold", str(MAX_IMBALANCE)]
    # A dead server has no load, so it attracts requests, by default for three minutes. A busy one is slow.
    arguments += ["--health-check-interval-secs", "1", "--health-check-timeout-secs", "30"]
    arguments += ["--prometheus-host", metrics_host, "--prometheus-port", str(metrics_port)]
    # By default it cuts a reply off after 30 minutes, even a stream, and waits ten for its servers.
    arguments += ["--request-timeout-secs", str(REPLY_TIMEOUT_S)]
    arguments += ["--worker-startup-timeout-secs", str(LOADING_TIMEOUT_S)]
    if urls.get("both"):
        # It counts attempts. With its own five, a request that kills an engine would kill five.
        arguments += ["--retry-max-retries", str(1 + retries)]
        arguments += ["--retry-initial-backoff-ms", str(1000 * RETRY_AFTER_S)]
        return [*arguments, "--worker-urls", *urls["both"]]
    # Its NIXL mode knows no transport: it passes prefill's answer on to decode. Here nginx does the retries.
    arguments += ["--vllm-pd-disaggregation", "--kv-connector", "nixl", "--decode-policy", decode_policy]
    return arguments + [word for kind, each in urls.items() for url in each for word in (f"--{kind}", url)]
