"""The convolution in front of the chunked operator, in one launch or in two."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from tests.support.ops import conv_case
from tests.support.ops.kda_case import Case, K, assert_close, int32, offsets
from vllm_ascend_k3 import ops
from vllm_ascend_k3.ops.errors import TooLargeError
from vllm_ascend_k3.ops.kda import ascendc


def pools(case, slots):
    """The weight, and both pools."""
    channels = sum(x[0].numel() for x in case.inputs[:3])
    return *conv_case.inputs(0, channels, slots)[1:], case.states(slots)


def convolved(case, weight, conv_state):
    """The case after its convolution in float64, and the inputs of that behind the conv state."""
    inputs = case.inputs[:3]
    tape = torch.cat([conv_state[:3], torch.cat([x.flatten(1) for x in inputs], 1)])
    parts = conv_case.definition(tape, weight).split([x[0].numel() for x in inputs], 1)
    q, k, v = (part.view(x.shape) for part, x in zip(parts, inputs, strict=True))
    return replace(case, q=q, k=k, v=v), tape


def assert_one_prompt(case):
    weight, conv_pool, pool = pools(case, 1)
    after, tape = convolved(case, weight, conv_pool[0])
    want, want_state = after.definition(pool[0])
    bounds = offsets([len(case.q)])
    out = case.through_pool("chunk", pool, bounds, int32([0]), conv_weight=weight, conv_pool=conv_pool)
    assert_close(out, want)
    assert_close(pool[0], want_state)
    assert torch.equal(conv_pool[0, :3], tape[-3:])


def launches(call):
    before = ops.launch_counts()
    call()
    counts = {key: count - before.get(key, 0) for key, count in ops.launch_counts().items()}
    return {key: count for key, count in counts.items() if count}


def test_ragged_sequences_with_conv_states_and_checkpoints(backend):
    lengths, slots = [1, 2, 3, 0, 65, 5, 130, 1, 9], [4, 2, 9, 10, 1, 0, 3, 5, -1]
    resumes = [True, False, True, False, False, True, True, False, True]
    marks, copies = [1, 1, 4, 0, 65, 2, 64, 1, 9], [11, 12, 13, 13, 14, 13, 15, 0, 13]
    case = Case.random(sum(lengths) + 2, 2)
    weight, conv_pool, pool = pools(case, 16)
    conv_pool[[2, 1, 5]], pool[[2, 1, 5]] = torch.nan, torch.nan
    want_convs, before, cu_seqlens = conv_pool.clone(), pool.clone(), offsets(lengths)
    out = case.through_pool(
        "chunk", pool, cu_seqlens, int32(slots), has_initial_state=torch.tensor(resumes), null_slot=0,
        checkpoint_offsets=int32(marks), checkpoint_indices=int32(copies), conv_weight=weight,
        conv_pool=conv_pool,
    )  # fmt: skip

    for (start, end), slot, resume, mark, copy in zip(
        pairwise(cu_seqlens), slots, resumes, marks, copies, strict=True
    ):
        if slot <= 0 or start == end:
            assert not out[start:end].any()
            continue
        conv_state = want_convs[slot] if resume else torch.zeros_like(want_convs[slot])
        own, tape = convolved(case[start:end], weight, conv_state)
        state = before[slot] if resume else None
        want, want_state = own.definition(state)
        assert_close(out[start:end], want)
        assert_close(pool[slot], want_state)
        want_convs[slot, :3] = tape[-3:]
        if mark <= end - start and copy > 0:
            want_convs[copy, :3] = tape[mark : mark + 3]
            if mark == end - start or mark % 64 == 0:
                assert_close(pool[copy], own[:mark].definition(state)[1])
    assert not out[cu_seqlens[-1] :].any()
    torch.testing.assert_close(conv_pool, want_convs, rtol=0, atol=0, equal_nan=True)


def test_several_items_on_each_core_with_the_norm(twin_backend):
    case = Case.random(64 * 11 + 3, 13)
    weight, conv_pool, pool = pools(case, 1)
    want, want_state = convolved(case, weight, conv_pool[0])[0].definition(pool[0])
    gate, norm_weight = torch.randn_like(case.v), torch.randn(K)
    want *= (want.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * norm_weight * gate.double().sigmoid()
    out = case.through_pool(
        "chunk", pool, offsets([len(gate)]), int32([0]), conv_weight=weight, conv_pool=conv_pool,
        output_gate=gate, norm_weight=norm_weight,
    )  # fmt: skip
    assert_close(out, want)
    assert_close(pool[0], want_state)


def test_nan_stays_in_its_sequence(twin_backend):
    case = Case.random(70 * 3, 30)
    weight, *clean = pools(case, 3)
    poisoned = [x.clone() for x in clean]

    def run(conv_pool, pool):
        sequences = offsets([70, 138, 2]), int32([0, 1, 2])
        return case.through_pool("chunk", pool, *sequences, conv_weight=weight, conv_pool=conv_pool)

    want = run(*clean)
    for x in case.inputs[:3]:
        x[70:208] = torch.nan
    out = run(*poisoned)
    assert torch.equal(out[:70], want[:70]) and torch.equal(out[208:], want[208:])
    assert all(torch.equal(got[::2], other[::2]) for got, other in zip(poisoned, clean, strict=True))


@pytest.mark.parametrize(
    ("options", "separate"),
    [({}, 0), ({"form": "softplus"}, 1), ({"key_heads": 1}, 1), ({"v_dim": 256}, 1)],
    ids=["served", "softplus", "shared keys", "wide values"],
)
def test_what_the_kernel_does_not_fuse_takes_its_own_launch(twin_backend, options, separate):
    counts = launches(lambda: assert_one_prompt(Case.random(9, 2, **options)))
    assert counts.pop(("causal_conv1d", "ascendc"), 0) == separate
    assert counts == {("chunk_kda_fwd", "ascendc"): 1}


@pytest.mark.parametrize("order", ["qkv", "kqv", "q-kv"])
@pytest.mark.parametrize("tokens", [1, 9])
def test_inputs_that_are_columns_of_one_matrix(backend, order, tokens):
    case = Case.random(tokens, 2, "softplus")
    matrix = torch.randn(tokens, 5, 2, K).bfloat16()
    assert_one_prompt(replace(case, **{name: matrix[:, 1 + order.index(name)] for name in "qkv"}))


@pytest.mark.parametrize("backend", ["ascendc-a3"], indirect=True)
def test_a_call_that_no_backend_serves_leaves_the_conv_pool(backend):
    case = replace(Case.random(3, 1, v_dim=64), activates=False)
    weight, conv_pool, pool = pools(case, 1)
    before = conv_pool.clone()
    with pytest.raises(ValueError, match="V is 64"):
        case.through_pool("chunk", pool, offsets([3]), int32([0]), conv_weight=weight, conv_pool=conv_pool)
    assert torch.equal(conv_pool, before)


def test_a_setting_for_the_convolution_still_holds(monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_K3_BACKEND", "ascendc,causal_conv1d=torch")
    counts = launches(lambda: assert_one_prompt(Case.random(9, 1)))
    assert counts == {("causal_conv1d", "torch"): 1, ("chunk_kda_fwd", "ascendc"): 1}


def test_a_fused_call_that_falls_back_convolves_once(monkeypatch):
    def refuse(*_):
        raise TooLargeError("no room")

    monkeypatch.delenv("VLLM_ASCEND_K3_BACKEND", raising=False)
    monkeypatch.setattr(ascendc, "chunk_kda_fwd", refuse)
    assert launches(lambda: assert_one_prompt(Case.random(9, 1)))["chunk_kda_fwd", "torch"] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"conv_pool": None}, "conv_weight.*conv_pool"),
        ({"conv_weight": None}, "conv_pool.*without conv_weight"),
        ({"cu_seqlens": None}, "conv_weight.*cu_seqlens"),
        ({"conv_weight": torch.zeros(4, 2 * K)}, rf"conv_weight.*\[W, {3 * K}\]"),
        ({"conv_pool": torch.zeros(3, 3, 3 * K)}, "conv_pool.*the 2 of state_pool"),
    ],
)
def test_an_incomplete_convolution_is_refused_before_a_state_changes(change, message):
    case = Case.random(3, 1)
    weight, conv_pool, pool = pools(case, 2)
    before = conv_pool.clone(), pool.clone()
    valid = dict(cu_seqlens=offsets([3]), state_indices=int32([0]), conv_weight=weight, conv_pool=conv_pool)
    with pytest.raises(ValueError, match=message):
        case.chunked(state_pool=pool, **valid | change)
    assert torch.equal(conv_pool, before[0]) and torch.equal(pool, before[1])
