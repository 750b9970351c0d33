"""The twin's registers against torch. The lanes are laid out as on the vendor's pages."""

import functools
import struct
from pathlib import Path

import pytest
import torch

from tests.support.exact import assert_same, every
from vllm_ascend_k3 import twin

STEPS = [
    "masked product", "MulDstAdd", "Axpy", "Div", "ExpSub", "Select", "maxima", "Interleave", "DeInterleave",
    "load alternating", "store alternating", "broadcasts", "widen", "saturate", "Sub and Sqrt", "merge",
    "sum and minimum", "pairs and Arange", "whole numbers", "masks", "halves", "packed", "blocks",
    "store blocks", "even and odd",
]  # fmt: skip
MASK = torch.arange(64) < 40


@functools.cache
def kernels():
    return twin.Kernels(Path(__file__).with_name("registers.cpp"), soc="a5")


def run(step, a, b):
    """Two registers for each row, in and out."""
    x = torch.cat([a, b], -1)
    out, count = torch.empty_like(x), min(x.numel(), 8192)
    tiling = struct.pack("2i", STEPS.index(step), count)
    kernels().launch("steps", {"x": x}, {"out": out}, blocks=x.numel() // count, tiling=tiling)
    return out.chunk(2, -1)


@pytest.fixture
def operands():
    a, b = torch.randn(2, 16, 64, generator=torch.Generator().manual_seed(0))
    a[1, 3], b[2, 5], a[3, 50], b[4, 60] = torch.nan, torch.nan, torch.nan, torch.nan
    return a, b


def test_lanes_outside_the_mask_become_zero(operands):
    a, b = operands
    assert_same(run("masked product", a, b)[0], torch.where(MASK, a * b, 0))
    assert_same(run("Select", a, b)[0], torch.where(MASK & (b < 0.5), a, b))


def test_a_multiply_add_rounds_once(operands):
    a, b = operands
    assert_same(run("MulDstAdd", a, b)[0], (a.double() ** 2 + b).float())
    assert_same(run("Axpy", a, b)[0], (3 * b.double() + a).float())


def test_exp_and_div_have_no_subnormals(operands):
    a, b = operands
    assert_same(run("Div", a, b)[0], a / b)
    torch.testing.assert_close(run("ExpSub", a, b)[0], (a - b).exp(), rtol=2e-7, atol=0, equal_nan=True)
    a[0, :4], b[0, :4] = torch.tensor([1e-39, 1e-30, 1e-30, -50]), torch.tensor([1e-9, 1e-39, 1e9, 40])
    assert run("Div", a, b)[0][0, :3].tolist() == [0, torch.inf, 0]
    assert run("ExpSub", a, b)[0][0, 3] == 0


def test_maxima_pass_over_masked_lanes_and_not_over_nan(operands):
    of_blocks, of_all = run("maxima", *operands)
    a, b = (torch.where(MASK, x, -torch.inf) for x in operands)
    assert_same(of_blocks[:, :8], a.unflatten(1, (8, 8)).amax(-1))
    assert_same(of_all[:, 0], b.amax(-1))


def test_differences_roots_and_whole_numbers(operands):
    a, b = operands
    assert_same(run("Sub and Sqrt", a, b), (a - b, b.double().sqrt().float()))
    floors, ceilings = run("whole numbers", 9 * a, 9 * b)
    assert_same((floors, ceilings.view(torch.int32)), ((9 * a).floor(), (9 * b).ceil().nan_to_num().int()))
    sums, counted = run("pairs and Arange", a, b)
    assert_same(sums, torch.cat([a[:, ::2] + a[:, 1::2], torch.zeros(16, 32)], 1))
    assert_same(counted, torch.arange(65.0, 1, -1).expand(16, 64))


def test_masks_that_merge_compare_or_come_from_the_ub(operands):
    a, b = operands
    assert_same(run("merge", a, b), (torch.where(MASK, a.minimum(b), a), torch.where(MASK, b[:, :1], 0)))
    # A lane of 32 bits has every fourth bit.
    loaded = (a[:, :8, None].view(torch.int32) >> torch.arange(0, 32, 4) & 1).flatten(1).float()
    assert_same(run("masks", a, b), (torch.where(a > b, a, b), loaded))


def test_a_sum_and_a_minimum_with_its_index(operands):
    a, b = ((100 * x).round() for x in operands)
    sums, minima = run("sum and minimum", a, b)
    assert_same(sums[:, 0], a[:, :40].sum(1))
    assert_same((minima[:, 0], minima[:, 1].view(torch.int32).long()), tuple(b[:, :40].min(1)))
    assert not sums[:, 1:].any() and not minima[:, 2:].any()


def test_lanes_of_16_bits(operands):
    a, b = (x.half().repeat(1, 2) for x in operands)
    got = run("halves", a.view(torch.float32), b.view(torch.float32))
    assert_same([x.view(torch.half) for x in got], [a * b, a[:, 5:6].expand(16, 128)])
    assert_same(run("packed", *operands)[0].view(torch.bfloat16), torch.cat(operands, 1).bfloat16())


def test_layouts(operands):
    a, b = operands
    x = torch.cat(operands, -1)
    for step in ("Interleave", "store alternating"):
        assert_same(run(step, a, b), torch.stack(operands, -1).flatten(1).chunk(2, -1))
    for step in ("DeInterleave", "load alternating"):
        assert_same(run(step, a, b), (x[:, ::2], x[:, 1::2]))
    assert_same(run("broadcasts", a, b), (a[:, 3:4].expand(-1, 64), a[:, 8:16].repeat_interleave(8, 1)))
    assert_same(run("blocks", a, b), (x.unflatten(1, (16, 8))[:, 1::2].flatten(1), a[:, 16:24].repeat(1, 8)))


def test_strided_stores_fill_the_gaps_of_each_other(operands):
    blocks = torch.stack([x.unflatten(1, (8, 8)) for x in operands], 2)
    assert_same(run("store blocks", *operands), blocks.flatten(1).chunk(2, -1))


def test_two_casts_fill_the_even_and_the_odd_lanes(operands):
    a, b = (x.bfloat16() for x in operands)
    both, odd = (x.view(torch.bfloat16) for x in run("even and odd", *operands))
    assert_same(both, torch.stack([a, b], -1).flatten(1))
    assert_same(odd, torch.stack([torch.zeros_like(b), b], -1).flatten(1))


def test_casts_to_float():
    narrow = every(torch.bfloat16).view(-1, 64)
    integers = torch.randint(-(2**31), 2**31, narrow.shape, generator=torch.Generator().manual_seed(0)).int()
    got = run("widen", narrow.repeat(1, 2).view(torch.float32), integers.view(torch.float32))
    assert_same(got, (narrow.float(), integers.float()))


def test_casts_to_float8_saturate_and_turn_nan_into_zero():
    x = every(torch.bfloat16).float().view(-1, 64)
    for got, dtype in zip(run("saturate", x, x), (torch.float8_e4m3fn, torch.float8_e5m2), strict=True):
        largest = torch.finfo(dtype).max
        want = x.nan_to_num().clamp(-largest, largest).to(dtype)
        assert torch.equal(got.view(torch.int32), want.view(torch.uint8).int())
