"""The arguments of the connectors, the store and the router, the same here and in a recipe's commands."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from vllm_ascend_k3.deploy.network import LOOPBACK
from vllm_ascend_k3.deploy.proxy import REPLY_TIMEOUT_S
from vllm_ascend_k3.kv_transfer import CONNECTOR, STORE_CONNECTOR

LOADING_TIMEOUT_S = 4 * 3600
ROUTER, ROUTER_WITH_KEY = "vllm_router.launch_router", "vllm_ascend_k3.deploy.router_with_key"
KEY_MIDDLEWARE = "vllm_ascend_k3.deploy.authentication.RequireKey"

Kind = Literal["prefill", "decode", "both"]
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
    port: int, metrics_host: str, metrics_port: int, urls: Mapping[Kind, Sequence[str]]
) -> list[str]:
    """Whoever reaches the router can remove its servers, so it stays on loopback."""
    arguments = ["--host", LOOPBACK, "--port", str(port), "--policy", "round_robin"]
    arguments += ["--prometheus-host", metrics_host, "--prometheus-port", str(metrics_port)]
    # By default it cuts a reply off after 30 minutes, even a stream, and waits ten for its servers.
    arguments += ["--request-timeout-secs", str(REPLY_TIMEOUT_S)]
    arguments += ["--worker-startup-timeout-secs", str(LOADING_TIMEOUT_S)]
    if urls.get("both"):
        return [*arguments, "--worker-urls", *urls["both"]]
    # Its NIXL mode knows no transport: it passes prefill's answer on to decode.
    arguments += ["--vllm-pd-disaggregation", "--kv-connector", "nixl"]
    return arguments + [word for kind, each in urls.items() for url in each for word in (f"--{kind}", url)]
