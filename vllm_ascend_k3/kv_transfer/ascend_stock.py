"""vllm-ascend's handoff, behind a check of the offer's peer, model and prompt.

Any client can send `kv_transfer_params`. The stock connector contacts whichever machine they name, decodes
from empty blocks if they say `do_virtual`, and stops its engine if they do not suit its role or its lease.
It also takes the states of any model, and gives every prompt of a batch those of the first.
"""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request
from vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake.connector import MooncakePullConnector

from vllm_ascend_k3.kv_transfer import ascend_pages, handoff, model_id
from vllm_ascend_k3.kv_transfer.handshake import Identity, Text
from vllm_ascend_k3.kv_transfer.peers import Peers
from vllm_ascend_k3.kv_transfer.plan import Natural, Positive, TransferError
from vllm_ascend_k3.kv_transfer.reader import wait_for_the_transport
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
        if role == KVConnectorRole.WORKER:
            model_id.keep_weights(vllm_config)
            wait_for_the_transport()
        else:
            self.identity = Identity.of(vllm_config, kv_cache_config, ascend_pages.device_layout())
        super().__init__(vllm_config, role, kv_cache_config)

    def set_xfer_handshake_metadata(self, metadata: Any) -> None:
        self.set_xfer_handshake_metadata_pp_aware(metadata)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Any) -> None:
        super().set_xfer_handshake_metadata_pp_aware(metadata)
        pages = ascend_pages.target_layout(self.kv_cache_config, metadata.values())
        layout = f"{ascend_pages.device_layout()}, {pages} pages"
        self.identity = msgspec.structs.replace(self.identity, layout=layout)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, handoff.Params | None]:
        held, params = super().request_finished_all_groups(request, block_ids)
        if params:
            origin = handoff.Offer(self.identity, handoff.prompt_digest(request, drop=0))
            params |= msgspec.to_builtins(origin)
        return held, params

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
            self._check_origin(request, msgspec.convert(given, handoff.Offer))
        except (msgspec.ValidationError, TransferError) as error:
            logger.warning("Ignoring the offer for %s: %s", request.request_id, error)
            return {}
        return msgspec.structs.asdict(offer) | {"do_remote_prefill": True}

    def _check_origin(self, request: Request, origin: handoff.Offer) -> None:
        if mismatch := self.identity.mismatch(origin.k3_identity):
            raise TransferError(mismatch[1])
        if request.abort_immediately:  # vLLM made it up to release the blocks of a request that it rejected.
            return
        if not handoff.can_hand_over(request) or origin.k3_prompt != handoff.prompt_digest(request, drop=1):
            raise TransferError("it is for another prompt")
