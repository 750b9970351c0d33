"""Kinds of fault that other deployments of KDA have met."""

import functools
from dataclasses import replace

import pytest
import torch

from tests.support.ops.kda_case import Case, K, assert_close, int32, offsets

both = pytest.mark.parametrize("operator", ["chunk", "recurrent"])


@functools.cache
def repeated_key(form, spread, raw_gate, raw_beta, tokens):
    case = Case.random(tokens, 1, form)
    k = (torch.randn(K) + spread * torch.randn(tokens, 1, K)).bfloat16()
    case = replace(
        case,
        q=k,
        k=k,
        g=torch.full_like(case.g, raw_gate),
        beta=torch.full_like(case.beta, raw_beta),
        A_log=torch.zeros(1),
        dt_bias=torch.zeros(K),
    )
    return case, *case.definition()


@pytest.mark.parametrize(
    ("operator", "form", "spread", "raw_gate", "raw_beta", "tokens"),
    [
        ("chunk", "bounded", 0.0, -12, 8, 16384),
        ("chunk", "softplus", 0.0, -12, 8, 16384),
        # Keys about one rounding step apart are the hardest: no later key corrects what rounding adds.
        ("chunk", "bounded", 0.003, -12, 8, 16384),
        ("chunk", "bounded", 0.003, -12, 8, 2048),
        ("chunk", "bounded", 0.1, -12, 8, 4096),
        ("chunk", "bounded", 0.1, -6, 2, 4096),
        ("recurrent", "bounded", 0.0, -12, 8, 2048),
    ],
)
def test_repeated_and_correlated_keys(backend, operator, form, spread, raw_gate, raw_beta, tokens):
    case, want, want_state = repeated_key(form, spread, raw_gate, raw_beta, tokens)
    pool = torch.zeros(1, 1, 128, K)
    assert_close(case.through_pool(operator, pool, offsets([tokens]), int32([0])), want)
    assert_close(pool[0], want_state)


def test_two_prefills_then_decode_equal_one_pass_from_an_asymmetric_state(backend):
    case = Case.random(140, 2)
    pool = case.states(1).triu() * torch.linspace(0.1, 3, K)
    want, want_state = case.definition(pool[0])
    steps = [("chunk", 0, 70), ("chunk", 70, 135), ("recurrent", 135, 136), ("recurrent", 136, 140)]
    for operator, start, end in steps:
        out = case[start:end].through_pool(operator, pool, offsets([end - start]), int32([0]))
        assert_close(out, want[start:end])
    assert_close(pool[0], want_state)


@both
@pytest.mark.parametrize("form", ["bounded", "softplus"])
@pytest.mark.parametrize("poisoned", ["q", "k", "v", "g", "beta"])
def test_nan_stays_in_its_sequence(backend, operator, form, poisoned):
    case = Case.random(33, 2, form)
    clean_pool = case.states(3)
    pool, cu_seqlens, slots = clean_pool.clone(), offsets([10, 16, 7]), int32([2, 0, 1])
    clean = case.through_pool(operator, clean_pool, cu_seqlens, slots)
    getattr(case, poisoned)[10:26] = torch.nan
    out = case.through_pool(operator, pool, cu_seqlens, slots)

    assert out[10:26].isnan().all()
    assert torch.equal(out[:10], clean[:10]) and torch.equal(out[26:], clean[26:])
    assert torch.equal(pool[1:], clean_pool[1:])


@pytest.mark.parametrize("length", [1, 65])
def test_the_next_user_of_a_poisoned_slot_starts_clean(backend, length):
    case = Case.random(length, 2)
    pool = torch.full_like(case.states(1), torch.nan)
    out = case.through_pool(
        "chunk", pool, offsets([length]), int32([0]), has_initial_state=torch.tensor([False])
    )
    want, want_state = case.definition()
    assert_close(out, want)
    assert_close(pool[0], want_state)


@both
@pytest.mark.parametrize("live", [3, 0])
@pytest.mark.parametrize(
    ("padding", "null_slot"), [(-1, -1), (-1, 0), (0, 0), (5, -1), (2**31 - 1, 0), (2**32 + 1, 0)]
)
def test_padding_rows_touch_nothing_and_give_zeros(backend, operator, live, padding, null_slot):
    case = Case.random(8, 2)
    for x in case.inputs:
        x[live:] = torch.nan
    before = case.states(7)
    guarded = before.clone()
    slots = torch.tensor([3, 1, 4][:live] + [padding] * (8 - live))
    out = case.through_pool(operator, guarded[1:6], offsets([1] * 8), slots, null_slot=null_slot)

    for row, slot in enumerate(slots[:live] + 1):
        want, want_state = case[row : row + 1].definition(before[slot])
        assert_close(out[row : row + 1], want)
        assert_close(guarded[slot], want_state)
        guarded[slot] = before[slot]
    assert torch.equal(guarded, before)
    assert not out[live:].any()


@both
@pytest.mark.parametrize("behind", [[6, 6, 6], [0, 0, 0], [-7, 2**31 - 1, 3]])
def test_garbage_offsets_behind_the_live_rows(backend, operator, behind):
    case = Case.random(9, 2)
    before = case.states(2)
    pool = before.clone()
    out = case.through_pool(operator, pool, int32([1, 3, 6, *behind]), int32([1, 0, -1, -1, -1]))
    assert_close(out[1:3], case[1:3].definition(before[1])[0])
    assert_close(out[3:6], case[3:6].definition(before[0])[0])
    assert not out[:1].any() and not out[6:].any()


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("row", [K, K + 3])
def test_a_pool_with_an_offset_and_padded_strides(backend, operator, dtype, row):
    head = 128 * row + 24
    slot = 3 * head + 1001
    before = (torch.arange(77 + 4 * slot) % 251 / 1000 - 0.1).to(dtype)
    storage = before.clone()
    pool, old = (x.as_strided((4, 3, 128, K), (slot, head, row, 1), 77) for x in (storage, before))
    case = Case.random(12, 3)
    out = case.through_pool(operator, pool, offsets([5, 7]), int32([3, 1]))

    for tokens, index in ((slice(0, 5), 3), (slice(5, 12), 1)):
        want, want_state = case[tokens].definition(old[index])
        assert_close(out[tokens], want)
        assert_close(pool[index], want_state)
        pool[index] = old[index]
    assert torch.equal(storage, before)


@both
@pytest.mark.parametrize("backend", ["ascendc-a3", "ascendc-a5", "triton"], indirect=True)
def test_a_slot_past_two_to_the_31_elements(backend, operator):
    case = Case.random(3, 1)
    # Only the pages of the two slots are ever touched.
    pool = torch.empty(2**31 + 128 * K + 64, dtype=torch.bfloat16).as_strided(
        (2, 1, 128, K), (2**31 + 64, 0, K, 1)
    )
    pool.copy_(case.states(2))
    want, want_state = case.definition(pool[1])
    assert_close(case.through_pool(operator, pool, offsets([3]), int32([1])), want)
    assert_close(pool[1], want_state)
