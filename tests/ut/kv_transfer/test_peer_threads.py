"""Each peer's own threads."""

import threading

from vllm_ascend_k3.kv_transfer import peer_threads


def test_a_forgotten_peers_thread_finishes_its_work_and_ends(monkeypatch):
    monkeypatch.setattr(peer_threads, "FORGET_AFTER_S", 0)
    pools, thawed = peer_threads.PeerExecutor("test"), threading.Event()
    stuck = pools.submit("frozen", lambda: thawed.wait() and threading.current_thread())
    assert pools.submit("healthy", int).result(timeout=60) == 0 and not stuck.done()
    thawed.set()
    thread = stuck.result(timeout=60)
    thread.join(60)
    assert not thread.is_alive()


def test_a_peer_keeps_its_thread():
    pools = peer_threads.PeerExecutor("test")
    first, second = (pools.submit("peer", threading.current_thread).result() for _ in range(2))
    assert first is second
