"""The fused decode step against the layer's float64 definition, over several steps."""

import pytest
import torch

from tests.support.ops.decode_case import Layer, Request
from tests.support.ops.kda_case import K, assert_close, relative_error
from tests.support.ops.triton_backend import ON_GPU


def assert_unchanged(layer, before):
    torch.testing.assert_close(layer.pools(), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("form", ["bounded", "softplus"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("heads", "sequences"), [(1, 1), (6, 23)])
def test_plain_decoding(backend, form, dtype, heads, sequences):
    layer = Layer(heads, sequences, form=form, dtype=dtype)
    slots = torch.randperm(sequences).tolist()
    requests = [Request(layer, slot) for slot in slots]
    for _ in range(2):
        projected = layer.project(sequences)
        out = layer.decode(projected, [1] * sequences, slots)
        for n, (request, slot) in enumerate(zip(requests, slots, strict=True)):
            assert_close(out[n : n + 1], request.step(projected[n : n + 1], 1))
            assert_close(layer.states[slot], request.state)
            assert torch.equal(layer.conv_states[slot], request.conv_state)


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize(("heads", "dtype"), [(9, torch.float32), (1, torch.bfloat16)])
def test_drafts_with_every_accepted_count(backend, replay, heads, dtype):
    layer = Layer(heads, 8 if replay else 64, 8, replay, dtype=dtype)
    slots = list(range(8)) if replay else torch.randperm(64).view(8, 8).tolist()
    requests = [Request(layer, slot if replay else slot[0]) for slot in slots]
    accepted = None
    for lengths, keeps in (
        ([8] * 8, range(1, 9)),
        (range(8, 0, -1), [8, 1, 6, 2, 4, 1, 2, 1]),
        ([2] * 8, [2] * 8),
    ):
        projected = layer.project(sum(lengths))
        out = layer.decode(projected, lengths, slots, accepted)
        parts = zip(
            requests, projected.split(list(lengths)), out.split(list(lengths)), keeps, slots, strict=True
        )
        for request, tokens, got, keep, slot in parts:
            before = request.state
            assert_close(got, request.step(tokens, keep))
            assert_close(
                *(
                    (layer.states[slot], before.double())
                    if replay
                    else (layer.states[slot[keep - 1]], request.state)
                )
            )
        accepted = list(keeps)


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("backend", ["triton", "torch"], indirect=True)
def test_three_steps_in_a_pool_whose_channels_lie_apart(backend, replay):
    layer = Layer(2, 3, 3, replay)
    layer.conv_states = layer.conv_states.mT.contiguous().mT
    request, slots, projected = Request(layer, 1), [1] if replay else [[1, 2, 0]], layer.project(5)
    assert_close(layer.decode(projected[:3], [3], slots), request.step(projected[:3], 2))
    assert_close(layer.decode(projected[3:], [2], slots, [2]), request.step(projected[3:], 2))


@pytest.mark.parametrize(("steps", "replay"), [(1, True), (16, False), (16, True)])
def test_the_fewest_and_the_most_steps(backend, steps, replay):
    layer = Layer(2, steps, steps, replay)
    request, slots, accepted = Request(layer, 0), [0] if replay else [list(range(steps))], None
    for keep in (steps, max(steps - 3, 1), 1):
        projected = layer.project(steps)
        assert_close(layer.decode(projected, [steps], slots, accepted), request.step(projected, keep))
        accepted = [keep]


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize(
    ("heads", "dtype"),
    # With nine heads, a core has several sequences.
    [(1, torch.bfloat16), *(pytest.param(h, torch.float32, marks=pytest.mark.long) for h in (1, 9))],
)
def test_up_to_fifteen_drafts_on_both_sides_of_eight(backend, seeded, replay, heads, dtype):
    layer = Layer(heads, 8 if replay else 128, 16, replay, dtype=dtype)
    slots = list(range(8)) if replay else torch.randperm(128).view(8, 16).tolist()
    requests = [Request(layer, slot if replay else slot[0]) for slot in slots]
    accepted = None
    for lengths, keeps in (
        ([16, 16, 16, 16, 9, 9, 8, 12], [16, 9, 8, 1, 9, 8, 8, 11]),
        ([16, 9, 13, 10, 8, 1, 9, 2], [15, 9, 10, 2, 8, 1, 1, 2]),
        ([1] * 8, [1] * 8),
    ):
        projected = layer.project(sum(lengths))
        out = layer.decode(projected, lengths, slots, accepted)
        parts = zip(requests, projected.split(lengths), out.split(lengths), keeps, slots, strict=True)
        for request, tokens, got, keep, slot in parts:
            before = request.state.double()
            assert_close(got, request.step(tokens, keep))
            assert_close(
                layer.states[slot if replay else slot[keep - 1]], before if replay else request.state
            )
            conv_state = layer.conv_states[slot if replay else slot[0], keep - 1 : keep + 2]
            assert torch.equal(conv_state, request.conv_state)
        accepted = keeps


@pytest.mark.parametrize(("steps", "replay"), [(8, True), (16, True), (4, False)])
@pytest.mark.parametrize(("form", "gate"), [("bounded", -12), ("bounded", 12), ("softplus", 60)])
def test_one_repeated_key_keeps_float32_accuracy_under_any_decay(twin_backend, steps, replay, form, gate):
    """q = k and beta is almost 1. Half of the channels have the raw `gate`, and the others hardly decay."""
    layer = Layer(1, steps, steps, replay, form)
    layer.case.dt_bias.zero_()
    layer.conv_weight[:, :K] = layer.conv_weight[:, K : 2 * K]
    projected = layer.project(steps)
    qkv, gates, beta, _ = layer.split(projected)
    qkv[:, : 2 * K] = layer.conv_states[0, :3, : 2 * K] = qkv[0, :K].repeat(2)
    gates[..., ::2], gates[..., 1::2], beta[:] = gate, -12, 8
    request, slots, accepted = Request(layer, 0), [0] if replay else [list(range(steps))], None
    for _ in range(3):
        before = request.state.double()
        out = layer.decode(projected, [steps], slots, accepted)
        assert relative_error(out, request.step(projected, steps)) < 0.002  # The rounding to bfloat16.
        got, want = (layer.states[0], before) if replay else (layer.states[-1], request.state)
        assert relative_error(got, want) < 2e-6
        accepted = [steps]


def test_replay_with_rows_of_the_state_too_far_apart_for_the_cube(twin_backend):
    layer = Layer(1, 1, 2, replay=True)
    layer.states = torch.empty(1, 1, K, 2**16)[..., :K].copy_(layer.states)
    request = Request(layer, 0)
    for accepted in (0, 2):
        before, projected = request.state.double(), layer.project(2)
        assert_close(layer.decode(projected, [2], [0], [accepted]), request.step(projected, 2))
        assert_close(layer.states[0], before)


def test_tokens_without_a_slot_still_count_for_the_later_ones(backend, seeded):
    layer = Layer(1, 3, 11)
    request, projected = Request(layer, 1), layer.project(11)
    assert_close(layer.decode(projected, [11], [[1, *[-1] * 9, 2]]), request.step(projected, 11))
    assert_close(layer.states[2], request.state)


def test_more_steps_than_the_kernel_takes(twin_backend):
    layer = Layer(1, 1, 17, replay=True)
    with pytest.raises(ValueError, match=r"steps 17, .* up to 16 steps"):
        layer.decode(layer.project(1), [1], [0])


@pytest.mark.parametrize("steps", [4, 13])
def test_a_step_without_tokens_commits_the_records(backend, steps):
    layer = Layer(2, 2, steps, replay=True)
    request, projected = Request(layer, 1), layer.project(steps + 1)
    layer.decode(projected[:steps], [steps], [1])
    request.step(projected[:steps], steps - 1)
    assert not layer.decode(projected[:1], [0], [1], [steps - 1]).any()
    assert_close(layer.states[1], request.state)
    assert torch.equal(layer.conv_states[1, :3], request.conv_state)
    assert_close(layer.decode(projected[steps:], [1], [1], [0]), request.step(projected[steps:], 1))


def test_replay_keeps_the_states_digits_and_a_rejected_nan_out_of_it(portable_backend):
    layer = Layer(1, 1, 7, replay=True)
    request, projected = Request(layer, 0), layer.project(4)
    projected[3] = torch.nan
    assert_close(layer.decode(projected, [4], [0])[:3], request.step(projected[:3], 3))
    layer.decode(layer.project(1), [1], [0], [3])
    assert relative_error(layer.states[0], request.state) < 1e-4


@pytest.mark.skipif(not ON_GPU, reason="only a GPU's replay divides by the decay")
@pytest.mark.parametrize(("form", "gate"), [("bounded", 1000), ("bounded", -12), ("softplus", 60)])
def test_replay_keeps_the_digits_of_a_repeated_key_under_any_decay(portable_backend, form, gate):
    layer = Layer(1, 1, 16, True, form)
    projected = layer.project(16)
    qkv, gates, beta, _ = layer.split(projected)
    qkv[:, : 2 * K] = layer.conv_states[0, :3, : 2 * K] = qkv[0, : 2 * K].clone()
    gates[:], beta[:] = gate, 8
    request = Request(layer, 0)
    for accepted in (0, 16):
        before = request.state.double()
        assert (
            relative_error(layer.decode(projected, [16], [0], [accepted]), request.step(projected, 16))
            < 0.002
        )
        assert relative_error(layer.states[0], before) < 1e-4


def test_records_in_slots_of_their_own_can_be_folded_into_two_states(backend):
    layer = Layer(2, 5, 4, replay=True)
    layer.records = layer.records[:2]
    short, long, projected = Request(layer, 4), Request(layer, 4), layer.project(4)
    before = layer.pools()
    assert not layer.decode(projected[:2], [1, 1], [[4, 2], [3, -1]]).any()
    assert_unchanged(layer, before)

    assert_close(layer.decode(projected, [4], [[4, 0]], null_slot=0), long.step(projected, 4))
    short.step(projected, 2)
    layer.states[3], layer.conv_states[3] = layer.states[4], layer.conv_states[4]
    layer.decode(projected[:1], [0, 0], [[3, 0], [4, 0]], [2, 4], null_slot=0)
    for request, slot in ((short, 3), (long, 4)):
        assert_close(layer.states[slot], request.state)
        assert torch.equal(layer.conv_states[slot, :3], request.conv_state)


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize(
    ("slot", "length", "accepted"),
    [(-1, 2, 1), (0, 2, 1), (3, 2, 1), (1, 3, 1), (1, 2, 3), (1, 2, -1)],
    ids=str,
)
def test_padding_and_rows_that_do_not_fit_touch_nothing(backend, replay, slot, length, accepted):
    layer = Layer(2, 3, 2, replay)
    before = layer.pools()
    out = layer.decode(layer.project(4), [length], [slot] if replay else [[slot, 2]], [accepted], null_slot=0)
    assert not out.any()
    assert_unchanged(layer, before)


def test_nan_stays_in_its_sequence(twin_backend):
    """With more heads than cores, the clean sequence follows the poisoned one through the same buffers."""
    layer = Layer(70, 3, 2, replay=True)
    projected = layer.project(5)
    projected[2:4] = layer.states[1] = torch.nan
    requests = Request(layer, 0), Request(layer, 2)
    out = layer.decode(projected, [2, 2, 1], [0, 1, 2])
    assert_close(out[:2], requests[0].step(projected[:2], 1))
    assert_close(out[4:], requests[1].step(projected[4:], 1))


def test_the_epsilon_counts_when_outputs_are_small(backend):
    layer = Layer(2, 1)
    layer.states *= 0.02
    layer.conv_weight[:, 2 * layer.width :] *= 0.01
    request, projected = Request(layer, 0), layer.project(1)
    assert_close(layer.decode(projected, [1], [0]), request.step(projected, 1))


@pytest.mark.parametrize(
    ("slots", "options", "message"),
    [
        ([[0, 1, 2]], {}, r"conv_pool: .* expected \[slots, 5 or more, 768\]"),
        ([0, 1], {}, r"state_indices: got shape \[2\], expected \[1\]"),
        ([0], dict(epsilon=0.0), "epsilon: got 0.0"),
    ],
)
def test_bad_arguments(slots, options, message):
    layer = Layer(2, 3, 2)
    before = layer.pools()
    with pytest.raises(ValueError, match=message):
        layer.decode(layer.project(1), [1], slots, **options)
    assert_unchanged(layer, before)


@pytest.mark.parametrize("replay", [False, True])
def test_opcheck(backend, replay):
    layer = Layer(1, 2, 2, replay)
    layer.conv_states = layer.conv_states.nan_to_num()
    arguments = layer.arguments(layer.project(2), [2], [1] if replay else [[1, 0]])
    options = dict(record_pool=layer.records.nan_to_num()) if replay else {}
    results = torch.library.opcheck(torch.ops.vllm_ascend_k3.npu_kda_decode, arguments, options)
    assert set(results.values()) == {"SUCCESS"}
