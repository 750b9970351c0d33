"""Both KDA operators against the float64 definition."""

from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.ops.kda_case import Case, K, assert_close, int32, offsets, relative_error

LENGTHS = [1, 15, 16, 17, 63, 64, 65, 1000]
FORMS = ["bounded", "softplus", "given"]
both = pytest.mark.parametrize("operator", ["chunk", "recurrent"])


def check(operator, case, dtype=torch.float32):
    pool = case.states(1, dtype)
    want, want_state = case.definition(pool[0])
    assert_close(case.through_pool(operator, pool, offsets([len(case.q)]), int32([0])), want)
    assert_close(pool[0], want_state)


def solved(length, heads):
    case = Case.random(length, heads, seed=length + heads)
    state = case.states(1)
    return case, state, *case.definition(state[0])


@pytest.mark.parametrize(
    ("operator", "heads", "length"),
    [("chunk", heads, length) for heads in (1, 6) for length in LENGTHS]
    + [
        pytest.param("chunk", 96, length, marks=[pytest.mark.long] * (length not in (1, 65)))
        for length in LENGTHS
    ]
    + [("recurrent", heads, length) for heads in (1, 6) for length in LENGTHS]
    + [("recurrent", 96, length) for length in (1, 15, 16, 17)],
)
def test_lengths_and_heads(backend, operator, heads, length):
    case, state, want, want_state = solved(length, heads)
    pool = state.clone()
    assert_close(case.through_pool(operator, pool, offsets([length]), int32([0])), want)
    assert_close(pool[0], want_state)


@both
@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize("length", [1, 15, 16, 17, 63, 64, 65, 200])
def test_unbounded_gates(backend, operator, form, length):
    check(operator, Case.random(length, 2, form))


@both
@pytest.mark.parametrize(
    ("form", "raw"), [("bounded", 1e4), ("bounded", -1e4), ("softplus", 1e4), ("softplus", -1e4)]
)
@pytest.mark.parametrize("share", [0.1, 1.0])
def test_saturated_gates(backend, operator, form, raw, share):
    case = Case.random(100, 2, form)
    check(operator, replace(case, g=case.g.masked_fill(torch.rand(case.g.shape) < share, raw)))


@both
@pytest.mark.parametrize("size", [1e-6, 1.0])
def test_inputs_that_are_already_activated(backend, operator, size):
    """Tiny queries under the steepest decay are where a factored decay would underflow."""
    case = Case.random(70, 2)
    q, k, _, _, beta = case.activated()
    given = replace(case, q=(size * q).bfloat16(), k=k.bfloat16(), beta=beta.float(), activates=False)
    check(operator, given)
    check(operator, replace(given, g=torch.full_like(case.g, 50)))


@both
def test_a_gentler_bound(backend, operator):
    check(operator, replace(Case.random(70, 2), lower_bound=-0.5))


@both
def test_grouped_keys_and_wide_values(backend, operator):
    check(operator, Case.random(70, 6, key_heads=2, v_dim=256))


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_gate_and_beta_dtypes(backend, operator, dtype):
    case = Case.random(70, 2)
    check(operator, replace(case, g=case.g.to(dtype), beta=case.beta.to(dtype)))


@both
def test_bfloat16_pool(backend, operator):
    check(operator, Case.random(70, 2), torch.bfloat16)


@both
def test_views_of_one_packed_projection(backend, operator):
    case = Case.random(70, 3)
    packed = torch.cat([torch.full((70, 3), torch.nan).bfloat16(), *(x.flatten(1) for x in case.inputs)], 1)
    _, *parts = packed.split([3, 3 * K, 3 * K, 3 * K, 3 * K, 3], 1)
    q, k, v, g, beta = (part.view(x.shape) for part, x in zip(parts, case.inputs, strict=True))
    check(operator, replace(case, q=q, k=k, v=v, g=g, beta=beta))


@both
def test_views_that_the_kernels_cannot_step_through(backend, operator):
    case = Case.random(20, 2)
    check(operator, replace(case, k=case.k[:1].expand(20, -1, -1), v=case.v.mT.contiguous().mT))


@both
@settings(
    max_examples=15,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(data=st.data())
def test_ragged_batches(backend, operator, data):
    longest = 150 if operator == "chunk" else 16
    lengths = data.draw(st.lists(st.integers(0, longest), min_size=1, max_size=7).filter(any))
    slots = data.draw(st.permutations(range(-2, 9)))[: len(lengths)]
    case = Case.random(
        sum(lengths) + data.draw(st.integers(0, 3)),
        data.draw(st.integers(1, 5)),
        data.draw(st.sampled_from(FORMS)),
        data.draw(st.integers(0, 99)),
    )
    before = case.states(8, data.draw(st.sampled_from([torch.float32, torch.bfloat16])))
    pool, cu_seqlens = before.clone(), offsets(lengths)
    out = case.through_pool(operator, pool, cu_seqlens, int32(slots))

    untouched, unused = torch.ones(8, dtype=torch.bool), torch.ones(len(out), dtype=torch.bool)
    for slot, start, end in zip(slots, cu_seqlens, cu_seqlens[1:], strict=False):
        if 0 <= slot < 8 and start < end:
            want, want_state = case[start:end].definition(before[slot])
            assert_close(out[start:end], want)
            assert_close(pool[slot], want_state)
            untouched[slot] = unused[start:end] = False
    assert torch.equal(pool[untouched], before[untouched])
    assert not out[unused].any()


def test_the_definition_agrees_with_flash_linear_attention():
    from fla.ops.kda.naive import naive_recurrent_kda

    case = Case.random(65, 4, key_heads=2)
    state = case.states(1)
    want, want_state = case.definition(state[0])
    out, final = naive_recurrent_kda(*(x[None] for x in case.activated()), None, state.mT, True)
    assert relative_error(out[0], want) < 1e-5
    assert relative_error(final[0].mT, want_state) < 1e-5


@both
def test_the_torch_backend_is_exact_in_float32(monkeypatch, operator):
    monkeypatch.setenv("VLLM_ASCEND_K3_BACKEND", "torch")
    case = Case.random(100, 2, dtype=torch.float32)
    pool = case.states(1)
    want, want_state = case.definition(pool[0])
    assert relative_error(case.through_pool(operator, pool, offsets([100]), int32([0])), want) < 1e-5
    assert relative_error(pool[0], want_state) < 1e-5
