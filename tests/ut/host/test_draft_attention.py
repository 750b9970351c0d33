"""A draft's block against attention written out token by token, in a cache that is otherwise NaN."""

import pytest
import torch

from vllm_ascend_k3.platforms.host.attention import HostMLAMetadata, Request, attend
from vllm_ascend_k3.platforms.host.grouped_attention import GroupedAttentionImpl

LENGTH, BLOCK, PAGE = 13, 3, 4


def by_definition(query, keys, values, position, causal, window):
    seen = [j for j in range(LENGTH) if (j <= position or not causal) and abs(position - j) < (window or 99)]
    return (keys[seen] @ query).softmax(0) @ values[seen]


@pytest.mark.parametrize("window", [None, 1, 2, 5, 40])
@pytest.mark.parametrize("causal", [False, True])
def test_grouped_queries(causal, window):
    query, (keys, values) = torch.randn(BLOCK, 6, 8), torch.randn(2, LENGTH, 2, 8)
    attention, pages = GroupedAttentionImpl(6, 8, 0.5, 2, None, window, "auto"), torch.tensor([3, 0, 4, 1])
    cache, positions = torch.full((5, 2, PAGE, 16), torch.nan), torch.arange(LENGTH)
    behind = positions <= LENGTH - BLOCK - (window or 99)
    slots = (pages[positions // PAGE] * PAGE + positions % PAGE).masked_fill(behind, -1)
    attention.do_kv_cache_update(None, keys, values, cache, slots)
    batch = HostMLAMetadata([Request(slice(0, BLOCK), LENGTH, pages, causal)], BLOCK, BLOCK, 1)
    out = attention.forward(None, query, None, None, cache, batch, torch.empty_like(query))
    for t, head in ((t, head) for t in range(BLOCK) for head in range(6)):
        operands = 0.5 * query[t, head], keys[:, head // 3], values[:, head // 3]
        torch.testing.assert_close(out[t, head], by_definition(*operands, LENGTH - BLOCK + t, causal, window))


def test_latents_without_a_causal_mask():
    query, keys, out = torch.randn(BLOCK, 1, 8), torch.randn(LENGTH, 8), torch.empty(BLOCK, 1, 6)
    attend(query, keys, out, causal=False)
    for t in range(BLOCK):
        torch.testing.assert_close(out[t, 0], by_definition(query[t, 0], keys, keys[:, :6], t, False, None))
