"""The fused prefill's plan, on any machine, and on a GPU what only whole batches show of its kernel."""

import random
from dataclasses import replace
from itertools import chain, pairwise

import pytest
import torch

from tests.support.ops.backends import select
from tests.support.ops.kda_case import Case, K, assert_close, assert_sequences, int32, offsets, to_gpu
from tests.support.ops.triton_backend import ON_GPU
from vllm_ascend_k3.ops.kda.triton import plan, recurrences
from vllm_ascend_k3.ops.triton.launch import run

on_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
TASKS, SHARES, CHUNK = 2, 7, 32


def planned(bounds, slots, choose=False):
    """The live sequences' bounds, each share's chunks as (task, first token), and `taken`."""
    device = torch.device("cuda" if ON_GPU else "cpu")
    entries = torch.full((len(slots), plan.ENTRY.value), -1, dtype=torch.int32, device=device)
    cuts = entries.new_full((SHARES + 1, plan.CUT.value), -1)
    taken = torch.ones((), dtype=torch.bool, device=device) if choose else None
    run(
        plan.plan, (SHARES + 1,), device, entries, cuts, taken, SHARES, 9, 0, int32(slots).to(device),
        None, None, None, int32(bounds).to(device), len(slots), 5000, entries, TASKS, TASKS, 128, 32, CHUNK,
    )  # fmt: skip
    live = [(start, end) for start, end, *_ in entries.tolist() if start >= 0]
    lengths = [end - start for start, end in live for _ in range(TASKS)]
    chunks = [(task, first) for task, length in enumerate(lengths) for first in range(0, length, CHUNK)]
    places = [(task, done) for task, done, ready in cuts.tolist() if ready == 0]
    assert len(places) == SHARES + 1 and set(places) <= {*chunks, (len(lengths), 0)}
    shares = [[chunk for chunk in chunks if low <= chunk < high] for low, high in pairwise(places)]
    assert list(chain(*shares)) == (chunks if taken is None or taken else [])
    return live, shares, choose and bool(taken)


def test_the_plan_makes_equal_shares_and_cuts_a_task_once_at_most():
    _, shares, _ = planned(offsets([700, 1, 33, 400, 650, 600, 500]).tolist(), range(1, 8))
    tasks = [{task for task, _ in share} for share in shares]
    costs = [len(share) + len(own) for share, own in zip(shares, tasks, strict=True)]
    assert max(costs) <= sum(costs) / SHARES + 1
    assert {sum(task in own for own in tasks) for task in range(7 * TASKS)} == {1, 2}


def test_beside_a_long_task_the_short_ones_spread_over_more_shares():
    _, shares, _ = planned(offsets([500, 2000, 900]).tolist(), [1, 2, 3])
    assert max(map(len, shares)) <= 63 and sum(map(bool, shares)) > 2 * (16 + 63 + 29) / 63 + 1


def test_the_plan_leaves_out_padding_and_garbage_offsets():
    live, _, _ = planned([3, 40, 40, 90, 99, 200, -7, 150, 2**31 - 1], [1, 2, 0, 9, 3, 4, 5, 6])
    assert live == [(3, 40), (99, 200), (200, 5000)]


@pytest.mark.parametrize(("lengths", "want"), [([4000, 9, 9], False), ([1400, 1300, 1318], True)])
def test_the_plan_declines_a_batch_that_one_long_sequence_would_hold_up(lengths, want):
    assert planned(offsets(lengths).tolist(), [1, 2, 3], choose=True)[2] == want


@on_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tasks_that_are_cut_give_the_bits_of_whole_ones(monkeypatch, dtype):
    """Together, these sequences fill the GPU several times. Alone, none is cut."""
    select(monkeypatch, "triton-fused")
    draw = random.Random(0)
    lengths = [draw.choice([0, 1, 32, 33, 64, 65, 130, 200, 450]) for _ in range(30)]
    case, bounds = Case.random(sum(lengths), 24, key_heads=12), offsets(lengths)
    marks, resumes = int32([length // 128 * 64 for length in lengths]), torch.arange(30) % 3 > 0
    before, slots = case.states(60, dtype), torch.randperm(60).view(2, 30)
    before[slots[0, ~resumes]] = torch.nan

    def call(part, pool, cu_seqlens, slots, rows):
        options = dict(has_initial_state=resumes[rows], checkpoint_offsets=marks[rows])
        return part.through_pool("chunk", pool, cu_seqlens, slots[0], checkpoint_indices=slots[1], **options)

    pool = before.clone()
    out = call(case, pool, bounds, slots, slice(None))
    for n, (start, end) in enumerate(pairwise(bounds.tolist())):
        part, own = case[start:end], before[slots[:, n]]
        if start < end:
            alone = call(part, own, offsets([end - start]), int32([[0], [1]]), slice(n, n + 1))
            assert torch.equal(out[start:end], alone)
        torch.testing.assert_close(pool[slots[:, n]], own, rtol=0, atol=0, equal_nan=True)
        if marks[n] and n < 12:
            state = before[slots[0, n]] if resumes[n] else None
            assert_close(alone, part.definition(state)[0])
            assert_close(own[1], part[: marks[n]].definition(state)[1])


@on_gpu
def test_one_graph_replays_batches_of_both_ways(monkeypatch):
    """Only the second replay has a sequence that is too long for the fused kernel."""
    monkeypatch.setenv("VLLM_ASCEND_K3_BACKEND", "triton")
    case = Case.random(1280, 12)
    held, before = to_gpu(case), case.states(20)
    pool, cu_seqlens, slots = before.cuda(), offsets([64] * 20).cuda(), int32(range(20)).cuda()
    held.through_pool("chunk", pool, cu_seqlens, slots)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = held.through_pool("chunk", pool, cu_seqlens, slots)
    for lengths in ([100, 28] * 10, [1200, 3] + [0] * 18, [97, 0, 31, 90] * 5):
        pool.copy_(before)
        cu_seqlens.copy_(offsets(lengths))
        out.fill_(torch.nan)
        graph.replay()
        assert_sequences(case, before, cu_seqlens.tolist(), range(20), out, pool)


@on_gpu
@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_values_and_states_of_any_size(monkeypatch, size):
    select(monkeypatch, "triton-fused")
    case = Case.random(70, 2)
    case = replace(case, v=case.v * size, g=case.g.masked_fill(torch.arange(K) % 2 == 0, 50))
    pool = case.states(1) * size
    want, want_state = case.definition(pool[0])
    assert_close(case.through_pool("chunk", pool, offsets([70]), int32([0])), want)
    assert_close(pool[0], want_state)


@on_gpu
def test_views_of_an_aligned_projection_run_in_the_fused_kernel(monkeypatch):
    select(monkeypatch, "triton-fused")
    monkeypatch.delattr(recurrences, "_in_passes")
    case = Case.random(70, 3)
    q, k, v, g = torch.stack(case.inputs[:4], 1).unbind(1)
    packed = replace(case, q=q, k=k, v=v, g=g, beta=case.beta.T.contiguous().T.float())
    assert_close(packed.chunked()[0], packed.definition()[0])
