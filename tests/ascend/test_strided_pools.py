"""What we do to a strided pool with torch's own operators must not copy all of it on a device."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.ops import prolog_case
from vllm_ascend_k3 import ops
from vllm_ascend_k3.spec_decode.placeholders import start_padded_prompts_as_decodes

pytestmark = pytest.mark.chips("a3")  # None of this depends on the chip.


def strided(x):
    """The same values with a mebibyte between the slots, where a cache has the pages' other contents."""
    return torch.empty_strided(x.shape, (1 << 20, *x.stride()[1:]), dtype=x.dtype).copy_(x)


def test_a_padded_prompt_gets_zeros_in_its_own_slots_only(chip):
    pools = [strided(torch.ones(4, 3, 8)) for _ in range(4)]
    tables = [torch.tensor(rows, dtype=torch.int32) for rows in ([[1], [2], [3]], [[3], [1], [2]])]
    batch = SimpleNamespace(
        is_prefilling_np=np.array([True, False, True]),
        num_draft_tokens_per_req=np.array([2, 2, 2]),
        prefill_runs_as_decode_np=np.zeros(3, dtype=bool),
        idx_mapping_np=np.array([2, 0, 1]),
    )
    start_padded_prompts_as_decodes(batch, pools[:2], pools[2:], tables)
    assert batch.prefill_runs_as_decode_np.tolist() == [True, False, True]
    assert [pool.mean((1, 2)).tolist() for pool in pools] == [[1, 1, 0, 0], [1, 0, 0, 1]] * 2


@pytest.fixture
def torch_backend(chip, monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_K3_BACKEND", "torch")


@pytest.mark.parametrize("cache_mode", ["PA_BSND", "PA_NZ"])
def test_the_prolog_in_torch(torch_backend, cache_mode):
    arguments = prolog_case.inputs(20, cache_mode=cache_mode)
    prolog_case.run_and_compare(arguments | {x: strided(arguments[x]) for x in ("kv_cache", "kr_cache")})


def test_the_decode_attention_in_torch(torch_backend):
    queries = [torch.randn(2, 4, width) for width in (512, 64)]
    caches = [torch.randn(4, 16, 1, width) for width in (512, 64)]
    rest = torch.tensor([[2, 0], [3, 1]], dtype=torch.int32), torch.tensor([20, 7]), 0.05
    want = ops.npu_mla_decode(*queries, *caches, *rest)
    assert torch.equal(ops.npu_mla_decode(*queries, *map(strided, caches), *rest), want)


@pytest.mark.parametrize(
    "statement",
    [
        "pool[slots]",
        "pool[slots] = 0",
        "pool.index_select(0, slots)",
        "pool.index_fill_(0, slots, 0)",
        "pool.index_copy_(0, slots, pool[:1].clone())",
    ],
)
def test_the_mock_refuses_it_of_our_code_only(chip, statement):
    names = {"pool": strided(torch.ones(3, 4)), "slots": torch.tensor([1])}
    exec(statement, names | {"__name__": "vllm_ascend.any"})
    with pytest.raises(RuntimeError, match="would copy all"):
        exec(statement, names | {"__name__": "vllm_ascend_k3.any"})
