import re
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.support.ops.expert_case import Case, stored
from vllm_ascend_k3 import ops
from vllm_ascend_k3.bench.model import modelled

on_each_backend = pytest.mark.parametrize("backend", ["ascendc-a3", "torch"], indirect=True)

# Each expert's tokens, and the two widths. A tile has 128 tokens, and the workspace holds three tiles.
ROUTINGS = {
    "one token": ([1], 64, 64),
    "empty experts": ([0, 3, 0, 0, 1, 0], 128, 64),
    "one expert has all": ([0, 515, 0], 64, 64),
    "around a tile": ([127, 128, 129, 1], 64, 128),
    "around a fractal": ([7, 8, 9, 40, 41, 2, 1, 17], 192, 320),
    # The shallowest product in which a tile's rows do not wait for the last tile's, and the one below it.
    "deep": ([2, 1, 3, 1, 1], 1600, 64),
    "almost deep": ([2, 1, 3, 1, 1], 1536, 64),
    # A cube's columns take more than one pass, and the last is narrower.
    "wide": ([3, 1], 1216, 1088),
}
MUTATION_CASES = [
    lambda routing=ROUTINGS[name]: partial(ops.npu_expert_ffn, **Case.random(*routing).arguments())
    for name in ("around a fractal", "one expert has all", "deep", "wide")
]


@pytest.mark.parametrize("routing", ROUTINGS)
@on_each_backend
def test_it_matches_the_definition(backend, seeded, routing):
    case = Case.random(*ROUTINGS[routing])
    case.check(ops.npu_expert_ffn(**case.arguments()))


@pytest.mark.long
@on_each_backend
def test_the_released_widths(backend, seeded):
    case = Case.random([129, 0, 2], 3584, 3072)
    case.check(ops.npu_expert_ffn(**case.arguments()))


@on_each_backend
def test_a_part_with_20_cubes(backend, seeded):
    case = Case.random([128, 3], 320, 192)
    with modelled(part="Ascend910_9372", computes=True):
        case.check(ops.npu_expert_ffn(**case.arguments()))


@pytest.mark.parametrize(("beta", "linear_beta"), [(1.0, 0.0), (0.5, 2.0)])
@on_each_backend
def test_other_bounds(backend, seeded, beta, linear_beta):
    case = replace(Case.random([2, 3]), beta=beta, linear_beta=linear_beta)
    case.check(ops.npu_expert_ffn(**case.arguments()))


@on_each_backend
def test_every_int8_and_the_largest_sums(backend, seeded):
    case = Case.random([4], 3584, 64)
    case.x[0], case.x[1], case.x[2] = -128, 127, torch.arange(3584).to(torch.int8)
    case.x_scale[:2] /= 100
    case.w13.integers[0, ::2], case.w13.integers[0, 1::4] = -8, 7
    case.check(ops.npu_expert_ffn(**case.arguments()))


@pytest.mark.parametrize(
    ("counts", "taken"), [([2, -5, 3], [2, 0, 3]), ([4, 1 << 40, 2], [4, 5, 0]), ([0] * 3,) * 2]
)
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@on_each_backend
def test_counts_stay_inside_x_and_later_rows_are_left_alone(backend, seeded, counts, taken, dtype):
    case, live = Case.random(taken, spare=9 - sum(taken)), sum(taken)
    case.x_scale[live:] = torch.nan
    out = torch.full(case.x.shape, 7, dtype=torch.bfloat16)
    group_list = torch.tensor(counts).clamp(max=torch.iinfo(dtype).max).to(dtype)
    assert ops.npu_expert_ffn(**case.arguments() | {"group_list": group_list}, out=out) is out
    case.check(out)
    assert (out[live:] == 7).all()


@on_each_backend
def test_a_token_depends_on_no_other(backend, seeded):
    """Neither on their values, nor on their number: a request gets the same bits in any batch."""
    case = Case.random([200, 2])
    first = ops.npu_expert_ffn(**case.arguments())
    case.x_scale[[0, 200]] = torch.tensor([torch.nan, 0])
    again = ops.npu_expert_ffn(**case.arguments())
    assert again[0].isnan().all() and again[200].abs().max() < 1e-5
    assert torch.equal(again[1:200], first[1:200])
    alone = replace(case, x=case.x[[150, 201]], x_scale=case.x_scale[[150, 201]], counts=[1, 1])
    assert torch.equal(ops.npu_expert_ffn(**alone.arguments()), first[[150, 201]])


def test_the_packed_bytes_are_as_documented(seeded):
    integers = torch.randint(-8, 8, (2, 6, 192), dtype=torch.int8)
    packed = ops.pack_int4(stored(integers))
    assert packed.shape == (2, 3, 6, 32)
    for block in range(3):
        low, high = (integers[..., start + 32 * block :][..., :32] for start in (0, 96))
        assert torch.equal(packed[:, block], low & 15 | high << 4)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x", lambda x: x[:, :96], "x: got shape [5, 96], expected [T, H] with H a multiple of 64"),
        ("x", torch.Tensor.bfloat16, "x: got dtype torch.bfloat16"),
        ("x_scale", lambda x: x[:4], "x_scale: got shape [4], expected [5]"),
        ("group_list", lambda x: x[:0], "group_list: got shape [0]"),
        ("group_list", lambda x: x[:1], "w13: got shape [2, 2, 128, 32], expected [1, 2, 128, 32]"),
        ("w2", lambda x: x.flatten(1, 2), "w2: got shape [2, 128, 32], expected pack_int4's"),
        ("w13", lambda x: x.mT.contiguous().mT, "w13: got strides"),
        ("w2_scale", torch.Tensor.long, "w2_scale: got dtype torch.int64"),
        ("w13_scale_bias", lambda x: x[..., None], "w13_scale_bias: got shape [2, 128, 1]"),
        ("beta", lambda x: 0.0, "beta: got 0.0"),
    ],
)
def test_bad_arguments_are_named(name, change, message):
    arguments = Case.random([2, 3]).arguments()
    with pytest.raises(ValueError, match=re.escape(message)):
        ops.npu_expert_ffn(**arguments | {name: change(arguments[name])})


@pytest.mark.parametrize(
    ("backend", "hidden", "message"),
    [("ascendc-a5", 64, "int4 on the cube needs an A3"), ("ascendc-a3", 3648, "multiples of 64 up to 3584")],
    indirect=["backend"],
)
def test_what_the_kernel_does_not_take(backend, hidden, message):
    with pytest.raises(ValueError, match=message):
        ops.npu_expert_ffn(**Case.random([1], hidden).arguments())


@pytest.mark.long
@pytest.mark.parametrize("backend", ["ascendc-a3"], indirect=True)
def test_it_is_registered_with_torch(backend, seeded):
    checked = torch.library.opcheck(
        torch.ops.vllm_ascend_k3.npu_expert_ffn, (), Case.random([2, 1]).arguments()
    )
    assert set(checked.values()) == {"SUCCESS"}
