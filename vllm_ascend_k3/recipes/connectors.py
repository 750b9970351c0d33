"""A server's `--kv-transfer-config`."""

from typing import Any

from vllm_ascend_k3.deploy import arguments
from vllm_ascend_k3.kv_transfer import CONNECTOR, STOCK_MODULE
from vllm_ascend_k3.recipes import flash_mla, off_switch
from vllm_ascend_k3.recipes.placement import Placed, addresses, place
from vllm_ascend_k3.recipes.schema import Recipe


def transfer_config(recipe: Recipe, server: Placed, kv_port: int) -> dict[str, Any] | None:
    settings = recipe.connector.model_dump(exclude={"name", "peers"}, exclude_none=True)
    if recipe.chip == "a5" and not flash_mla.pages_agree(recipe):
        settings.setdefault("flash_mla", False)
    config = arguments.transfer_config(server.kind, settings, store=bool(recipe.store))
    if config is None or recipe.chip == "host":
        return config
    is_off = any(map(recipe.is_off, recipe.roles))  # Both sides need the same connector.
    for connector in config["kv_connector_extra_config"].get("connectors", [config]):
        extra = connector["kv_connector_extra_config"]
        if connector["kv_connector"] != CONNECTOR:
            # The "port" names a socket file, which servers on one node must not share.
            extra["lookup_rpc_port"] = str(server.number)
            if recipe.store and recipe.store.backend != "mooncake":
                extra["backend"] = recipe.store.backend
            continue
        connector["kv_port"] = kv_port
        if server.kind == "decode":
            extra["peers"] = _prefill_addresses(recipe)
        if recipe.connector.name != CONNECTOR and not is_off:
            connector |= {"kv_connector": recipe.connector.name, "kv_connector_module_path": STOCK_MODULE}
    return off_switch.with_stock_connectors(config) if is_off else config


def _prefill_addresses(recipe: Recipe) -> list[str]:
    shares = (share for server in place(recipe) if server.kind == "prefill" for share in server.shares)
    nodes, named = addresses(recipe), recipe.connector.peers or []
    return list(dict.fromkeys([*(nodes[share.node] for share in shares), *named]))
