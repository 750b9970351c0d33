"""SiTU and its two quantisations by their definitions, in float64."""

import math

import torch

K3 = dict(beta=4.0, linear_beta=25.0, activate_left=True)
# The kernels' two fractions are each within 5.2e-5 of tanh; the rest is float32's rounding.
TOLERANCE = 1.2e-4
# Under a gate of about -55 the kernels' divisor overflows, and a value this small becomes 0.
FLOOR = 1e-21


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def activations(rows, width):
    """Rows that stay linear, rows that saturate both clips, and those between."""
    sizes = torch.tensor([3.0, 0.02, 60.0, 0.5, 15.0]).repeat(rows)[:rows, None]
    return (randn(rows, 2 * width) * sizes).bfloat16()


def every_bfloat16():
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    return x[~x.isnan()]


def situ(x, beta, linear_beta, activate_left):
    gate, up = x.double().chunk(2, -1)[:: 1 if activate_left else -1]
    if linear_beta > 0:
        up = linear_beta * torch.tanh(up / linear_beta)
    return beta * torch.tanh(gate / beta) / (1 + torch.exp(-gate)) * up


def assert_int8(result, values):
    """Each integer is the nearest to a value within the tolerance."""
    y, scale = result
    assert (y.dtype, y.shape, scale.dtype) == (torch.int8, values.shape, torch.float32)
    peak, scale = values.abs().amax(-1, keepdim=True), scale.double()[:, None]
    assert (scale[peak == 0] == 1).all()
    visible = peak > FLOOR
    torch.testing.assert_close(127 * scale[visible], peak[visible], rtol=TOLERANCE, atol=0)
    rounding = (0.5 + 1e-5) * scale * visible
    assert ((y * scale - values).abs() <= rounding + TOLERANCE * values.abs() + FLOOR).all()


def mx_blocks(values):
    return torch.nn.functional.pad(values, (0, -values.shape[-1] % 64)).unflatten(-1, (-1, 2, 32))


def assert_mx(result, values, dtype=torch.float8_e4m3fn):
    """Each scale and each element is what some value within the tolerance gives."""
    y, mxscale = result
    blocks, largest = mx_blocks(values), torch.finfo(dtype).max
    assert (y.dtype, y.shape) == (dtype, values.shape)
    assert (mxscale.dtype, mxscale.shape) == (torch.float8_e8m0fnu, blocks.shape[:-1])
    exponent = mxscale.view(torch.uint8).double() - 127
    emax = math.floor(math.log2(largest))
    sizes = (blocks.abs() * (1 - TOLERANCE) - FLOOR).clamp(min=0), blocks.abs() * (1 + TOLERANCE)
    low, high = ((size.amax(-1).log2().floor() - emax).clamp(min=-127) for size in sizes)
    assert ((low <= exponent) & (exponent <= high)).all()
    low, high = ((size / 2 ** exponent[..., None]).clamp(max=largest).to(dtype).double() for size in sizes)
    got = mx_blocks(y.double()) * torch.where(blocks < 0, -1, 1)
    assert ((low <= got) & (got <= high)).all()


def accumulators(rows, width, groups=1):
    x = (randn(rows, 2 * width) * 3000).int()
    return x, dict(
        weight_scale=randn(groups, 2 * width, seed=1) * 0.01,
        activation_scale=randn(rows, seed=2).abs() * 0.3 + 0.01,
        bias=randn(groups, 2 * width, seed=3) * 0.1,
    )
