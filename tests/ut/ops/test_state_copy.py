"""The state copy, on numbered values in pages that the two kinds of state share."""

import mmap
from functools import partial

import pytest
import torch

from tests.support.ops.kda_case import int32
from vllm_ascend_k3 import ops
from vllm_ascend_k3.bench.model import modelled
from vllm_ascend_k3.layers.state_copy import StateCopy
from vllm_ascend_k3.ops.state_copy import ascendc
from vllm_ascend_k3.ops.state_copy.operators import StateMoves, StatePools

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


def numbered(layers, slots, *shape, dtype):
    """Each layer in an allocation of its own, with gaps between its rows and between its slots."""
    padded = (slots, shape[0] + 1, shape[1] + 3) if len(shape) == 2 else (slots, shape[0] + 1, *shape[1:])
    bases = [torch.randn(padded).to(dtype) for _ in range(layers)]
    return bases, [base[:, 1:, : shape[1]] for base in bases]


def many_moves(layers, rows, channels, state_shape, dtype=torch.bfloat16):
    """The memory, and the arguments. Each request has a count of drafts of its own, and every third stays."""
    requests, columns = min(rows, 4) + 1, min(rows, 4) + 2
    conv_bases, convs = numbered(layers, requests * columns, rows, channels, dtype=dtype)
    state_bases, states = numbered(layers, requests * columns, *state_shape, dtype=torch.float32)
    tables = [torch.randperm(requests * columns).int().view(columns, requests).T for _ in range(layers)]
    order = torch.arange(requests)
    moves = order.flip(0), order * 0 + 1, (order + 1) % 3, order % (requests - 1)
    return conv_bases + state_bases, (convs, states, tables, *moves)


def block_ends():
    """Every request has its state moved within column 1. The counts are new for each call."""
    *pools, requests, columns, _, _ = many_moves(1, 4, 64, (1, 8, 8))[1]
    mover = StateCopy(*pools, 16, -1)
    return lambda: mover.save_block_ends(requests, columns, columns.int() * 3, columns * 32)


MUTATION_CASES = [lambda: partial(ops.npu_state_copy, *many_moves(2, 4, 64, (1, 8, 8))[1]), block_ends]


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1, (1, 1, 1)),
        (2, 18, 2304, (3, 50, 67)),  # Fifteen drafts. A row is several strips, and nothing is whole tiles.
        (2, 64, 131, (1, 2, 3), torch.float32),
        (69, 3, 70, (1, 4, 4)),  # A core's tiles reach into a second layer.
    ],
    ids=str,
)
def test_any_sizes_in_separate_allocations(twin_backend, sizes):
    (memory, arguments), (want, (convs, states, tables, *moves)) = (
        torch.manual_seed(0) and many_moves(*sizes) for _ in range(2)
    )
    for conv, state, table in zip(convs, states, tables, strict=True):
        for slots, source, target, n in zip(table, *moves[1:], strict=True):
            conv[slots[target], : conv.shape[1] - n] = conv[slots[source], n:].clone()
            state[slots[target]] = state[slots[source + n]].clone()
    ops.npu_state_copy(*arguments)
    torch.testing.assert_close(memory, want, rtol=0, atol=0)


def test_layers_that_lie_terabytes_apart_are_copied_and_modelled(twin_backend):
    """One is on the heap, and one is mapped."""
    states = [
        torch.arange(2.0),
        torch.frombuffer(mmap.mmap(-1, 8), dtype=torch.float32).copy_(torch.arange(2)),
    ]
    pools = list(torch.zeros(2, 2, 1, 1)), [x.view(2, 1, 1, 1) for x in states], [int32([[0, 1]])] * 2
    with modelled(computes=True) as timing:
        ops.npu_state_copy(*pools, *map(int32, ([0], [1], [0], [0])))
    assert [x.tolist() for x in states] == [[1, 1]] * 2 and len(timing.launches) == 1


def test_pools_that_are_kept_read_each_steps_tables_and_no_layers_address(twin_backend, monkeypatch):
    cache, expected = (torch.manual_seed(0) and Cache() for _ in range(2))
    pools, asked = StatePools(*cache.arguments()), []
    data_ptr = torch.Tensor.data_ptr
    for step in range(2):
        indices = [step], [0] * 4, [3] * 4, [1] * 4
        with monkeypatch.context() as counting:
            counting.setattr(torch.Tensor, "data_ptr", lambda x: asked.append(x.dim()) or data_ptr(x))
            asked.clear()
            pools.copy(StateMoves(*map(int32, indices), True, 0))
        expected.copy(*indices)
        for table in (*cache.tables[:2], *expected.tables[:2]):
            table.copy_(table.flip(1))
    assert torch.equal(cache.pages, expected.pages)
    assert sorted(asked) == [1, 1, 1, 1, 1, 2]  # The five lists by request, and the offsets.


@pytest.mark.parametrize("column", range(3))
@pytest.mark.parametrize("offset", [-4, 4])
def test_a_layer_whose_offset_leaves_its_operand_is_skipped(twin_backend, monkeypatch, column, offset):
    """Only a caller of the C function can pass one."""
    memory, arguments = many_moves(1, 2, 16, (1, 4, 4))
    before = [x.clone() for x in memory]
    monkeypatch.setattr(ascendc, "offset_table", lambda *_: offset * torch.eye(3).long()[column])
    ops.npu_state_copy(*arguments)
    torch.testing.assert_close(memory, before, rtol=0, atol=0)


def test_conv_states_that_the_kernel_does_not_take(twin_backend):
    with pytest.raises(ValueError, match="channels lie side by side"):
        Cache(channel_first=True).copy([0], [0] * 4, [1] * 4, [0] * 4)
    with pytest.raises(ValueError, match=r"65 rows, .* up to 64"):
        ops.npu_state_copy(*many_moves(1, 65, 2, (1, 1, 1))[1])


@pytest.mark.parametrize(("dtype", "channel_first"), [(torch.float32, False), (torch.bfloat16, True)])
@pytest.mark.parametrize("in_place", [False, True])
def test_each_request_moves_its_accepted_state(backend, dtype, channel_first, in_place):
    channel_first &= not backend.startswith("ascendc")  # Its kernel refuses that layout, as tested above.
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


@pytest.mark.parametrize(
    ("column", "accepted", "computed", "move", "count"),
    [
        (0, 3, 15, None, 3),  # No block has ended.
        (1, 3, 19, None, 3),  # One ended before this step.
        (1, 3, 18, (0, 0), 3),  # The step's first token ended it.
        (1, 3, 17, (0, 1), 3),
        (0, 3, 16, (0, 2), 1),  # Its last token did, in the state's own column.
        (1, 3, 34, None, 1),  # Its first token did, so the state is where it belongs.
    ],
)
def test_a_blocks_last_state_is_saved_after_a_step(backend, column, accepted, computed, move, count):
    """In blocks of 16. A `move` is a target column and the accepted drafts. Only request 2 takes part."""
    cache, expected = (torch.manual_seed(0) and Cache() for _ in range(2))
    for conv, state, table in zip(bits(expected.conv), bits(expected.state), cache.tables, strict=True):
        if move:
            slots, (target, n) = table[2], move
            conv[slots[target], : ROWS - n] = conv[slots[column], n:].clone()
            state[slots[target]] = state[slots[column + n]].clone()
    columns, counts, tokens = (int32([value] * 4) for value in (column, accepted, computed))
    StateCopy(*cache.arguments(), 16, 0).save_block_ends(torch.tensor([-1, 2]), columns, counts, tokens)
    assert torch.equal(cache.pages, expected.pages)
    assert counts.tolist() == [accepted, accepted, count, accepted]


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
