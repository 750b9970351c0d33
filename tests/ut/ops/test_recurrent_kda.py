"""What only the recurrent operator does: a slot per token, and accepted counts."""

import pytest
import torch

from tests.support.ops.kda_case import Case, assert_close, int32, offsets
from vllm_ascend_k3 import ops


@pytest.mark.parametrize("packed", [False, True])
def test_starts_from_the_accepted_token_and_keeps_a_state_per_token(backend, packed):
    lengths, accepted = [4, 4, 4], [4, 1, 2]
    case = Case.random(12, 3)
    before = case.states(12)
    pool, slots = before.clone(), torch.randperm(12).int().view(3, 4)
    table = slots.flatten() if packed else slots
    out = case.recurrent(pool, offsets(lengths), table, num_accepted_tokens=int32(accepted))

    for n, count in enumerate(accepted):
        state = before[slots[n, count - 1]]
        for step in range(4):
            token = slice(4 * n + step, 4 * n + step + 1)
            want, state = case[token].definition(state)
            assert_close(out[token], want)
            assert_close(pool[slots[n, step]], state)


def test_more_tokens_were_accepted_than_this_step_has(backend):
    case = Case.random(1, 2)
    before = case.states(4)
    pool = before.clone()
    out = case.recurrent(pool, offsets([1]), int32([[0, 1, 2, 3]]), num_accepted_tokens=int32([4]))
    want, want_state = case.definition(before[3])
    assert_close(out, want)
    assert_close(pool[0], want_state)
    assert torch.equal(pool[1:], before[1:])


@pytest.mark.parametrize("accepted", [0, -5, 3, 2**31 - 1, -(2**31)])
def test_an_accepted_count_outside_the_row_is_padding(backend, accepted):
    case = Case.random(2, 2)
    before = case.states(2)
    pool = before.clone()
    assert not case.recurrent(
        pool, offsets([2]), int32([[0, 1]]), num_accepted_tokens=int32([accepted])
    ).any()
    assert torch.equal(pool, before)


def test_tokens_without_a_slot_store_no_state(backend):
    case = Case.random(5, 2)
    before = case.states(3)
    pool = before.clone()
    out = case.recurrent(pool, offsets([5]), int32([[0, 99, 2, 0]]))
    assert_close(out, case.definition(before[0])[0])
    assert_close(pool[2], case[:3].definition(before[0])[1])
    assert_close(pool[0], case[:4].definition(before[0])[1])
    assert torch.equal(pool[1], before[1])


def test_a_slot_that_comes_again_after_a_token_without_one_keeps_the_later_state(backend):
    case = Case.random(3, 1)
    pool = case.states(1)
    _, want = case.definition(pool[0])
    case.recurrent(pool, offsets([3]), int32([[0, -1, 0]]))
    assert_close(pool[0], want)


def test_negative_eigenvalues_double_beta(backend):
    case = Case.random(4, 2)
    pool = case.states(1)
    want, _ = case.definition(pool[0], beta_scale=2)
    assert_close(case.recurrent(pool, offsets([4]), int32([0] * 4), allow_neg_eigval=True), want)


def test_batch_rows_and_the_defaults(backend):
    """By default beta is already activated, and the rest is not."""
    case = Case.random(6, 2)
    pool = case.states(2)
    want = torch.stack([case[:3].definition(pool[0])[0], case[3:].definition(pool[1])[0]])
    inputs = (x.unflatten(0, (2, 3)) for x in (*case.inputs[:4], case.beta.float().sigmoid()))
    slots = torch.tensor([0, 0, 0, 1, 1, 1])
    out = ops.npu_recurrent_kda(
        *inputs, pool, offsets([3, 3]).long(), slots, case.A_log, case.dt_bias.view(2, -1)
    )
    assert_close(out, want)


def test_a_decode_batch_larger_than_the_chip(backend):
    case = Case.random(50, 6)
    before = case.states(50)
    pool, slots = before.clone(), torch.randperm(50).int()
    out = case.recurrent(pool, offsets([1] * 50), slots)
    for n, slot in enumerate(slots):
        want, want_state = case[n : n + 1].definition(before[slot])
        assert_close(out[n : n + 1], want)
        assert_close(pool[slot], want_state)
