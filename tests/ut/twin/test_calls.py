"""The values of the vector calls that our own kernels do not use, against torch's."""

import functools
import re
import struct
from pathlib import Path

import pytest
import torch
from torch.nn.functional import leaky_relu, silu

from tests.support.exact import assert_same
from vllm_ascend_k3 import twin

pytestmark = pytest.mark.slow

PATH = Path(__file__).with_name("calls.cpp")
STEPS = re.findall(r"^  STEP\(\s*(\w+),", PATH.read_text(), re.MULTILINE)
# Whole numbers, so that every order of a sum gives the same result.
A, B = torch.randint(-200, 200, (2, 1024), generator=torch.Generator().manual_seed(0)).float()
KEPT = -999.0
ROUNDINGS = {
    1: torch.round,
    2: torch.floor,
    3: torch.ceil,
    4: lambda x: (x + x.sign() / 2).trunc(),
    5: torch.trunc,
}
COMPARISONS = [torch.lt, torch.gt, torch.eq, torch.le, torch.ge, torch.ne]


@functools.cache
def kernels(soc):
    return twin.Kernels(PATH, soc=soc, check_cpp=False)


def run_on(soc, step, a=A, b=B, n=0, dtype=torch.float32):
    """What the step does not write stays `KEPT`."""
    x, y, out = torch.zeros(1024), torch.zeros(1024), torch.full((1024,), KEPT)
    x.view(a.dtype)[: len(a)], y.view(b.dtype)[: len(b)] = a, b
    tiling = struct.pack("2i", STEPS.index(step), n)
    kernels(soc).launch("calls", {"x": x, "y": y, "out": out}, {"out": out}, tiling=tiling)
    return out.view(dtype)


@pytest.fixture(params=["a3", pytest.param("a5", marks=pytest.mark.long)])
def soc(request):
    return request.param


@pytest.fixture
def run(soc):
    return functools.partial(run_on, soc)


def padded(x):
    return torch.cat([x.flatten(), torch.full((1024 - x.numel(),), KEPT)])


def bits_of(x):
    return (x.view(torch.uint8)[:, None] >> torch.arange(8) & 1).flatten().bool()


def test_rectifiers(run):
    assert_same(run("relu"), A.relu())
    assert_same(run("leaky_relu"), leaky_relu(A, 0.25))
    assert_same(run("add_relu"), (A + B).relu())
    assert_same(run("sub_relu"), (A - B).relu())


def test_bitwise_calls(run):
    a, b = (A / 7).view(torch.int16), (B / 7).view(torch.int16)
    for step, want in (("and", a & b), ("or", a | b), ("not", ~a)):
        assert_same(run(step, a, b, dtype=torch.int16), want)
    # The API page's example: the sign stays.
    x = torch.tensor([0b1010101010101010], dtype=torch.uint16)
    assert run("shift_left", x, n=3, dtype=torch.uint16)[0].item() == 0b1101010101010000


@pytest.mark.parametrize("n", [5, 8, 61, 64, 1000])
def test_an_index_counts_up(run, n):
    assert_same(run("index", n=n), padded(torch.arange(n) - 3.0))


def test_copies_with_strides(run):
    assert_same(run("copy"), padded(A.view(-1, 2, 8)[:32, 0]))
    want = padded(A[:0]).view(8, 128)
    want[:3, :100] = A.view(4, 256)[:3, :100]
    assert_same(run("copy_rows"), want.flatten())


def test_a_call_can_take_the_mask_that_the_core_holds(run):
    assert_same(run("counted", n=203), padded((A * B[:8].repeat(128))[:203]))
    want = padded(torch.where(torch.arange(128) % 64 < 20, A[:128].abs(), KEPT))
    assert_same(run("held_mask", n=20), want)
    assert_same(run("inherited_mask", n=20), want)
    assert_same(run("reset_mask", n=20), padded(A[:128].abs()))


@pytest.mark.parametrize("mode", ROUNDINGS)
def test_casts_round_as_their_mode_says(run, mode):
    x = torch.cat([A[:508] / 4, torch.tensor([3e9, -3e9, 0.49999997, 2**23 + 1])])
    want = ROUNDINGS[mode](x.double())
    assert_same(run("float_to_float", x, n=mode)[:512], want.float())
    assert_same(run("float_to_int64", x, n=mode, dtype=torch.int64), want.long())
    assert_same(
        run("float_to_int32", x, n=mode, dtype=torch.int32)[:512], want.clamp(-(2**31), 2**31 - 1).int()
    )
    x = (A[:512] * 0.75).half()
    want = ROUNDINGS[mode](x.double()).clamp(-128, 127)
    assert_same(run("half_to_int8", x, n=mode, dtype=torch.int8)[:512], want.to(torch.int8))
    # From 1024 to 2048, the halves are the whole numbers.
    x = (A[:512] / 4 + 1500) * B[:512].sign()
    assert_same(run("float_to_half", x, n=mode, dtype=torch.half)[:512], ROUNDINGS[mode](x).half())


def test_casts_of_integers_to_halves(run):
    x = torch.arange(-128, 128, dtype=torch.int8)
    assert_same(run("int8_to_half", x, dtype=torch.half)[:256], x.half())
    x = A[:512].int() * 31
    assert_same(run("int32_to_half", x, dtype=torch.half)[:512], (x / 2).half())


def with_index(value, index):
    return torch.stack([value, index.int().view(torch.float32)], -1)


@pytest.mark.parametrize("n", [3, 64, 100, 1024])
def test_reductions_of_a_count(run, n):
    assert_same(run("sum", n=n), padded(A[:n].sum().repeat(2)))
    assert_same(run("max", n=n), padded(with_index(*A[:n].max(0))))


def test_reductions_of_strided_repeats(run):
    rows = A.view(8, 128)
    assert_same(run("strided_sum"), padded(rows[:, :40].sum()))
    masked = torch.where(torch.arange(128) < 40, rows, torch.inf).flatten()
    assert_same(run("strided_min"), padded(with_index(*masked.min(0))))


def test_reductions_of_each_repeat_block_and_pair(run, soc):
    pairs = with_index(*A.view(16, 64).min(1))
    for order, want in enumerate([pairs, pairs.flip(1), pairs[:, 0], pairs[:, 1]]):
        assert_same(run("repeat_min", n=order), padded(want))
    left_out = KEPT if soc == "a3" else torch.inf
    assert_same(
        run("block_min"), padded(torch.where(torch.arange(128) % 2 == 0, A.view(128, 8).amin(1), left_out))
    )
    assert_same(run("pairs"), padded(A.view(512, 2).sum(1)))


@pytest.mark.parametrize("mode", range(6))
def test_a_comparison_gives_a_bit_for_each_element(run, mode):
    a, b = A % 3 - 1, B % 3 - 1
    a[5] = torch.nan
    assert_same(bits_of(run("compare", a, b, mode)[:32]), COMPARISONS[mode](a, b))
    assert_same(bits_of(run("compare_scalar", a, n=mode)[:32]), COMPARISONS[mode](a, 0))


def test_bits_choose_elements(run):
    assert_same(bits_of(run("compare_in_register")[:2]), (A < B)[:64])
    b = B / 7
    bits = bits_of(b)
    assert_same(run("select", b=b, n=2), padded(torch.where(bits[:1024], A, KEPT)[:1000]))
    assert_same(run("select", b=b, n=0), padded(torch.where(bits[:64].repeat(16), A, KEPT)[:1000]))
    assert_same(run("select_scalar", b=b), padded(torch.where(bits[:1024], A, 7)[:1000]))
    assert_same(run("odd_elements"), padded(A.view(-1, 2, 8)[:32, 0, 1::2]))
    want = A.view(8, 128)[:2, :100][bits.view(-1, 256)[:2, :100]]
    got = run("by_pattern", b=b)
    assert_same(got[:-1], padded(want)[:-1])
    assert got[-1] == len(want)


def test_gathers(run):
    index = B.abs().int() * 5
    assert_same(run("gather", b=index * 4, n=1000), padded(A[4 + index[:1000]]))
    index = B[:128].abs().int() % 128
    assert_same(run("gather_blocks", b=index * 32), A.view(128, 8)[index].flatten())


def test_transposes(run):
    assert_same(run("transpose", A.half(), dtype=torch.half)[:256], A[:256].half().view(16, 16).T.flatten())
    assert_same(run("channels", n=11), padded(A[:240].view(2, 5, 24).mT))
    assert_same(run("channels", n=12), padded(A[:240].view(2, 24, 5).mT))
    assert_same(run("blocks"), A.view(16, 64).T.flatten())


def test_activations():
    x = A / 16
    for step, function in (("tanh", torch.tanh), ("sigmoid", torch.sigmoid), ("silu", silu)):
        torch.testing.assert_close(run_on("a3", step, x), padded(function(x[:1000].double()).float()))
    torch.testing.assert_close(
        run_on("a3", "tanh_of_halves", x.half(), dtype=torch.half)[:1024], x.tanh().half()
    )


def test_padding_takes_the_value_that_was_set(run):
    assert run("padding")[:9].tolist() == [5, 5, *A[:3].tolist(), 5, 5, 5, KEPT]


def test_a_kernel_prints(run, capfd):
    run("print", torch.tensor([1.5, -2, 3], dtype=torch.half))
    assert capfd.readouterr().out.splitlines() == [
        "[AIV Block 0/1] 0 1.5 text",
        "[AIV Block 0/1] DumpTensor: desc=7, addr=UB+0, data_type=half, dump_size=3",
        "[1.500000, -2.000000, 3.000000]",
    ]


@pytest.mark.parametrize(("op", "combine"), list(enumerate([torch.sum, torch.amax, torch.amin])))
def test_atomic_copies_of_several_cores_need_no_order(soc, op, combine):
    out = B[:256].clone()
    kernels(soc).launch("atomics", {"x": A, "out": out}, {"out": out}, blocks=4, tiling=struct.pack("i", op))
    assert_same(out, combine(torch.cat([A, B[:256]]).view(5, 256), 0))
