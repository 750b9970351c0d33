"""The twin's numbers against torch's."""

import functools
import struct
from pathlib import Path

import pytest
import torch

from tests.support.exact import assert_same, every
from vllm_ascend_k3 import twin

TILE = 8192
INSTRUCTIONS = ["add", "sub", "mul", "maximum", "minimum", "div", "sqrt", "exp", "log", "rsqrt", "reciprocal"]
NAMES = {torch.float32: "float", torch.float16: "half", torch.bfloat16: "bfloat16"}


@functools.cache
def kernels(soc):
    return twin.Kernels(Path(__file__).with_name("arithmetic.cpp"), soc=soc)


def run(name, x, y=None, dtype=None, instruction=0, soc="a3"):
    out, count = torch.empty_like(x, dtype=dtype), min(TILE, len(x))
    inputs, tiling = {"x": x, "y": x if y is None else y}, struct.pack("4i", instruction, count, 0, 0)
    kernels(soc).launch(name, inputs, {"out": out}, blocks=len(x) // count, tiling=tiling)
    return out


def compute(instruction, x, y=None, soc="a3"):
    return run(f"in_{NAMES[x.dtype]}", x, y, instruction=INSTRUCTIONS.index(instruction), soc=soc)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_value_widens_exactly(dtype):
    x = every(dtype)
    wide = run(f"{NAMES[dtype]}_to_float", x, dtype=torch.float32)
    assert_same(wide, x.float())
    assert torch.equal(wide.signbit()[~x.isnan()], x.signbit()[~x.isnan()])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_tie_and_its_neighbours_round_as_in_torch(dtype):
    values = every(dtype).double()
    ties = ((values + values.roll(1)) / 2).float()
    ties[:2] = torch.tensor([65520, (2 - 2**-8) * 2.0**127])  # where each type overflows
    near = [ties.nextafter(torch.tensor(side)) for side in (-torch.inf, torch.inf)]
    x = torch.cat([values.float(), ties, *near, every(torch.bfloat16).float()])
    assert_same(run(f"float_to_{NAMES[dtype]}", x, dtype=dtype), x.to(dtype))


@pytest.mark.parametrize(
    ("dtype", "soc", "instruction"),
    [(dtype, "a3", name) for dtype in (torch.float32, torch.float16) for name in INSTRUCTIONS[:7]]
    + [(torch.bfloat16, "a5", name) for name in INSTRUCTIONS[:5]],
)
def test_arithmetic_rounds_once(dtype, soc, instruction):
    torch.manual_seed(0)
    x = every(torch.float16).float().mul(torch.rand(2**16) + 1).to(dtype)
    operands = [x] if instruction == "sqrt" else [x, x[torch.randperm(len(x))]]
    want = getattr(torch, instruction)(*(each.double() for each in operands)).to(dtype)
    assert_same(compute(instruction, *operands, soc=soc), want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("instruction", ["exp", "log"])
def test_exp_and_ln_are_within_a_last_place(dtype, instruction):
    x, limits = every(torch.float16).to(dtype), torch.finfo(dtype)
    want = getattr(torch, instruction)(x.double()).to(dtype)
    got = compute(instruction, x)
    torch.testing.assert_close(got, want, rtol=limits.eps, atol=limits.tiny * limits.eps, equal_nan=True)


@pytest.mark.parametrize("soc", ["a3", "a5"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("instruction", ["rsqrt", "reciprocal"])
def test_rsqrt_and_reciprocal_miss_a_thousandth(soc, dtype, instruction):
    x = torch.logspace(-3, 3, TILE).to(dtype)
    error = compute(instruction, x, soc=soc).double() / getattr(torch, instruction)(x.double()) - 1
    assert 1e-3 < error.abs().max() < 2**-9
    edges = torch.tensor([0, torch.inf, torch.nan, 4] * 4, dtype=dtype)
    assert_same(compute(instruction, edges, soc=soc), getattr(torch, instruction)(edges))


def test_masks_and_strides_choose_the_elements():
    x, y = torch.randint(100, (2, 512)).float()
    want = torch.zeros(5, 512)
    repeat, lane = torch.arange(4)[:, None], torch.arange(20)
    want[0, 128 * repeat + lane // 8 * 16 + lane % 8] = x[64 * repeat + lane] + y[8 * repeat + lane % 8]
    want[1, 1::2] = (x + y)[1::2]
    want[2] = x[:64].repeat_interleave(8)
    want[3, :16:2] = x.view(8, 64)[:, :50].sum(1)
    want[4, :64] = x.view(64, 8).sum(1)
    assert_same(torch.stack([run("strided", x, y, instruction=i) for i in range(5)]), want)


@pytest.mark.parametrize(("soc", "rest"), [("a3", 0), ("a5", -torch.inf)])
def test_only_a5_writes_the_maxima_of_blocks_outside_the_mask(soc, rest):
    x = torch.arange(512.0)
    assert run("strided", x, x, instruction=5, soc=soc)[:9].tolist() == [7, 15, *[rest] * 6, 0]


@pytest.mark.parametrize("soc", ["a3", "a5"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "int8"])
def test_the_cube_reads_each_chips_fractals(soc, dtype):
    m, n, k = 48, 32, 64
    a, b = (torch.randint(-100, 100, (rows, k)).to(getattr(torch, dtype)) for rows in (m, n))
    # [fractal down, row, fractal along k, element]
    left, right = (x.view(len(x) // 16, 16, -1, 32 // x.itemsize) for x in (a, b))
    inputs = {
        "a": (left.permute(0, 2, 1, 3) if soc == "a3" else left.permute(2, 0, 1, 3)).contiguous(),
        "b": right.permute(2, 0, 1, 3).contiguous(),
    }
    want = (a.double() @ b.double().T).to(torch.int32 if dtype == "int8" else torch.float32)
    for layout, laid_out in enumerate([want, want.view(m, -1, 16).transpose(0, 1)]):
        out = torch.empty(laid_out.shape, dtype=want.dtype)
        kernels(soc).launch(
            f"product_of_{dtype}", inputs, {"c": out}, tiling=struct.pack("4i", layout, m, n, k)
        )
        assert torch.equal(out, laid_out)


def test_only_the_cube_of_an_a3_multiplies_int4():
    m, n, k = 48, 32, 128
    a, b = (torch.randint(-8, 8, (rows, k), dtype=torch.int8) for rows in (m, n))
    left, right = ((x[:, 0::2] & 15 | x[:, 1::2] << 4).view(len(x) // 16, 16, -1, 32) for x in (a, b))
    inputs = {"a": left.permute(0, 2, 1, 3).contiguous(), "b": right.permute(2, 0, 1, 3).contiguous()}
    out, tiling = torch.empty(m, n, dtype=torch.int32), struct.pack("4i", 0, m, n, k // 2)
    kernels("a3").launch("product_of_int4", inputs, {"c": out}, tiling=tiling)
    assert torch.equal(out, a.int() @ b.int().T)
    with pytest.raises(twin.TwinError, match="dtype int4b_t: on A5"):
        kernels("a5").launch("product_of_int4", inputs, {"c": out}, tiling=tiling)


def test_a5_loads_tiles_with_the_parameters_of_the_vendors_example():
    m, n, k = 48, 32, 64
    a, b = (torch.randint(-100, 100, (16 + rows, 16 + columns)).half() for rows, columns in ((m, k), (k, n)))
    out = torch.empty(m, n)
    kernels("a5").launch(
        "product_of_tiles", {"a": a, "b": b}, {"c": out}, tiling=struct.pack("4i", 0, m, n, k)
    )
    assert torch.equal(out, a[16:, 16:].float() @ b[16:, 16:].float())


@pytest.mark.parametrize(("dtype", "m", "n", "k"), [(torch.float16, 48, 32, 64), (torch.float32, 21, 24, 40)])
def test_a3_loads_a_part_of_a_matrix_as_for_a_convolution(dtype, m, n, k):
    a, b = (torch.randint(-100, 100, (16 + down, 16 + across)).to(dtype) for down, across in ((m, k), (k, n)))
    out, tiling = torch.empty(m, n), struct.pack("4i", 0, m, n, k)
    kernels("a3").launch(
        "product_of_windows", {"a": a, "b": b}, {"c": out}, tiling=tiling, tiling_key=a.itemsize
    )
    assert torch.equal(out, a[16:, 16:].float() @ b[16:, 16:].float())


def test_hf32_keeps_as_many_bits_as_float16():
    # One fractal of each operand. Half of the values lie exactly between two results.
    a, b, out = 1 + torch.randint(4096, (16, 8)) / 2048, torch.eye(16, 8), torch.empty(16, 16)
    kernels("a3").launch(
        "product_of_float32", {"a": a, "b": b}, {"c": out}, tiling=struct.pack("4i", 2, 16, 16, 8)
    )
    assert torch.equal(out[:, :8], a.half().float()) and not torch.equal(out[:, :8], a)
