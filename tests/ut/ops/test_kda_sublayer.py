"""The decode with its projections, against the layer's float64 definition."""

from functools import partial

import pytest
import torch

from tests.support.ops.kda_case import assert_close, int32
from tests.support.ops.sublayer_case import Sublayer, SublayerRequest
from vllm_ascend_k3 import ops

on_each_backend = pytest.mark.parametrize("backend", ["ascendc-a3", "ascendc-a5", "torch"], indirect=True)


def _mutation_case(hidden, heads, sequences, steps, qkv, length=None):
    layer, length = Sublayer(hidden, heads, sequences * steps, steps, qkv), length or steps
    slots = torch.arange(sequences * steps).view(sequences, steps).tolist()
    return partial(layer.run, layer.tokens(sequences * length), [length] * sequences, slots)


MUTATION_CASES = [
    partial(_mutation_case, 256, 1, 2, 1, "int8 nz"),
    partial(_mutation_case, 256, 1, 1, 9, "bfloat16"),
    partial(_mutation_case, 64, 2, 70, 1, "int8"),
]


def check_steps(layer, steps, *calls):
    """Each call gives the requests' lengths, and how many tokens of each are then kept."""
    count, accepted = len(calls[0][0]), None
    slots = torch.randperm(count * steps).view(count, steps).tolist()
    requests = [SublayerRequest(layer, row[0]) for row in slots]
    for lengths, keeps in calls:
        x = layer.tokens(sum(lengths))
        y = layer.run(x, lengths, slots, accepted)
        for request, own, got, keep, row in zip(
            requests, x.split(lengths), y.split(lengths), keeps, slots, strict=True
        ):
            assert_close(got, request.step(own, keep))
            assert_close(layer.states[row[keep - 1]], request.state)
            assert_close(layer.conv_states[row[0], keep - 1 : keep + 2], request.conv_state)
        accepted = keeps


@on_each_backend
@pytest.mark.parametrize(
    ("qkv", "form", "dtype"),
    [
        ("bfloat16", "bounded", torch.float32),
        ("int8 nz", "bounded", torch.bfloat16),
        ("int8", "softplus", torch.float32),
    ],
)
def test_drafts_of_which_some_are_accepted(backend, seeded, qkv, form, dtype):
    layer = Sublayer(800, 2, 12, 4, qkv, form=form, dtype=dtype)
    check_steps(layer, 4, ([4, 4, 3], [4, 1, 2]), ([1, 4, 2], [1, 3, 2]))


@on_each_backend
def test_one_token_of_one_head(backend, seeded):
    check_steps(Sublayer(32, 1, 1, qkv="int8 nz"), 1, ([1], [1]), ([1], [1]))


@pytest.mark.parametrize(
    ("backend", "qkv", "heads", "sequences"),
    [
        ("ascendc-a3", "int8", 2, 25),
        ("ascendc-a5", "bfloat16", 3, 32),
        pytest.param("ascendc-a3", "bfloat16", 6, 130, marks=pytest.mark.long),
        pytest.param("ascendc-a5", "int8 nz", 6, 130, marks=pytest.mark.long),
    ],
    indirect=["backend"],
)
def test_enough_sequences_for_groups_of_heads(backend, seeded, qkv, heads, sequences):
    check_steps(Sublayer(96, heads, sequences, qkv=qkv), 1, ([1] * sequences, [1] * sequences))


@pytest.mark.long
@pytest.mark.parametrize("qkv", ["bfloat16", "int8 nz"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_groups_in_which_some_cores_end_on_padding(twin_backend, seeded, qkv, dtype):
    """The projections of the next group take over the UB from whatever the decode did last."""
    layer, lengths = Sublayer(32, 3, 140, 2, qkv, dtype=dtype), [n % 3 for n in range(70)]
    slots = [[-1, -1] if n % 5 == 0 else [2 * n, 2 * n + 1] for n in range(70)]
    requests, x = [SublayerRequest(layer, 2 * n) for n in range(70)], layer.tokens(sum(lengths))
    y = layer.run(x, lengths, slots)
    for request, row, own, got in zip(requests, slots, x.split(lengths), y.split(lengths), strict=True):
        if row[0] < 0:
            assert not got.any()
        elif len(own):
            assert_close(got, request.step(own, 1))


@pytest.mark.long
@pytest.mark.parametrize(
    ("backend", "qkv", "hidden", "heads", "sequences", "steps"),
    [
        ("ascendc-a3", "int8 nz", 7168, 6, 16, 8),
        ("ascendc-a5", "bfloat16", 7168, 12, 16, 1),
        ("ascendc-a3", "int8", 8192, 1, 16, 16),
        ("ascendc-a5", "int8 nz", 64, 128, 2, 1),
    ],
    indirect=["backend"],
)
def test_the_served_and_the_largest_sizes(backend, seeded, qkv, hidden, heads, sequences, steps):
    layer = Sublayer(hidden, heads, sequences * steps, steps, qkv)
    check_steps(layer, steps, ([steps] * sequences, [1 + n % steps for n in range(sequences)]))


@on_each_backend
@pytest.mark.parametrize("qkv", ["bfloat16", "int8 nz"])
def test_padding_gives_zeros_and_touches_nothing_whatever_it_holds(backend, seeded, qkv):
    """Rows before the first sequence, in the null slot, outside the pool, and behind the last sequence."""
    layer = Sublayer(64, 2, 3, qkv=qkv)
    request, x = SublayerRequest(layer, 2), layer.tokens(6)
    x[0], x[1], x[3], x[5] = torch.nan, 0, torch.inf, torch.nan
    before = layer.pools()
    y = layer.run(x, [1, 1, 1], [0, 2, 3], null_slot=0, cu_seqlens=int32([1, 2, 3, 4]))
    assert_close(y[2:3], request.step(x[2:3], 1))
    assert not y[[0, 1, 3, 4, 5]].any()
    for pool, old in zip(layer.pools(), before, strict=True):
        torch.testing.assert_close(pool[:2], old[:2], rtol=0, atol=0, equal_nan=True)


def test_inputs_with_gaps_between_their_rows(twin_backend, seeded):
    layer = Sublayer(64, 1, 2)
    layer.o = layer.o.T.contiguous().T
    request, x = SublayerRequest(layer, 1), layer.tokens(2).repeat(1, 2)[:, :64]
    assert_close(layer.run(x, [1, 1], [1, 0])[:1], request.step(x[:1], 1))


@pytest.mark.parametrize(
    ("hidden", "tokens", "message"),
    [(32, 257, "T is 257 .* up to 256 tokens"), (48, 1, "C is 48, .* multiple of 32")],
)
def test_sizes_that_the_kernel_does_not_take(twin_backend, hidden, tokens, message):
    layer = Sublayer(hidden, 1, 1)
    with pytest.raises(ValueError, match=message):
        layer.run(layer.tokens(tokens), [1], [0])


@pytest.mark.parametrize(
    ("qkv", "change", "message"),
    [
        ("int8", dict(qkv_scales=None), r"qkv_scales: got None, expected float32 \[384\]"),
        (
            "bfloat16",
            dict(qkv_scales=torch.ones(384)),
            "qkv_weight: got dtype torch.bfloat16, expected torch.int8",
        ),
        ("int8", dict(qkv_weight=torch.ones(384, 32).char()), r"qkv_weight: .* expected \[32, 384\] in int8"),
        ("int8", dict(o_weight=torch.ones(128, 32).bfloat16()), r"o_weight: .* expected \[32, 128\]"),
        ("int8", dict(x=torch.ones(1, 1, 32).bfloat16()), r"x: got shape \[1, 1, 32\]"),
        ("int8", dict(state_indices=int32([0, 0])), r"state_indices: got shape \[2\], expected \[1\]"),
    ],
)
def test_bad_arguments(qkv, change, message):
    layer = Sublayer(32, 1, 1, qkv=qkv)
    before = layer.pools()
    with pytest.raises(ValueError, match=message):
        ops.npu_kda_sublayer(**layer.call(layer.tokens(1), [1], [0]) | change)
    torch.testing.assert_close(layer.pools(), before, rtol=0, atol=0, equal_nan=True)
