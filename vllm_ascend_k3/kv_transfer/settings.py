"""Our entries in `kv_connector_extra_config`."""

from typing import TYPE_CHECKING, Annotated

import msgspec
from msgspec import Meta, Struct

if TYPE_CHECKING:
    from vllm.config import VllmConfig

Peer = Annotated[
    str, Meta(pattern=r"^([\w.-]+|[0-9a-fA-F.]*:[0-9a-fA-F.]*:[0-9a-fA-F.:]*)(/\d{1,3})?\Z", max_length=255)
]


class Settings(Struct, frozen=True):
    # Seconds for which prefill holds blocks that decode does not renew. Both stock connectors read it.
    kv_lease_duration: Annotated[int, Meta(ge=6)] = 30
    # Seconds for which decode waits for a silent peer.
    transfer_timeout: Annotated[int, Meta(ge=1)] = 10
    # Stands in for the digest of the checkpoint and of its settings.
    model_id: Annotated[str, Meta(min_length=1, max_length=200)] | None = None
    # The machines that decode may contact, beside its own: addresses, networks or names.
    peers: Annotated[list[Peer], Meta(max_length=4096)] = []
    # Whether a server on A5 may take FlashMLA's layout of a page, which its peers must then have too.
    flash_mla: bool = True

    @classmethod
    def of(cls, config: "VllmConfig") -> "Settings":
        try:
            return msgspec.convert(config.kv_transfer_config.kv_connector_extra_config, cls)
        except msgspec.ValidationError as error:
            raise ValueError(f"kv_connector_extra_config: {error}") from None


def recompute_on_failure(config: "VllmConfig") -> None:
    """By default vLLM fails a request whose load fails. With our connectors it prefills instead."""
    from vllm.config import get_current_vllm_config_or_none

    config.kv_transfer_config.kv_load_failure_policy = "recompute"
    # A MultiConnector gives its children copies. Only a worker sees the original, too late to change it.
    outer = getattr(get_current_vllm_config_or_none(), "kv_transfer_config", None)
    if outer and outer.kv_connector == "MultiConnector" and outer.kv_load_failure_policy != "recompute":
        raise ValueError('a MultiConnector with K3\'s connectors needs "kv_load_failure_policy": "recompute"')
