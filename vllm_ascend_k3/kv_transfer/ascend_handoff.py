"""The handoff over vllm-ascend's pull connector: its offers and leases, whichever worker reads.

The stock connector counts a read even if prefill has given the blocks to another request by then, as it
does when a lease runs out, or when the first of a request's `n` sequences has released it. Here a read
counts only if prefill then confirms its lease.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

import msgspec
import zmq
from msgspec import Meta
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorWorkerMetadata
from vllm.utils.network_utils import make_zmq_path
from vllm.v1.request import Request
from vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake import connector, pull_scheduler, pull_worker, utils

from vllm_ascend_k3.kv_transfer import ascend_pages
from vllm_ascend_k3.kv_transfer.handoff import BaseRoute, Handoff, Params
from vllm_ascend_k3.kv_transfer.handshake import Identity, Text
from vllm_ascend_k3.kv_transfer.lease import invalid_reason, key_of, valid_keys
from vllm_ascend_k3.kv_transfer.metrics import Events
from vllm_ascend_k3.kv_transfer.peer_threads import PeerExecutor
from vllm_ascend_k3.kv_transfer.plan import Positive, TransferError
from vllm_ascend_k3.logger import logger
from vllm_ascend_k3.patching import patched

# Followed by a lease's name. Prefill answers with the other, or with the reason why not.
_IS_HELD, _YES = b"k3 held? ", b"yes"


class Route(BaseRoute):
    remote_request_id: Text
    remote_host: Annotated[str, Meta(pattern=r"^[\w.:-]+\Z", max_length=300)]
    remote_port: Annotated[int, Meta(gt=0, lt=2**16)]
    remote_kv_lease_duration: Positive
    remote_num_prompt_tokens: Positive

    def host(self) -> str:
        return self.remote_host


class AscendHandoff(Handoff, connector.MooncakePullConnector):
    route_type = Route
    lease_key = "remote_request_id"

    def _create_scheduler(self, vllm_config: Any, kv_cache_config: Any) -> Any:
        releases = partial(Releases, timeout=self.settings.transfer_timeout)
        with patched(pull_scheduler, MooncakeSchedulerRecvingThread=releases):  # It names the class.
            return super()._create_scheduler(vllm_config, kv_cache_config)

    def layout(self) -> str:
        return ascend_pages.device_layout()

    def compare(self, prefill: Identity) -> tuple[str, str] | None:
        differs = super().compare(prefill)
        if differs and differs[0] == "layout" and prefill.layout.startswith(self.layout()):
            return "layout", f"{differs[1]}. {ascend_pages.ADVICE}"
        return differs

    def route(self, request: Request, blocks: tuple[list[int], ...], stock: Params | None) -> Params:
        assert stock is not None
        return stock | {"transfer_id": request.kv_transfer_params["transfer_id"]}

    def grant(self, name: str) -> None:
        self.connector_scheduler._sending_thread.granted[key_of(name)] = name

    def check_route(self, route: Route) -> None:
        # The stock scheduler would raise, and take the engine with it.
        theirs, ours = route.remote_kv_lease_duration, self.settings.kv_lease_duration
        if theirs != ours:
            raise msgspec.ValidationError(f"the peer's kv_lease_duration is {theirs}, and ours is {ours}")

    def build_connector_worker_meta(self) -> "Tick | None":
        return Tick() if self.kv_transfer_config.is_kv_producer else None

    def set_xfer_handshake_metadata(self, metadata: Any) -> None:
        self.set_xfer_handshake_metadata_pp_aware(metadata)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Any) -> None:
        with patched(pull_scheduler, MooncakeSchedulerSendingThread=Leases):  # It names the class.
            super().set_xfer_handshake_metadata_pp_aware(metadata)
        if leases := self.connector_scheduler._sending_thread:
            leases.events = self.events
        # Only the workers know the layout of a page, since they choose it layer by layer.
        pages = ascend_pages.target_layout(self.kv_cache_config, metadata.values())
        self.identity = msgspec.structs.replace(self.identity, layout=f"{self.layout()}, {pages} pages")


class Tick(KVConnectorWorkerMetadata):
    """The stock scheduler frees blocks only when a step has an output, and a lone idle rank gives none."""

    def aggregate(self, other: KVConnectorWorkerMetadata) -> "Tick":
        return self


class Leases(pull_scheduler.MooncakeSchedulerSendingThread):
    """Prefill's control thread. The stock one acknowledges a read of any blocks, even long freed."""

    events: Events

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.granted: dict[str, str] = {}

    def _run_busy_loop(self, sock: zmq.Socket) -> None:
        super()._run_busy_loop(_LeaseQuerySocket(sock, self._invalid_reason))

    def _invalid_reason(self, name: str) -> str | None:
        key = key_of(name)
        with self.state_lock:
            # Recovery from a fault empties these two and tells nobody.
            if key not in self.delayed_free_requests and key not in self.renewed_requests:
                self.granted.pop(key, None)
            return invalid_reason(self.granted, name)

    def _handle_heartbeat(self, names: Sequence[str]) -> None:
        super()._handle_heartbeat(valid_keys(self.granted, names))

    def _handle_finished_request(self, name: str) -> None:
        if cause := self._invalid_reason(name):
            logger.warning("Releasing nothing for %r: %s", key_of(name), cause)
        else:
            super()._handle_finished_request(key_of(name))

    def _mark_finished_locked(self, request_id: str) -> bool:
        self.granted.pop(request_id, None)
        return bool(super()._mark_finished_locked(request_id))

    def _log_lease_finish(self, request_id: str, expired_by: float | None = None) -> None:
        if expired_by is not None:
            self.events.add("expired_leases")
        super()._log_lease_finish(request_id, expired_by)


class _LeaseQuerySocket:
    """A socket that answers our question by itself, and hands on every other message."""

    def __init__(self, sock: zmq.Socket, check: Callable[[str], str | None]) -> None:
        self._sock, self._check, self.send_multipart = sock, check, sock.send_multipart

    def recv_multipart(self) -> list[bytes]:
        while (frames := self._sock.recv_multipart())[-1].startswith(_IS_HELD):
            cause = self._check(frames[-1].removeprefix(_IS_HELD).decode(errors="replace"))
            self.send_multipart([*frames[:-1], cause.encode() if cause else _YES])
        return frames


class Releases(pull_scheduler.MooncakeSchedulerRecvingThread):
    """Decode's control thread. The stock one waits for each peer's answer before it turns to the next."""

    def __init__(self, ready_event: threading.Event, timeout: int) -> None:
        super().__init__(ready_event)
        self._timeout, self._executor = timeout, PeerExecutor("k3-release")

    def _send_done_recving(self, host: str, port: int, name: str) -> None:
        self._executor.submit((host, port), self._release, host, port, name)

    def _release(self, host: str, port: int, name: str) -> None:
        if self.stop_event.is_set():
            return
        try:
            _ask(host, port, msgspec.msgpack.encode((pull_scheduler.DONE_RECVING_MSG, name)), self._timeout)
        except TransferError as error:
            logger.warning("The lease of %r is left to run out: %s", key_of(name), error)


class ConfirmingReceiver(pull_worker.MooncakePullRecvingThread):
    """Decode's reading thread, which asks prefill after each read."""

    def __init__(self, events: Events, timeout: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.events, self.timeout = events, timeout

    def _finish_request(self, request_id: str, request: Any, failed: bool) -> None:
        if failed:
            with self.remote_metadata_lock:  # A peer that recovers from a fault has a new address.
                self.remote_metadata.pop(request.remote_engine_id, None)
        failed = failed or not self._is_held(request)
        if failed:
            self.events.add("failures")
        super()._finish_request(request_id, request, failed)

    def _is_held(self, request: Any) -> bool:
        name = request.remote_request_id
        try:
            answer = _ask(request.remote_host, request.remote_port, _IS_HELD + name.encode(), self.timeout)
            if answer == _YES:
                return True
            cause = answer[:200].decode(errors="replace")
        except TransferError as error:
            cause = str(error)
        logger.error("Discarding what was read for %r: %s", key_of(name), cause)
        return False


def _ask(host: str, port: int, message: bytes, timeout: int) -> bytes:
    address = make_zmq_path("tcp", host, port)
    try:
        with utils.zmq_ctx(zmq.REQ, address) as sock:
            sock.sndtimeo = sock.rcvtimeo = 1000 * timeout
            sock.send(message)
            return bytes(sock.recv())
    except zmq.ZMQError:
        raise TransferError(f"{address} did not answer in {timeout} s") from None
