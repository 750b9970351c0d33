"""The state copy, on numbered values in pages that the two kinds of state share."""

import pytest
import torch

from tests.support.ops.kda_case import int32
from vllm_ascend_k3 import ops

LAYERS, SLOTS, ROWS, CHANNELS, HEADS, DIM = 3, 17, 6, 768, 2, 128


class Cache:
    """Each page holds a gap, a conv state, another gap and a recurrent state."""

    def __init__(self, dtype=torch.float32, channel_first=False):
        conv_words, state_words = ROWS * CHANNELS // 2, HEADS * DIM * DIM * dtype.itemsize // 4
        self.pages = torch.empty(LAYERS, SLOTS, 8 + conv_words + 8 + state_words, dtype=torch.int32)
        self.pages.view(-1).copy_(torch.randperm(self.pages.numel()) * 1021)
        _, conv, _, state = self.pages.split([8, conv_words, 8, state_words], dim=-1)
        conv = conv.view(torch.bfloat16)
        self.conv = (
            conv.unflatten(-1, (CHANNELS, ROWS)).mT if channel_first else conv.unflatten(-1, (ROWS, -1))
        )
        self.state = state.view(dtype).unflatten(-1, (HEADS, DIM, DIM))
        # Two layers share a table, as the layers of a cache group do. Slot 0 is the null slot.
        first, second = (torch.randperm(SLOTS - 1).int().view(4, 4) + 1 for _ in range(2))
        self.tables = [first, second, first]

    def arguments(self, *indices):
        return list(self.conv), list(self.state), self.tables, *map(int32, indices)

    def copy(self, *indices, **options):
        ops.npu_state_copy(*self.arguments(*indices), null_slot=0, **options)


def bits(x):
    return x.view(torch.int16 if x.dtype == torch.bfloat16 else torch.int32)


@pytest.mark.parametrize(("dtype", "channel_first"), [(torch.float32, False), (torch.bfloat16, True)])
@pytest.mark.parametrize("in_place", [False, True])
def test_each_request_moves_its_accepted_state(backend, dtype, channel_first, in_place):
    cache, expected = (torch.manual_seed(0) and Cache(dtype, channel_first) for _ in range(2))
    # Forward onto its own accepted state, backward, within one column, and a request that is not named.
    sources, targets, drafts = [0, 2, 1, 0], [2, 1, 1, 3], [2, 1, 1, 0]
    for layer, table in enumerate(cache.tables):
        conv, state = bits(expected.conv[layer]), bits(expected.state[layer])
        for request in (0, 1, 2) if in_place else (0, 1):
            slots, source, n = table[request], sources[request], drafts[request]
            conv[slots[targets[request]], : ROWS - n] = conv[slots[source], n:].clone()
            state[slots[targets[request]]] = state[slots[source + n]].clone()
    before = cache.pages.clone()
    cache.copy([2, 0, 1], sources, targets, drafts, in_place=in_place)
    assert torch.equal(cache.pages, expected.pages) and not torch.equal(cache.pages, before)


@pytest.mark.parametrize(
    ("row", "source", "target", "drafts", "slot"),
    [
        *[(row, 0, 1, 0, 5) for row in (-1, 4)],
        *[(0, column, 1, 0, 5) for column in (-1, 4)],
        *[(0, 0, column, 0, 5) for column in (-1, 4)],
        *[(0, 2, 1, drafts, 5) for drafts in (-1, 2)],
        *[(0, source, 1 - source, 0, slot) for source in (0, 1) for slot in (-1, 0, SLOTS)],
    ],
)
def test_a_value_out_of_range_moves_nothing(backend, row, source, target, drafts, slot):
    cache = Cache()
    for table in cache.tables:
        table[0, 1] = slot
    before = cache.pages.clone()
    cache.copy([row], [source] * 4, [target] * 4, [drafts] * 4)
    assert torch.equal(cache.pages, before)


def test_layers_of_another_layout_are_refused():
    cache = Cache()
    conv, state, *rest = cache.arguments([0], [0] * 4, [1] * 4, [0] * 4)
    with pytest.raises(ValueError, match=r"state_pools\[2\]: .* the layout of the first"):
        ops.npu_state_copy(conv, [*state[:2], state[2].contiguous()], *rest)
    with pytest.raises(ValueError, match="state_pools: got 2 tensors, expected one for each layer"):
        ops.npu_state_copy(conv, state[:2], *rest)


def test_opcheck():
    arguments = Cache().arguments([0], [0] * 4, [1] * 4, [1] * 4)
    pools = [[torch.randn_like(pool) for pool in pools] for pools in arguments[:2]]
    results = torch.library.opcheck(torch.ops.vllm_ascend_k3.npu_state_copy, (*pools, *arguments[2:]))
    assert set(results.values()) == {"SUCCESS"}
