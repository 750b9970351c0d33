from functools import partial

import pytest
import torch

from tests.support.ops.front_case import residual_case, residual_definition
from vllm_ascend_k3 import ops

pytestmark = pytest.mark.usefixtures("seeded")
on_each_backend = pytest.mark.parametrize("backend", ["ascendc-a3", "ascendc-a5", "torch"], indirect=True)

MUTATION_CASES = [
    lambda: partial(ops.npu_attn_res_fwd, **residual_case(65, addends=2, block_write_idx=2)),
    lambda: partial(ops.npu_attn_res_fwd, **residual_case(65, blocks=0, addends=0, output_norm_weight=None)),
]


def check(call):
    x, bank, blocks = call["prefix_sum"], call["block_residual"], call["num_valid_blocks"]
    before, want_bank = x.clone(), bank.clone()
    out, total = ops.npu_attn_res_fwd(**call)
    addends = [call[name] for name in ("addend", "second_addend") if call[name] is not None]
    assert torch.equal(total, x + sum(addends)) and torch.equal(x, before)
    if "block_write_idx" in call:
        want_bank[:, call["block_write_idx"]] = total
    torch.testing.assert_close(bank, want_bank, rtol=0, atol=0, equal_nan=True)
    weights = call["norm_weight"], call["proj_weight"][0], call["output_norm_weight"]
    want = residual_definition(
        total, bank[:, :blocks], *weights, call["norm_eps"], call.get("output_norm_eps", 1e-5)
    )
    torch.testing.assert_close(out.double(), want, rtol=2**-8, atol=1e-4)


@on_each_backend
@pytest.mark.parametrize(
    ("tokens", "options"),
    [
        (1, {"blocks": 0, "addends": 0, "block_write_idx": 0}),
        (3, {"blocks": 14, "norm_eps": 0.5, "output_norm_eps": 2.0}),
        (2, {"width": 7168, "blocks": 7, "addends": 2, "block_write_idx": 7}),
        # Some cores take three tokens, and some two.
        (131, {"blocks": 1, "addends": 2, "block_write_idx": 1}),
        (67, {"width": 768, "addends": 0, "output_norm_weight": None}),
    ],
)
def test_it_matches_the_definition(backend, tokens, options):
    check(residual_case(tokens, **options))


@on_each_backend
def test_views_are_read_and_the_banks_is_written(backend):
    call = residual_case(6, block_write_idx=2)
    check(call | {name: call[name][::2] for name in ("prefix_sum", "addend", "block_residual")})


def test_a_row_of_padding_spoils_no_later_token_of_its_core(twin_backend):
    call = residual_case(130)
    want, _ = ops.npu_attn_res_fwd(**call)
    call["prefix_sum"][:3, 0] = torch.tensor([torch.nan, torch.inf, 1e30])
    got, _ = ops.npu_attn_res_fwd(**call)
    assert got[:3].isnan().all() and torch.equal(got[3:], want[3:])


@pytest.mark.parametrize(
    "change",
    [
        {"block_residual": torch.zeros(3, 3, 256).bfloat16()},
        {"proj_weight": torch.zeros(256).bfloat16()},
        {"second_addend": torch.zeros(2, 256)},
        {"num_valid_blocks": 4},
        {"block_write_idx": 1},
        {"output_norm_eps": 0.1, "output_norm_weight": None},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_bad_argument_is_named(change):
    with pytest.raises(ValueError, match=f"^{next(iter(change))}: got"):
        ops.npu_attn_res_fwd(**residual_case(2) | change)
