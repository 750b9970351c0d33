"""What only the chunked operator does: layouts, separate states, and its schedule."""

from itertools import pairwise

import pytest
import torch

from tests.support.ops import triton_backend
from tests.support.ops.kda_case import Case, K, assert_close, int32, offsets, relative_error
from tests.support.ops.pipe_counts import last_pipe_counts
from vllm_ascend_k3 import ops


@pytest.mark.parametrize("layout", ["BSND", "BNSD", "TND", "NTD"])
@pytest.mark.parametrize("v_first", [False, True])
def test_layouts_with_initial_and_final_states(backend, layout, v_first):
    case = Case.random(140, 3, v_dim=256)
    states = case.states(2)
    wants = [case[:70].definition(states[0]), case[70:].definition(states[1])]
    want, want_states = (torch.stack(part) for part in zip(*wants, strict=True))
    batched = len(layout) == 4
    inputs = [x.unflatten(0, (2, 70)) if batched else x for x in case.inputs]
    if layout in ("BNSD", "NTD"):
        inputs = [x.transpose(int(batched), batched + 1).contiguous() for x in inputs]
    initial = states if v_first else states.mT.contiguous()
    unchanged = initial.clone()

    out, final = ops.npu_chunk_kda_fwd(
        *inputs,
        K**-0.5,
        128,
        layout,
        initial_state=initial,
        output_final_state=True,
        state_v_first=v_first,
        cu_seqlens=None if batched else [0, 70, 140],
        chunk_indices=None if batched else [0, 0, 1, 0],
        **case.options,
    )
    assert_close(out, want if batched else want.flatten(0, 1))
    assert_close(final, want_states if v_first else want_states.mT)
    assert final.dtype == torch.float32 and final.is_contiguous()
    assert torch.equal(initial, unchanged)


def test_without_states(backend):
    case = Case.random(70, 2)
    out, final = case.chunked()
    assert_close(out, case.definition()[0])
    assert final is None


def test_an_empty_sequence_keeps_its_state(backend):
    case = Case.random(5, 2)
    states = case.states(3)
    _, final = case.chunked(
        initial_state=states, output_final_state=True, cu_seqlens=[0, 0, 5, 5], state_v_first=True
    )
    assert torch.equal(final[::2], states[::2])
    assert_close(final[1], case.definition(states[1])[1])


@pytest.mark.parametrize(
    "twin_backend", ["ascendc-a3", pytest.param("ascendc-a5", marks=pytest.mark.long)], indirect=True
)
def test_more_steps_than_the_ring_of_packs_holds(twin_backend):
    """There are several groups of heads, and in some steps one sequence ends as another starts."""
    lengths, slots, resumes = [520, 30, 3, 400], [2, 0, -1, 1], [True, False, True, False]
    case = Case.random(sum(lengths), 96)
    before = case.states(3, torch.bfloat16)
    pool, cu_seqlens = before.clone(), offsets(lengths)
    out = case.through_pool("chunk", pool, cu_seqlens, int32(slots), has_initial_state=torch.tensor(resumes))

    for slot, resume, (start, end) in zip(slots, resumes, pairwise(cu_seqlens), strict=True):
        if slot < 0:
            assert not out[start:end].any()
            continue
        want, want_state = case[start:end].definition(before[slot] if resume else None)
        assert_close(out[start:end], want)
        assert_close(pool[slot], want_state)


@pytest.mark.parametrize(
    ("heads", "v_dim", "lengths"),
    [
        pytest.param(5, 128, [700, 1, 260, 64, 0, 513, 130], id="widths"),
        pytest.param(17, 256, [129, 70], id="a-last-group-of-fewer-heads"),
    ],
)
def test_units_of_every_width_follow_each_other_on_a_core(twin_backend, heads, v_dim, lengths):
    case = Case.random(sum(lengths), heads, v_dim=v_dim)
    before = case.states(len(lengths))
    pool, cu_seqlens = before.clone(), offsets(lengths)
    out = case.through_pool("chunk", pool, cu_seqlens, torch.arange(len(lengths)))

    for slot, (start, end) in enumerate(pairwise(cu_seqlens)):
        want, want_state = case[start:end].definition(before[slot])
        assert_close(pool[slot], want_state)
        if end > start:
            assert_close(out[start:end], want)


def test_a_strong_decay_forgets_a_huge_state(twin_backend):
    """Adding S (decay - 1) to the state, which is cheaper on the cube, would leave a rounding error of S."""
    case = Case.random(70, 1)
    case.g[:64] = 30
    pool = 1e12 * case.states(1)
    want, want_state = case.definition(pool[0])
    out = case.through_pool("chunk", pool, offsets([70]), int32([0]))
    assert_close(out[64:], want[64:])
    assert_close(pool[0], want_state)


def test_a_slow_decay_is_kept_to_sixteen_bits(twin_backend):
    """Without updates, only the decay acts. Rounded to bfloat16 it would be 1."""
    case = Case.random(640, 1)
    case.g[:], case.beta[:], case.A_log[:], case.dt_bias[:] = -13, -60, 0, 0
    pool = case.states(1)
    _, want = case.definition(pool[0])
    case.through_pool("chunk", pool, offsets([640]), int32([0]))
    assert relative_error(pool[0], want) < 1e-4


def test_values_and_states_with_rows_that_one_copy_cannot_step_over(twin_backend):
    case = Case.random(3, 1)
    case.v = torch.empty(3, 1, 2**16, dtype=torch.bfloat16)[..., :128].copy_(case.v)
    pool = torch.empty(1, 1, 128, 2**15)[..., :K].copy_(case.states(1))
    want, want_state = case.definition(pool[0])
    assert_close(case.through_pool("chunk", pool, offsets([3]), int32([0])), want)
    assert_close(pool[0], want_state)


def test_a_sequence_gives_the_same_bits_in_any_batch(twin_backend):
    case = Case.random(64 * 12 + 100, 4)
    alone, _ = case[:100].chunked()
    together, _ = case.chunked(cu_seqlens=offsets([100] + [64] * 12))
    assert torch.equal(together[:100], alone)


@pytest.mark.long
def test_the_bits_do_not_depend_on_where_a_step_ends(twin_backend):
    case = Case.random(64 * 9, 24)
    alone, _ = case[256:].chunked()
    together, _ = case.chunked(cu_seqlens=offsets([256, 320]))
    assert torch.equal(together[256:], alone)


@pytest.mark.parametrize("form", ["bounded", "softplus"])
def test_the_products_run_on_the_cube(twin_backend, form):
    """One more chunk costs the vector unit less than a token loop's passes over the state would."""
    work = []
    for tokens in (64, 128, 192):
        Case.random(tokens, 1, form).chunked()
        work.append(last_pipe_counts())
    one, two, three = (counts["M"].instructions for counts in work)
    assert three - two == two - one > 0
    one_pass_per_token = 64 * 128 * K * 4
    assert work[1]["V"].bytes_written - work[0]["V"].bytes_written < one_pass_per_token


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_checkpoints_from_inside_the_pass(backend, dtype):
    lengths, marks = [200, 70, 70, 70, 70], [128, 70, 0, 32, 64]
    case = Case.random(sum(lengths), 2)
    before = case.states(9, dtype)
    pool = before.clone()
    checkpoints = dict(checkpoint_offsets=int32(marks), checkpoint_indices=int32([5, 6, 7, 8, 9]))
    out = case.through_pool("chunk", pool, offsets(lengths), int32(range(5)), **checkpoints)

    want, want_state = case[:200].definition(before[0])
    assert_close(out[:200], want)
    assert_close(pool[0], want_state)
    assert_close(pool[5], case[:128].definition(before[0])[1])
    assert torch.equal(pool[6], pool[1])
    assert torch.equal(pool[7:], before[7:])


@pytest.mark.parametrize("mark", [64, 128, 1024, 1088, 1600])
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_checkpoints_of_a_sequence_that_is_cut_into_segments(backend, mark):
    case = Case.random(1600 if triton_backend.ON_GPU else 200, 1)
    before = case.states(2)
    pool, checkpoint = before.clone(), dict(checkpoint_offsets=int32([mark]), checkpoint_indices=int32([1]))
    out = case.through_pool("chunk", pool, offsets([len(case.q)]), int32([0]), **checkpoint)
    want, want_state = case.definition(before[0])
    assert_close(out, want)
    assert_close(pool[0], want_state)
    assert_close(pool[1], case[:mark].definition(before[0])[1])


@pytest.mark.parametrize("lengths", [[3, 110, 0, 9, 75], [90, 107]], ids=["ragged", "pair"])
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_only_the_long_sequences_of_a_batch_are_cut(backend, lengths):
    lengths = [length * (32 if triton_backend.ON_GPU else 1) for length in lengths]
    case, bounds = Case.random(sum(lengths) + 1, 1), offsets(lengths)
    before, slots = case.states(len(lengths)), torch.randperm(len(lengths))
    pool = before.clone()
    out = case.through_pool("chunk", pool, bounds, slots)
    for start, end, slot in zip(bounds, bounds[1:], slots, strict=False):
        if start < end:
            want, want_state = case[start:end].definition(before[slot])
            assert_close(out[start:end], want)
            assert_close(pool[slot], want_state)
    assert not out[-1].any()


def gated_norm(o, gate, weight, epsilon):
    return torch.nn.functional.rms_norm(o, o.shape[-1:], weight.double(), epsilon) * gate.double().sigmoid()


@pytest.mark.parametrize(
    ("lengths", "heads", "epsilon"),
    [
        ([70, 3, 0, 5], 2, 1e-3),  # That epsilon is about the mean square of the outputs.
        ([1, 2, 3, 1], 33, 1e-5),  # A vector core has several items.
        pytest.param([130, 3, 65, *[1] * 6], 95, 1e-5, marks=pytest.mark.long),  # Groups of unequal size.
        pytest.param([1000, 3, 200], 6, 1e-5, marks=pytest.mark.long),
    ],
    ids=["short", "heads", "groups", "served"],
)
def test_the_gated_norm(backend, lengths, heads, epsilon):
    """The second sequence is padding, and so are two tokens at the end."""
    case, cu_seqlens = Case.random(sum(lengths) + 2, heads), offsets(lengths)
    gate, weight = torch.randn(len(case.v), 2, heads, K).bfloat16()[:, 1], torch.randn(K)
    pool, slots = case.states(len(lengths)), int32([0, -1, *range(2, len(lengths))])
    want, want_states = torch.zeros(case.v.shape).double(), pool.double()
    for slot, (start, end) in zip(slots, pairwise(cu_seqlens), strict=True):
        if slot >= 0:
            want[start:end], want_states[slot] = case[start:end].definition(pool[slot])
    want = gated_norm(want, gate, weight, epsilon)
    norm = {"output_gate": gate, "norm_weight": weight, "epsilon": epsilon}
    out = case.through_pool("chunk", pool, cu_seqlens, slots, **norm)
    assert_close(out, want)
    assert_close(pool, want_states)
    # Row by row too, since one that was left out would vanish in the whole.
    assert ((out - want).norm(dim=-1) <= 0.03 * want.norm(dim=-1)).all()


@pytest.mark.parametrize("layout", ["BSND", "BNSD"])
def test_the_output_gate_of_batch_rows_is_token_major(backend, layout):
    case = Case.random(6, 2)
    gate, weight = torch.randn(2, 3, 2, K).bfloat16(), torch.randn(K)
    inputs = [x.unflatten(0, (2, 3)).transpose(1, 2 if layout == "BNSD" else 1) for x in case.inputs]
    norm = {"output_gate": gate, "norm_weight": weight}
    out, _ = ops.npu_chunk_kda_fwd(*inputs, K**-0.5, 64, layout, **norm, **case.options)
    want = torch.stack([case[:3].definition()[0], case[3:].definition()[0]])
    assert_close(out, gated_norm(want, gate, weight, 1e-5))


def test_a_norm_that_is_incomplete_or_too_wide_is_refused(twin_backend):
    case = Case.random(2, 1, v_dim=256)
    for options, message in [
        ({"output_gate": case.v}, r"norm_weight: got None, expected float32 \[256\]"),
        ({"norm_weight": torch.ones(256)}, "norm_weight: got a tensor, expected None without output_gate"),
        ({"output_gate": case.q, "norm_weight": torch.ones(256)}, "output_gate: got shape"),
        ({"output_gate": case.v, "norm_weight": torch.ones(256)}, "its kernel's norm takes V = 128"),
    ]:
        with pytest.raises(ValueError, match=message):
            case.chunked(**options)
