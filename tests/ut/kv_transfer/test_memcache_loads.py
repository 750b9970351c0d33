"""Which failed loads from MemCache may still write to their blocks."""

import pytest

from vllm_ascend_k3.kv_transfer.memcache_loads import MemCacheLoads

KEYS = ["a", "b"]


def answering(answer):
    def call(*_):
        if isinstance(answer, Exception):
            raise answer
        return answer

    return call


@pytest.mark.parametrize("found", [[1, 0], [1, -3007], [-3004, -3004], [-3000], [], RuntimeError()], ids=repr)
def test_no_copy_starts_unless_every_key_is_there(found):
    loads = MemCacheLoads(answering(found), lambda *_: pytest.fail("a copy was started"))
    assert loads.get(KEYS, [], []) is None and not loads.had_fault


@pytest.mark.parametrize(
    ("codes", "is_fault"),
    [([0, 0], False), ([0, -3000], False), *((x, True) for x in ([0, -1], [-7, 0], [0, 507], [0], None))],
    ids=repr,
)
def test_only_known_codes_clear_a_load_that_has_started(codes, is_fault):
    answers = iter([codes, [0, 0]])
    loads = MemCacheLoads(answering([1, 1]), lambda *_: next(answers))
    assert loads.get(KEYS, [], []) == codes
    assert loads.get(KEYS, [], []) == [0, 0] and loads.had_fault == is_fault


def test_a_get_that_raises_is_a_fault():
    loads = MemCacheLoads(answering([1, 1]), answering(RuntimeError()))
    with pytest.raises(RuntimeError):
        loads.get(KEYS, [], [])
    assert loads.had_fault
