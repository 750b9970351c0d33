"""Our own worker for the handoff on Ascend.

vllm-ascend's transport and its mapping of MLA pages, with pipeline and context parallelism, are used as
they are. The KDA state goes by our plan, since the stock one needs the same draft length on both sides.
Each peer has a queue of its own, and every read is checked before it starts.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

import numpy as np
from cachetools import TTLCache
from vllm.v1.kv_cache_interface import MambaSpec, MLAAttentionSpec
from vllm_ascend import platform
from vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake import pull_worker
from vllm_ascend.worker.sentinel import mooncake_recovery

from vllm_ascend_k3.kv_transfer import ascend_pages
from vllm_ascend_k3.kv_transfer.ascend_handoff import AscendHandoff, ConfirmingReceiver
from vllm_ascend_k3.kv_transfer.handoff import conv_rows
from vllm_ascend_k3.kv_transfer.metrics import Events
from vllm_ascend_k3.kv_transfer.peer_threads import FORGET_AFTER_S, MAX_PEERS, PeerExecutor
from vllm_ascend_k3.kv_transfer.peers import Peers, host_of
from vllm_ascend_k3.kv_transfer.plan import (
    KdaLayer,
    Shard,
    TransferError,
    View,
    check_blocks,
    state_ranges,
)
from vllm_ascend_k3.kv_transfer.reader import Reader, wait_for_the_transport
from vllm_ascend_k3.kv_transfer.settings import Settings

_stock_recovery = mooncake_recovery._transfer_recovery_handlers


def _recovery(worker: Any, require_supported: bool = True) -> Any:
    """After a device fault vllm-ascend rebuilds Mooncake's engine, for workers whose exact type it knows."""
    if isinstance(worker, Worker):
        return Worker.release_engine, Worker.restore_engine
    return _stock_recovery(worker, require_supported)


mooncake_recovery._transfer_recovery_handlers = _recovery


class K3MooncakeConnector(AscendHandoff):
    def _create_worker(self, vllm_config: Any, kv_cache_config: Any) -> "Worker":
        wait_for_the_transport()
        worker = Worker(vllm_config, str(self.engine_id), kv_cache_config)
        worker.events, worker.peers = self.events, self.peers
        return worker


class Worker(pull_worker.MooncakePullConnectorWorker):
    events: Events
    peers: Peers

    def _register_transfer_buffers(self, ptrs: list[int], lengths: list[int]) -> None:
        self._memory = list(zip(ptrs, lengths, strict=True))
        super()._register_transfer_buffers(ptrs, lengths)

    def _create_recving_thread(self, ready_event: Any) -> "Dispatcher":
        timeout = Settings.of(self.vllm_config).transfer_timeout

        def new_receiver() -> Receiver:
            receiver: Receiver = self._build_recving_thread(
                Receiver, ready_event, events=self.events, timeout=timeout
            )
            receiver.engine = _CheckedEngine(
                Reader(self.engine, self._memory, timeout), self.events, self.peers
            )
            return receiver

        dispatcher: Dispatcher = self._build_recving_thread(
            Dispatcher, ready_event, new_receiver=new_receiver
        )
        return dispatcher

    def release_engine(self, timeout: float) -> None:
        """Waits for every read, and lets go of the engine. Raises if that takes over `timeout` seconds."""
        deadline = time.monotonic() + timeout
        if self._recving_thread is not None:
            for receiver in self._recving_thread.take_receivers():
                owner = SimpleNamespace(engine=self.engine)  # The stock code empties it.
                left = max(deadline - time.monotonic(), 0)
                mooncake_recovery.release_mooncake_transfer_resources(owner, receiver, left)
        mooncake_recovery._release_pull_transfers(self, timeout)

    def restore_engine(self) -> None:
        mooncake_recovery._restore_pull_transfers(self)


class Dispatcher(pull_worker.MooncakePullRecvingThread):
    """Gives each peer a receiver, since the stock one has one queue and one pool of readers for all.

    A receiver also keeps its own description of the peer, so the server that is read confirms the lease.
    """

    def __init__(self, new_receiver: Callable[[], "Receiver"], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._new_receiver = new_receiver
        self._receivers: TTLCache[tuple[str, int], Receiver] = TTLCache(MAX_PEERS, FORGET_AFTER_S)
        self._alive: WeakSet[Receiver] = WeakSet()  # One that is forgotten may still be reading.
        self._executor = PeerExecutor(
            "k3-receive", initializer=partial(platform.NPUPlatform.set_device, self.device)
        )

    def add_requests(self, engine_id: str, requests: dict[str, Any]) -> None:
        by_peer: dict[tuple[str, int], dict[str, Any]] = defaultdict(dict)
        for request_id, request in requests.items():
            by_peer[request.remote_host, request.remote_port][request_id] = request
        for peer, its_requests in by_peer.items():
            if (receiver := self._receivers.get(peer)) is None:
                receiver = self._new_receiver()
                receiver.finished_requests = self.finished_requests
                self._alive.add(receiver)
            self._receivers[peer] = receiver  # Starts its time anew.
            receiver.add_requests(engine_id, its_requests)
            self._executor.submit(peer, receiver._process_next)

    def take_receivers(self) -> list["Receiver"]:
        """Later requests get new ones."""
        receivers = list(self._alive)
        self._receivers.clear()
        self._alive.clear()
        return receivers


class _CheckedEngine:
    """What the stock receiver needs of Mooncake's engine."""

    def __init__(self, reader: Reader, events: Events, peers: Peers) -> None:
        self._reader, self._events, self._peers = reader, events, peers

    def batch_transfer_sync_read(self, session: str, *columns: list[int]) -> int:
        self._peers.check(host_of(session))
        with self._events.reading(sum(columns[2])):
            self._reader.read(session, np.array(columns, np.int64).T)
        return 0


class Receiver(ConfirmingReceiver):
    """Never started: its peer's executor works off its queue."""

    def _submit_transfer_group(
        self, engine_id: str, peer: Any, requests: dict[str, Any], *args: Any
    ) -> tuple[dict[Any, Any], Exception | None]:
        try:
            for stage in peer.metadata_by_pp_rank.values():
                for request in requests.values():
                    self._check_offer(request, stage)
        except Exception as error:  # If it were raised, the request would never be reported.
            return {}, error
        return super()._submit_transfer_group(engine_id, peer, requests, *args)

    def _check_offer(self, request: Any, stage: Any) -> None:
        """The stock code reads any block that it is told to, and as few as it is given."""
        tokens = request.local_num_prompt_tokens - 1
        if request.remote_num_prompt_tokens != tokens:
            raise TransferError(f"the offer has {request.remote_num_prompt_tokens} tokens, not {tokens}")
        check_blocks(request.remote_block_ids, stage.num_blocks)
        for index, name in enumerate(stage.layer_names):
            pages = len(request.remote_block_ids[stage.group_indices[index]])
            room = pages * stage.layer_block_sizes[index] * stage.layer_dcp_sizes[index]
            if room < tokens and self._holds_every_token(name):
                raise TransferError(f"the offer's {pages} pages cannot hold {tokens} tokens")
            self._check_layout(name, stage.block_shapes[index])

    def _check_layout(self, layer: str, their_shapes: Sequence[Sequence[int]]) -> None:
        """The handshake names only the target's. The stock code compares no more than lengths."""
        spec = self.layer_name_to_spec_index.get(layer)
        if spec is None or not isinstance(self.kv_cache_specs[spec], MLAAttentionSpec):
            return
        ours = ascend_pages.page_layout(self.block_shapes[self.layer_names.index(layer)])
        if ours != (theirs := ascend_pages.page_layout(their_shapes)):
            raise TransferError(
                f"the peer's {layer} has {theirs} pages, and ours {ours}. {ascend_pages.ADVICE}"
            )

    def _holds_every_token(self, layer: str) -> bool:
        if (index := self.layer_name_to_group_index.get(layer)) is None:
            return False
        group = self.kv_cache_config.kv_cache_groups[index]
        return not (isinstance(group.distinct_specs[0], MambaSpec) or group.sliding_window_reach)

    def _append_mamba_transfer_addresses(
        self,
        spec: MambaSpec,
        pcp_rank: int,
        tp_rank: int,
        tp_size: int,
        entries: dict[tuple[int, int], list[tuple[str, list[int], list[int]]]],
        stage: Any,
        *columns: list[int],
    ) -> None:
        pcp_size = len(stage.metadata_by_pcp_rank)
        us = Shard(self.tp_rank * self.pcp_size + self.pcp_rank, self.tp_size * self.pcp_size)
        them = Shard(tp_rank * pcp_size + pcp_rank, tp_size * pcp_size)
        their_bases = stage.metadata_by_pcp_rank[pcp_rank].metadata_by_tp_rank[tp_rank].kv_caches_base_addr
        rows = conv_rows(self.vllm_config)
        for (our_index, their_index), requests in entries.items():
            ours = _kda_layer(self.local_metadata, self.kv_caches_base_addr, our_index)
            theirs = _kda_layer(stage, their_bases, their_index)
            for _, [our_block], [their_block] in requests:
                for copy in state_ranges(ours, us, our_block, theirs, them, their_block, rows):
                    for column, value in zip(columns, copy, strict=True):
                        column.append(value)


def _kda_layer(metadata: Any, bases: list[list[int]], index: int) -> KdaLayer:
    """The first two views of a layer. Any others are records for replay, which stay local."""
    views = zip(
        bases[index],
        metadata.block_strides[index],
        metadata.block_shapes[index],
        metadata.block_lens[index],
        strict=True,
    )
    conv, state, *_ = (
        View(base, stride, tuple(shape), size // math.prod(shape)) for base, stride, shape, size in views
    )
    return KdaLayer(metadata.group_indices[index], conv, state)
