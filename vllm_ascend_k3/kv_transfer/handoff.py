"""The scheduler's side of a handoff, which is the same over either stock connector.

Prefill computes all of a prompt but its last token, holds the blocks under a lease, and answers with
an offer. The router passes the offer on in `kv_transfer_params`. Decode reads the blocks, has prefill
confirm that it still holds them for this very offer, and applies the last token in an ordinary decode
step. Whatever goes wrong, decode prefills by itself.
"""

import hashlib
import uuid
from array import array
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, Struct
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.request import Request, RequestStatus

from vllm_ascend_k3.kv_transfer import model_id
from vllm_ascend_k3.kv_transfer.handshake import Identity, Text
from vllm_ascend_k3.kv_transfer.lease import lease_name
from vllm_ascend_k3.kv_transfer.metrics import Events, Metrics, Stats
from vllm_ascend_k3.kv_transfer.peers import Peers
from vllm_ascend_k3.kv_transfer.plan import Natural, TransferError
from vllm_ascend_k3.kv_transfer.settings import Settings, recompute_on_failure
from vllm_ascend_k3.logger import logger

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.outputs import KVConnectorOutput


Params = dict[str, Any]
BlockTable = Annotated[list[Natural], Meta(min_length=1, max_length=2**20)]
BlockTables = Annotated[list[BlockTable], Meta(min_length=1, max_length=256)]

# What the stock connectors act on. Any API client can send these, and some values crash them.
_STOCK_KEYS = ("do_", "remote_", "transfer_id", "_p_side_truncated", "num_computed_tokens")


class Offer(Struct):
    k3_identity: Identity
    k3_prompt: Text


class BaseRoute(Struct):
    # Random and told only in the offer, so that nobody else can work out the lease's name.
    transfer_id: Annotated[str, Meta(min_length=1, max_length=100)]
    remote_engine_id: Text
    remote_block_ids: BlockTables

    def host(self) -> str:
        """The machine that decode would contact first."""
        raise NotImplementedError


class Handoff(KVConnectorBase_V1):
    """Comes before a stock connector among an adapter's bases."""

    # The entries of `kv_transfer_params` by which the stock connector finds its peer and the blocks.
    route_type: ClassVar[type[BaseRoute]]
    # The one among them that it sends to prefill. On decode, the lease's name takes its place.
    lease_key: ClassVar[str]

    def __init__(
        self, vllm_config: "VllmConfig", role: KVConnectorRole, kv_cache_config: "KVCacheConfig"
    ) -> None:
        transfer = vllm_config.kv_transfer_config
        if transfer.kv_role not in ("kv_producer", "kv_consumer"):
            raise ValueError(f"kv_role must be kv_producer or kv_consumer; got {transfer.kv_role}")
        if is_conv_state_dim_first():
            raise ValueError(
                "a handoff needs the default conv state layout: unset VLLM_SSM_CONV_STATE_LAYOUT"
            )
        self.settings = Settings.of(vllm_config)
        transfer.kv_connector_extra_config["kv_lease_duration"] = self.settings.kv_lease_duration
        if transfer.kv_role == "kv_consumer":  # Prefill loads nothing.
            recompute_on_failure(vllm_config)
        if role == KVConnectorRole.WORKER:
            model_id.keep_weights(vllm_config)
        self.events, self.peers = Events(), Peers(self.settings.peers)
        self._prefills = transfer.kv_role == "kv_producer"
        self._refused: set[str] = set()
        self._loading: dict[str, int] = {}
        super().__init__(vllm_config, role, kv_cache_config)
        if role == KVConnectorRole.SCHEDULER:
            self.identity = Identity.of(vllm_config, kv_cache_config, self.layout())

    def layout(self) -> str:
        """Names the order of the bytes in a block."""
        raise NotImplementedError

    def route(self, request: Request, blocks: tuple[list[int], ...], stock: Params | None) -> Params:
        """The route to a finished prefill, given what the stock connector answered."""
        raise NotImplementedError

    def grant(self, name: str) -> None:
        """Has prefill answer to this name for the lease that the stock connector has just begun."""
        raise NotImplementedError

    def compare(self, prefill: Identity) -> tuple[str, str] | None:
        """Why this server cannot decode from that one's cache: the reason's name, and a sentence."""
        return self.identity.mismatch(prefill)

    def check_route(self, route: Any) -> None:
        """Raises `msgspec.ValidationError` for a route of the right types that cannot be followed."""

    def on_new_request(self, request: Request) -> None:
        if (given := request.kv_transfer_params) is not None:
            given = given if isinstance(given, dict) else {}
            params = {key: value for key, value in given.items() if not key.startswith(_STOCK_KEYS)}
            if self._prefills and given.get("do_remote_decode") and can_hand_over(request):
                params |= {"do_remote_decode": True, "transfer_id": uuid.uuid4().hex}
            elif not self._prefills and given.get("do_remote_prefill"):
                params |= self._consider(request, given)
            request.kv_transfer_params = params
        super().on_new_request(request)  # On prefill, this drops the last token.

    def _consider(self, request: Request, given: Params) -> Params:
        """What the stock connector may see of an offer. It releases a refused one of our protocol."""
        try:
            offer = msgspec.convert(given, Offer)
            mismatch = self.compare(offer.k3_identity)
        except msgspec.ValidationError as error:
            self._fall_back(request, "offer", f"kv_transfer_params is not a K3 prefill's answer ({error})")
            return {}
        try:
            route = msgspec.convert(given, self.route_type)
            self.check_route(route)
        except msgspec.ValidationError as error:
            self._fall_back(request, *(mismatch or ("offer", f"the offer is not valid ({error})")))
            return {}
        try:
            self.peers.check(route.host())
        except TransferError as error:  # Not even a release goes there.
            self._fall_back(request, "peer", str(error))
            return {}
        if mismatch:
            self._fall_back(request, *mismatch)
            self._refused.add(request.request_id)
        # vLLM makes up a request that only releases the blocks, when it rejects the real one.
        elif not (
            request.abort_immediately
            or (can_hand_over(request) and offer.k3_prompt == prompt_digest(request, drop=1))
        ):
            # A batch of prompts shares the offer of its first, so that is not ours to release.
            self._fall_back(request, "prompt", "the offer is for another prompt")
            return {}
        params = msgspec.structs.asdict(route)
        return params | {"do_remote_prefill": True, self.lease_key: self._lease_name(offer, params)}

    def _lease_name(self, offer: Offer, route: Params) -> str:
        terms = offer, [route[field] for field in self.route_type.__struct_fields__]
        return lease_name(route[self.lease_key], terms)

    def _fall_back(self, request: Request, reason: str, cause: str) -> None:
        logger.warning("Prefilling %s here: %s", request.request_id, cause)
        self.events.add(f"fallbacks_{reason}")

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int, bool]:
        if request.request_id in self._refused:
            return 0, False
        return super().get_num_new_matched_tokens(request, num_computed_tokens)

    def update_state_after_alloc(self, request: Request, blocks: Any, num_external_tokens: int) -> None:
        if num_external_tokens:
            self._loading[request.request_id] = num_external_tokens
        super().update_state_after_alloc(request, blocks, num_external_tokens)

    def update_connector_output(self, connector_output: "KVConnectorOutput") -> None:
        for request_id in connector_output.failed_recving & self._loading.keys():
            del self._loading[request_id]
            self.events.add("fallbacks_transfer")
        for request_id in self._loading.keys() & (connector_output.finished_recving or ()):
            self.events.add("tokens", self._loading.pop(request_id))
        super().update_connector_output(connector_output)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, Params | None]:
        self._refused.discard(request.request_id)
        self._loading.pop(request.request_id, None)  # Recovery from a fault reports no end of a read.
        status = request.status
        if (request.kv_transfer_params or {}).get("do_remote_decode"):
            # The stock connectors offer nothing if prefill's one token, which nobody uses, is a stop token.
            ended = status in (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)
            exact = ended and request.num_computed_tokens == request.num_prompt_tokens
            request.status = RequestStatus.FINISHED_LENGTH_CAPPED if exact else RequestStatus.FINISHED_ABORTED
        held, stock = super().request_finished_all_groups(request, block_ids)
        request.status = status
        if not held:
            return False, None
        offer = Offer(self.identity, prompt_digest(request, drop=0))
        route = self.route(request, block_ids, stock)
        self.grant(self._lease_name(offer, route))
        flags = {"do_remote_prefill": True, "do_remote_decode": False}
        return True, route | msgspec.to_builtins(offer) | flags

    def get_kv_connector_stats(self) -> Stats | None:
        return self.events.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> Metrics:
        return Metrics(*args, **kwargs)


def conv_rows(config: "VllmConfig") -> int:
    return int(config.model_config.hf_text_config.linear_attn_config["short_conv_kernel_size"]) - 1


def can_hand_over(request: Request) -> bool:
    """One token leaves prefill nothing to do, and prompt logprobs make decode compute the prompt anyway."""
    has_tokens = request.prompt_token_ids is not None and request.prompt_embeds is None
    return has_tokens and request.num_prompt_tokens > 1 and not request.skip_reading_external_kv


def prompt_digest(request: Request, drop: int) -> str:
    """All that the state depends on, less the prompt's last `drop` tokens, and whose cache it is for."""
    digest = hashlib.sha256(array("q", (request.prompt_token_ids or [])[: request.num_prompt_tokens - drop]))
    images = [(feature.identifier, feature.mm_position.offset) for feature in request.mm_features]
    adapter = request.lora_request and request.lora_request.lora_name
    digest.update(repr((images, adapter, request.prompt_embeds is None, request.cache_salt)).encode())
    return digest.hexdigest()
