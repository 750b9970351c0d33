"""vllm-ascend's handoff, behind a check of what a request says about its peer.

Any client can send `kv_transfer_params`. The stock connector contacts whichever machine they name, decodes
from empty blocks if they say `do_virtual`, and stops its engine if they do not suit its role or its lease.
"""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request
from vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake.connector import MooncakePullConnector

from vllm_ascend_k3.kv_transfer.handshake import Text
from vllm_ascend_k3.kv_transfer.peers import Peers
from vllm_ascend_k3.kv_transfer.plan import Natural, Positive, TransferError
from vllm_ascend_k3.kv_transfer.settings import Settings
from vllm_ascend_k3.logger import logger


class Offer(Struct):
    """What a stock prefill server answers."""

    remote_engine_id: Text
    remote_request_id: Text
    remote_host: Text
    remote_port: Annotated[int, Meta(gt=0, lt=2**16)]
    remote_block_ids: Annotated[list[list[Natural]], Meta(min_length=1)]
    remote_num_prompt_tokens: Positive
    remote_kv_lease_duration: Positive
    last_token_id: Natural


class MooncakeConnectorV2(MooncakePullConnector):
    """The name is vllm-ascend's, since its checks of a configuration go by it."""

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        self.settings = Settings.of(vllm_config)
        self.peers = Peers(self.settings.peers)
        vllm_config.kv_transfer_config.kv_connector_extra_config["kv_lease_duration"] = (
            self.settings.kv_lease_duration
        )
        super().__init__(vllm_config, role, kv_cache_config)

    def on_new_request(self, request: Request) -> None:
        if (given := request.kv_transfer_params) is not None:
            request.kv_transfer_params = self._checked(request, given if isinstance(given, dict) else {})
        super().on_new_request(request)

    def _checked(self, request: Request, given: dict[str, Any]) -> dict[str, Any]:
        if self.kv_transfer_config.is_kv_producer:
            return {"do_remote_decode": bool(given.get("do_remote_decode"))}
        if not given.get("do_remote_prefill"):
            return {}
        try:
            offer = msgspec.convert(given, Offer)
            self.peers.check(offer.remote_host)
            if offer.remote_kv_lease_duration != self.settings.kv_lease_duration:
                raise TransferError(f"the peer's kv_lease_duration is {offer.remote_kv_lease_duration}")
        except (msgspec.ValidationError, TransferError) as error:
            logger.warning("Ignoring the offer for %s: %s", request.request_id, error)
            return {}
        return msgspec.structs.asdict(offer) | {"do_remote_prefill": True}
