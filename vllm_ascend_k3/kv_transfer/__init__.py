"""Prefill/decode disaggregation and a shared prefix cache, over Mooncake.

The `host_` modules and `pool` build on vLLM's Mooncake connectors, and the `ascend_` modules on
vllm-ascend's. The other modules know no platform.
"""

from functools import cache
from typing import Any

CONNECTOR = "K3MooncakeConnector"
STORE_CONNECTOR = "K3StoreConnector"
# As `kv_connector_module_path`, it puts vllm-ascend's MooncakeConnectorV2 under our offers and leases.
STOCK_MODULE = f"{__name__}.ascend_stock"


@cache  # vLLM may call a plugin twice, and refuses a second registration.
def register() -> None:
    """Add our connectors to vLLM's. They are imported only by a server that names them."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.platforms import current_platform

    adapter, store = "host_connector", "host_store"
    if current_platform.device_type == "npu":
        from vllm_ascend_k3.kv_transfer import ascend_config

        ascend_config.register()
        adapter, store = "ascend_connector", "ascend_store"
    KVConnectorFactory.register_connector(CONNECTOR, f"{__name__}.{adapter}", CONNECTOR)
    KVConnectorFactory.register_connector(STORE_CONNECTOR, f"{__name__}.{store}", STORE_CONNECTOR)


def is_our_handoff(transfer: Any) -> bool:
    """Whether a `KVTransferConfig` names a handoff that reads our settings, and no other connector."""
    if transfer is None:
        return False
    return bool(transfer.kv_connector == CONNECTOR or transfer.kv_connector_module_path == STOCK_MODULE)


def prepare_ascend_model(config: Any) -> None:
    """Called before K3 is built on Ascend, where the choice of attention depends on the connector."""
    if is_our_handoff(config.kv_transfer_config):
        from vllm_ascend_k3.kv_transfer import ascend_pages

        ascend_pages.allow_flash_mla()


def connectors_of(transfer: Any) -> list[str]:
    """The names in a `KVTransferConfig`. vllm-ascend's handoff under our leases counts as ours."""
    if transfer is None or transfer.kv_connector is None:
        return []
    entries: list[Any] = [vars(transfer)]
    if transfer.kv_connector == "MultiConnector":
        entries = transfer.get_from_extra_config("connectors", [])
    return [
        CONNECTOR if x.get("kv_connector_module_path") == STOCK_MODULE else x.get("kv_connector")
        for x in entries
    ]


def other_connectors(transfer: Any) -> list[str]:
    """Those that are neither ours nor the two of vLLM's that ours build on."""
    known = CONNECTOR, STORE_CONNECTOR, "MooncakeConnector", "MooncakeStoreConnector"
    return [name for name in connectors_of(transfer) if name not in known]
