from functools import partial

import pytest
import torch

from tests.support.ops.front_case import assert_front, front_case
from vllm_ascend_k3 import ops

pytestmark = pytest.mark.usefixtures("seeded")
on_each_backend = pytest.mark.parametrize("backend", ["ascendc-a3", "ascendc-a5", "torch"], indirect=True)
# So many weights that three cubes share them.
WIDE = {"width": 1024, "experts": 100, "latent": 256}

MUTATION_CASES = [
    lambda: partial(ops.npu_moe_front, **front_case(5, "int8 packed")),
    lambda: partial(ops.npu_moe_front, **front_case(7, "int8 rows", blocks=5, **WIDE)),
    lambda: partial(ops.npu_moe_front, **front_case(3, delta=None, blocks=0)),
    lambda: partial(
        ops.npu_moe_front, **front_case(130, width=1024, experts=8, latent=32, top_k=1, blocks=0)
    ),
]


@on_each_backend
@pytest.mark.parametrize(
    ("tokens", "weight", "options"),
    [
        (1, "linear", {"experts": 8, "top_k": 2, "blocks": 1}),
        (3, "rows", {"experts": 5, "top_k": 5, "blocks": 0, "delta": None}),
        (2, "packed", {"blocks": 14, "renormalize": False, "scale": 1.5}),
        (1, "int8 rows", {"epsilon": 0.5, "out_epsilon": 2.0}),
        (17, "int8 packed", WIDE | {"top_k": 16}),
        (7, "linear", WIDE | {"experts": 99, "top_k": 64}),
    ],
)
def test_it_matches_the_definition(backend, tokens, weight, options):
    call = front_case(tokens, weight, **options)
    assert_front(call, ops.npu_moe_front(**call))


@pytest.mark.long
@pytest.mark.parametrize(
    ("tokens", "weight", "sizes"),
    [
        (8, "int8 packed", {}),
        (50, "linear", {}),
        (130, "int8 rows", {"width": 512, "experts": 3584, "latent": 64}),
    ],
)
def test_the_released_sizes_and_the_limits(twin_backend, tokens, weight, sizes):
    released = {"width": 7168, "experts": 896, "latent": 3584, "top_k": 16, "blocks": 8}
    call = front_case(tokens, weight, **released | sizes)
    assert_front(call, ops.npu_moe_front(**call))


@on_each_backend
@pytest.mark.parametrize("weight", ["linear", "int8 packed"])
def test_padding_rows_get_experts_that_exist_and_spoil_no_other_row(backend, weight):
    call = front_case(6, weight)
    for row, value in enumerate((torch.nan, torch.inf, 1e30)):
        call["running_sum"][row, 5] = value
    for name in ("running_sum", "delta", "bank"):
        call[name][3] = 0
    results = ops.npu_moe_front(**call)
    assert all(len(set(row) & set(range(24))) == 4 for row in results[-1].tolist())
    assert all(x[:3].isnan().all() for x in results[1:-1])
    rest = {name: call[name][3:] for name in ("running_sum", "delta", "bank")}
    assert_front(call | rest, [x[3:] for x in results])


def test_among_equals_the_lowest_number_wins(twin_backend):
    call = front_case(2, experts=200, top_k=6)
    call["gate_weight"][:] = call["gate_weight"][0].clone()
    call["bias"] = torch.zeros(200).index_fill(0, torch.tensor([199, 70, 130]), 0.5)
    call["bias"][:2] = torch.tensor([torch.nan, -torch.inf])
    assert ops.npu_moe_front(**call)[-1].tolist() == [[70, 130, 199, 2, 3, 4]] * 2


@on_each_backend
def test_scores_beyond_the_exponentials_range(backend):
    call = front_case(4)
    call["proj_weight"] *= 256
    assert_front(call, ops.npu_moe_front(**call))


def test_views_are_read_and_nothing_is_changed(twin_backend):
    call = front_case(6)
    call |= {name: call[name][::2] for name in ("running_sum", "delta", "bank")}
    before = call["running_sum"].clone()
    assert_front(call, ops.npu_moe_front(**call))
    assert torch.equal(call["running_sum"], before)


def test_no_tokens():
    assert [x.shape for x in ops.npu_moe_front(**front_case(0))] == [(0, n) for n in (256, 256, 96, 24, 4, 4)]


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [
        ({"width": 192}, "hidden width is 192"),
        ({"width": 7424}, "up to 7168"),
        ({"latent": 48}, "latent width is 48"),
        ({"experts": 3585}, "experts is 3585"),
        ({"experts": 65, "top_k": 65}, "top_k is 65"),
        ({"blocks": 15}, "16 entries"),
    ],
)
def test_sizes_that_the_kernel_does_not_take(twin_backend, sizes, reason):
    with pytest.raises(ValueError, match=reason):
        ops.npu_moe_front(**front_case(1, **sizes))


@pytest.mark.parametrize(
    "change",
    [
        {"bank": torch.zeros(3, 3, 256).bfloat16()},
        {"blocks": 4},
        {"out_weight": torch.ones(256)},
        {"gate_weight": torch.zeros(24, 128).bfloat16()},
        {"bias": torch.zeros(23)},
        {"down_weight": torch.zeros(96, 256, dtype=torch.int8)},
        {"down_scales": None},
        {"delta": torch.zeros(256).bfloat16()},
        {"top_k": 25},
        {"out_epsilon": -1.0},
        {"scale": torch.inf},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_bad_argument_is_named(change):
    with pytest.raises(ValueError, match=f"^{next(iter(change))}: got"):
        ops.npu_moe_front(**front_case(2, "int8 rows") | change)
