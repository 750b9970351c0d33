"""The handoff over vLLM's Mooncake connector, and the only module that knows its private parts.

Its bootstrap server, side channel, leases, memory registration and failure reports are used as they
are. Its copy is not: prefill would write whole pages, which fits only equal shards and block sizes,
to addresses that decode names. Here decode reads, and then sends the stock request for no blocks,
which releases them, and fails unless prefill holds a lease of that name.
"""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any

import msgspec
import zmq
from cachetools import LRUCache
from msgspec import Meta
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector as stock
from vllm.platforms import current_platform
from vllm.utils.network_utils import get_ip, make_zmq_path, make_zmq_socket
from vllm.v1.request import Request

from vllm_ascend_k3.kv_transfer import pool
from vllm_ascend_k3.kv_transfer.handoff import BaseRoute, Handoff, Params, conv_rows
from vllm_ascend_k3.kv_transfer.lease import invalid_reason, key_of, valid_keys
from vllm_ascend_k3.kv_transfer.metrics import Events, Stats
from vllm_ascend_k3.kv_transfer.peer_threads import MAX_PEERS, PeerExecutor
from vllm_ascend_k3.kv_transfer.peers import Peers, host_of
from vllm_ascend_k3.kv_transfer.plan import Job, RankCache, Shard, TransferError, plan
from vllm_ascend_k3.kv_transfer.reader import Reader, use_tcp
from vllm_ascend_k3.kv_transfer.settings import Settings
from vllm_ascend_k3.patching import patched

MAX_REPLY_BYTES = 16 << 20  # K3's description takes 12 KiB.


class Route(BaseRoute):
    remote_bootstrap_addr: Annotated[str, Meta(pattern=r"^http://[\w.:\[\]-]+:\d{1,5}\Z", max_length=300)]

    def host(self) -> str:
        return host_of(self.remote_bootstrap_addr)


@dataclass(slots=True)
class Pull(stock.PullReqMeta):
    job: Job | None = None


class Metadata(stock.MooncakeConnectorMetadata):
    def __init__(self, of: stock.MooncakeConnectorMetadata, granted: dict[str, str]) -> None:
        self.__dict__.update(vars(of))
        self.granted = granted


class K3MooncakeConnector(Handoff, stock.MooncakeConnector):
    route_type = Route
    lease_key = "transfer_id"

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: Any) -> None:
        pool.check_supported(vllm_config, kv_cache_config)
        if current_platform.device_type == "cpu":
            use_tcp(Settings.of(vllm_config).transfer_timeout)
            vllm_config.kv_transfer_config.kv_connector_extra_config.setdefault("mooncake_protocol", "tcp")
        self._jobs: dict[str, Job] = {}
        self._granted: dict[str, str] = {}  # Since the last step.
        with patched(stock, MooncakeConnectorWorker=Worker):  # Its constructor names the class.
            super().__init__(vllm_config, role, kv_cache_config)
        if self.connector_worker:
            self.connector_worker.events, self.connector_worker.peers = self.events, self.peers

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str:
        return pool.LAYOUT

    def layout(self) -> str:
        return "vLLM"

    def route(self, request: Request, blocks: tuple[list[int], ...], _: Params | None) -> Params:
        host, port = stock.get_mooncake_bootstrap_addr(self._vllm_config)
        address = make_zmq_path("http", get_ip() if host == "127.0.0.1" else host, port)
        tables = pool.block_tables(self._kv_cache_config, blocks)
        route = Route(request.kv_transfer_params["transfer_id"], self.engine_id, tables, address)
        return msgspec.structs.asdict(route)

    def grant(self, name: str) -> None:
        self._granted[key_of(name)] = name

    def update_state_after_alloc(self, request: Request, blocks: Any, num_external_tokens: int) -> None:
        if num_external_tokens:
            end = request.num_prompt_tokens - 1
            self._jobs[request.request_id] = Job(
                range(end - num_external_tokens, end),
                pool.block_tables(self._kv_cache_config, blocks.get_block_ids()),
                request.kv_transfer_params["remote_block_ids"],
            )
        super().update_state_after_alloc(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Metadata:
        meta = super().build_connector_meta(scheduler_output)
        for pulls in meta.reqs_to_recv.values():
            for request_id, pull in pulls.items():
                known = {field.name: getattr(pull, field.name) for field in fields(pull)}
                pulls[request_id] = Pull(**known, job=self._jobs.pop(request_id, None))
        granted, self._granted = self._granted, {}
        return Metadata(meta, granted)

    def get_kv_connector_stats(self) -> Stats | None:
        if self.connector_worker and (stats := self.connector_worker.get_kv_connector_stats()):
            for ours, theirs in (("failures", "num_failed_recvs"), ("expired_leases", "num_kv_expired_reqs")):
                for count in stats.data[theirs]:
                    self.events.add(ours, count)
        return super().get_kv_connector_stats()


class Worker(stock.MooncakeConnectorWorker):
    events: Events
    peers: Peers

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        session, shard = f"{self.hostname}:{self.rpc_port}", Shard(self.tp_rank, self.tp_size)
        self._cache = pool.describe(self.kv_cache_config, kv_caches, session, shard)
        self._timeout = Settings.of(self.vllm_config).transfer_timeout
        self._reader = Reader(self.transfer_backend.engine, self._cache.memory, self._timeout)
        self._executor = PeerExecutor("k3-read", self.num_sender_workers, self._bind_sender_thread_device)
        self._described: LRUCache[tuple[str, str], RankCache] = LRUCache(MAX_PEERS)
        self._granted: dict[str, str] = {}
        super().register_kv_caches(kv_caches)

    # Prefill's side.

    async def record_send_reqs(self, metadata: Metadata) -> None:
        await super().record_send_reqs(metadata)
        granted = self._granted | metadata.granted
        self._granted = {key: name for key, name in granted.items() if key in self.reqs_need_send}

    def _renew_kv_leases(self, transfer_ids: list[str]) -> stock.MooncakeXferResponse:
        return super()._renew_kv_leases(valid_keys(self._granted, transfer_ids))

    async def send_kv_to_decode(self, identity: bytes, sock: Any, meta: stock.MooncakeXferMetadata) -> None:
        if not meta.req_blocks:
            await sock.send_multipart((identity, msgspec.msgpack.encode(self._cache)))
            return
        if any(any(blocks) for _, blocks in meta.req_blocks.values()):
            raise TransferError("a K3MooncakeConnector writes to no peer: use it on the decode server too")
        [(request_id, (name, no_blocks))] = meta.req_blocks.items()
        key = key_of(name)
        if lease := self.reqs_need_send.get(key):
            await lease.ready.wait()  # An offer may be faster than the step that brings its name here.
        if key not in self.reqs_need_send:
            self._granted.pop(key, None)
        if cause := invalid_reason(self._granted, name):
            raise TransferError(cause)
        meta.req_blocks[request_id] = key, no_blocks
        await super().send_kv_to_decode(identity, sock, meta)

    def _prepare_transfer_regions(self, meta: stock.MooncakeXferMetadata) -> tuple[list, list, None]:
        return [], [], None

    # Decode's side.

    def _build_pull_metadata(self, pull_metas: dict[str, Pull], *, include_layout: bool = False) -> Any:
        no_blocks = {name: _without_blocks(pull) for name, pull in pull_metas.items()}
        meta = super()._build_pull_metadata(no_blocks, include_layout=False)
        return msgspec.structs.replace(meta, layout_id=0)

    async def _query_bootstrap(self, remote_bootstrap_addr: str) -> None:
        with suppress(TransferError):  # The caller then finds no engine.
            await self._in_time(asyncio.shield(super()._query_bootstrap(remote_bootstrap_addr)))

    async def _send_heartbeat_to_worker(self, worker_addr: str, payload: bytes) -> None:
        with suppress(TransferError):  # The read will say why.
            self.peers.check(host_of(worker_addr))
            await super()._send_heartbeat_to_worker(worker_addr, payload)

    def receive_kv(self, remote_engine_id: str, pull_metas: dict[str, Pull]) -> None:
        try:
            super().receive_kv(remote_engine_id, pull_metas)
        except Exception as error:  # It would end a task that nobody awaits.
            self._handle_failed_recv(pull_metas, list(pull_metas), f"the peer's ranks do not fit: {error!r}")

    async def receive_kv_from_single_worker(self, worker_addr: str, pull_metas: dict[str, Pull]) -> None:
        await asyncio.gather(*(self._receive(worker_addr, pull) for pull in pull_metas.values()))

    async def _receive(self, address: str, pull: Pull) -> None:
        key = pull.remote_engine_id, address
        try:
            if pull.job:
                peer, ours = await self._peer(*key), await self._layers_from(*key)
                # No timeout here: the blocks are Mooncake's until it returns.
                if ours.layers:
                    reading = self._executor.submit(peer.session, self._read, ours, peer, pull.job)
                    await asyncio.wrap_future(reading)
            await self._release(address, pull)
        except Exception as error:
            self._described.pop(key, None)
            self._handle_failed_recv({pull.d_req_id: pull}, [pull.d_req_id], str(error))
            with suppress(TransferError):  # The lease will run out.
                await self._release(address, _without_blocks(pull))

    async def _peer(self, engine: str, address: str) -> RankCache:
        peer = self._described.get((engine, address)) or await self._in_time(self._describe(address))
        self._described[engine, address] = peer
        return peer

    async def _layers_from(self, engine: str, address: str) -> RankCache:
        """Our cache, less what the peer's other stages have. A layer that none has fails the plan."""
        chosen = self._select_remote_workers(engine)
        layers = dict(self._cache.layers)
        for rank in chosen:
            stages = self._remote_worker_addrs(engine, {rank: chosen[rank]})
            for other in set(stages) - {address} if address in stages else ():
                for name in (await self._peer(engine, other)).layers:
                    layers.pop(name, None)
        return msgspec.structs.replace(self._cache, layers=layers)

    async def _describe(self, address: str) -> RankCache:
        self.peers.check(host_of(address))
        with (
            make_zmq_socket(self.async_zmq_ctx, address, zmq.DEALER, bind=False, linger=0) as sock,
            stock._lost_peer_monitor(sock) as monitor,
        ):
            await sock.send(msgspec.msgpack.encode(self._build_pull_metadata({})))
            reply = await stock._recv_unless_lost(sock, monitor)
        if reply is None or len(reply) > MAX_REPLY_BYTES:
            raise TransferError(f"{address} did not describe its cache")
        return msgspec.msgpack.decode(reply, type=RankCache)

    def _read(self, ours: RankCache, peer: RankCache, job: Job) -> None:
        self.peers.check(host_of(peer.session))
        ranges = plan(ours, peer, job, conv_rows(self.vllm_config))
        with self.events.reading(int(ranges[:, 2].sum())):
            self._reader.read(peer.session, ranges)

    async def _release(self, address: str, pull: Pull) -> None:
        """Also reports the request to the scheduler, as loaded or as failed."""
        self.peers.check(host_of(address))
        await self._in_time(super().receive_kv_from_single_worker(address, {pull.d_req_id: pull}))

    async def _in_time(self, step: Coroutine[Any, Any, Any] | asyncio.Future[Any]) -> Any:
        try:
            return await asyncio.wait_for(step, self._timeout)
        except TimeoutError:
            raise TransferError(f"the peer did not answer in {self._timeout} s") from None


def _without_blocks(pull: Any) -> Pull:
    """The stock worker reports nothing to the scheduler for such a pull."""
    return replace(pull, local_block_ids=[])
