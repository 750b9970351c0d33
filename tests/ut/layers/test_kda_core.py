"""How the core splits a step and treats padding. The serving tests check its values."""

from collections import Counter
from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from tests.support.kda_projections import DIM, HEADS, projections
from tests.support.ops.kda_case import int32
from vllm_ascend_k3 import ops
from vllm_ascend_k3.layers.kda import KdaCore
from vllm_ascend_k3.layers.kda_step import Decodes, KdaStep, Prefills

SLOTS = 8


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def core(dtype):
    torch.manual_seed(0)
    return KdaCore(
        conv_weight=torch.randn(4, 3 * HEADS * DIM),
        norm_weight=torch.randn(DIM),
        epsilon=1e-5,
        A_log=torch.zeros(HEADS),
        dt_bias=torch.randn(HEADS * DIM) - 4,
        lower_bound=-5.0,
        conv_pool=torch.randn(SLOTS, 3, 3 * HEADS * DIM).to(dtype),
        state_pool=torch.randn(SLOTS, HEADS, DIM, DIM),
    )


def prefills_of(rows):
    slots, lengths, known = zip(*rows, strict=True)
    return Prefills(int32([0, *accumulate(lengths)]), int32(slots), torch.tensor(known))


def step(decodes=(), prefills=()):
    """`decodes` are slots, and `prefills` (slot, length, has a state)."""
    n = len(decodes)
    first = Decodes(int32(range(n + 1)), int32(decodes)) if n else None
    return KdaStep(first, prefills_of(prefills) if prefills else None, n, n)


def copy_of(core):
    return replace(core, conv_pool=core.conv_pool.clone(), state_pool=core.state_pool.clone())


def assert_same_pools(a, b):
    torch.testing.assert_close((a.conv_pool, a.state_pool), (b.conv_pool, b.state_pool))


def test_pieces_and_decodes_equal_one_pass_whatever_the_slot_held(core, dtype):
    core.conv_pool[2] = core.state_pool[2] = torch.nan
    inputs = projections(73, dtype)
    whole = core(*inputs, step(prefills=[(1, 73, False)]))
    plan = [(0, 1, step(prefills=[(2, 1, False)])), (1, 70, step(prefills=[(2, 69, True)]))]
    plan += [(t, t + 1, step([2])) for t in range(70, 73)]
    pieces = torch.cat([core(*(x[start:end] for x in inputs), batch) for start, end, batch in plan])
    limit = 1e-5 if dtype == torch.float32 else 1e-2
    for found, expected in ((pieces.float(), whole.float()), (core.state_pool[2], core.state_pool[1])):
        assert (found - expected).norm() < limit * expected.norm()


def test_a_mixed_step_equals_its_requests_alone(core, dtype):
    alone, inputs = copy_of(core), projections(12, dtype)
    together = core(*inputs, step([4, 1], [(6, 1, False), (3, 7, True)]))
    plan = [(0, 1, step([4])), (1, 2, step([1]))]
    plan += [(2, 3, step(prefills=[(6, 1, False)])), (3, 10, step(prefills=[(3, 7, True)]))]
    expected = torch.cat([alone(*(x[start:end] for x in inputs), batch) for start, end, batch in plan])
    torch.testing.assert_close(together[:10], expected)
    assert not together[10:].any()
    assert_same_pools(core, alone)


def test_a_prefill_between_decodes_needs_no_gather(core, dtype):
    alone, inputs = copy_of(core), projections(8, dtype)
    decodes = Decodes(int32([0, 1, 2, 3]), int32([4, 0, 1]))
    prefills = prefills_of([(6, 1, False), (0, 1, True), (3, 5, True)])
    together = core(*inputs, KdaStep(decodes, prefills, decode_end=3, prefill_start=1))
    order = [0, 2, 1, 3, 4, 5, 6, 7]
    expected = alone(*(x[order] for x in inputs), step([4, 1], [(6, 1, False), (3, 5, True)]))
    torch.testing.assert_close(together[order], expected)
    assert_same_pools(core, alone)


@pytest.mark.parametrize("live", [[], [5, 2, 7]])
@pytest.mark.parametrize("padding", [0, -1])
def test_padding_rows_touch_no_state_and_give_zeros(core, dtype, live, padding):
    unpadded, inputs, n = copy_of(core), projections(8, dtype), len(live)
    for x in inputs:
        x[n:] = torch.nan
    out = core(*inputs, step(live + [padding] * (8 - n)))
    torch.testing.assert_close(out[:n], unpadded(*(x[:n] for x in inputs), step(live)))
    assert not out[n:].any()
    assert_same_pools(core, unpadded)


@pytest.mark.parametrize("overlap", [0, 1])
def test_a_mixed_step_fills_the_callers_buffer(core, dtype, overlap):
    inputs, out = projections(9, dtype), torch.full((9, HEADS, DIM), torch.nan, dtype=dtype)
    prefills = prefills_of([(0, 1, True)] * overlap + [(3, 5, True)])
    mixed = KdaStep(step([4, 1]).decodes, prefills, decode_end=2, prefill_start=2 - overlap)
    want = copy_of(core)(*inputs, step([4, 1], [(3, 5, True)]))
    assert core(*inputs, mixed, out) is out and torch.equal(out, want)
    assert not core(*inputs, KdaStep(), out).any()


@pytest.mark.parametrize("dtype", [torch.bfloat16])
def test_a_decode_step_into_the_callers_buffer_is_one_launch(core, dtype):
    """On a device, torch launches nothing for a view or an allocation."""
    inputs, decodes, out = projections(2, dtype), step([4, 1]), torch.empty(2, HEADS, DIM, dtype=dtype)
    before = Counter(ops.launch_counts())
    with torch.autograd.profiler.profile() as profile:
        core(*inputs, decodes, out)
    assert Counter(ops.launch_counts()) - before == {("kda_decode", "ascendc"): 1}
    called = {event.name[6:] for event in profile.function_events if event.name.startswith("aten::")}
    views = {"_reshape_alias", "alias", "as_strided", "flatten", "select", "slice", "unsqueeze", "view"}
    assert called - views == {"empty", "new_empty"}


def on_meta(holder):
    tensors = {name: value for name, value in vars(holder).items() if torch.is_tensor(value)}
    return replace(holder, **{name: tensor.to("meta") for name, tensor in tensors.items()})


def test_a_step_reads_no_value_back(core, dtype):
    """Meta tensors have no values, so a read or a data-dependent shape would raise."""
    inputs, mixed = [x.to("meta") for x in projections(9, dtype)], step([4, 1], [(3, 7, True)])
    mixed = replace(mixed, decodes=on_meta(mixed.decodes), prefills=on_meta(mixed.prefills))
    assert on_meta(core)(*inputs, mixed).shape == (9, HEADS, DIM)
