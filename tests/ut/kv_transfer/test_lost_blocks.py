"""The blocks of a failed load from MemCache, in vLLM's real pool."""

from types import SimpleNamespace

import pytest


def test_they_are_never_handed_out_and_too_many_stop_the_engine(host_platform):
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.outputs import KVConnectorOutput

    from vllm_ascend_k3.kv_transfer.lost_blocks import LostBlocks

    pool, held = BlockPool(11, True, 16), {}
    manager = SimpleNamespace(block_pool=pool, get_blocks=lambda name: SimpleNamespace(blocks=[held[name]]))
    lost = LostBlocks(manager, concurrency=11 / 6)

    def load(name, count, *, fails):
        held[name] = pool.get_new_blocks(count)
        lost.loading.add(name)
        # One rank reports a failure before the last has finished.
        for finished in (set(), {name}):
            lost.update(
                KVConnectorOutput(finished_recving=finished, failed_recving={name} if fails else set())
            )
        pool.free_blocks(held[name])

    load("missed", 10, fails=True)
    assert pool.get_num_free_blocks() == 10
    lost.had_fault = True
    load("good", 5, fails=False)
    load("bad", 4, fails=True)
    others = pool.get_new_blocks(pool.get_num_free_blocks())
    assert len(others) == 6 and not {x.block_id for x in others} & {x.block_id for x in held["bad"]}
    pool.free_blocks(others)
    with pytest.raises(RuntimeError, match=r"cost 5 cache blocks.*no longer fits"):
        load("one more", 1, fails=True)
