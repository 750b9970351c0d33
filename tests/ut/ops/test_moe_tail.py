"""`npu_moe_tail` against its float64 definition. It also runs the shared matmul on every layout."""

from functools import partial

import pytest
import torch

from vllm_ascend_k3 import ops
from vllm_ascend_k3.ops.ascendc import weights

K3 = 3584, 7168
BACKENDS = pytest.mark.parametrize("backend", ["ascendc-a3", "ascendc-a5", "torch"], indirect=True)
FORMATS = pytest.mark.parametrize("int8", [False, True], ids=["bf16", "int8"])


def inputs(tokens, latent, hidden, int8):
    """With the weight as vllm-ascend keeps it by default."""
    arguments = dict(
        x=(torch.randn(tokens, latent) * torch.logspace(-3, 2, tokens)[:, None]).bfloat16(),
        norm_weight=(1 + torch.randn(latent) / 4).bfloat16(),
        epsilon=1e-5,
    )
    if not int8:
        return arguments | dict(weight=torch.randn(hidden, latent).bfloat16().T)
    weight = torch.randint(-128, 128, (latent, hidden), dtype=torch.int8)
    return arguments | dict(weight=weight, weight_scale=(0.5 + torch.rand(hidden)) / 4096)


def call(arguments):
    weight = arguments["weight"]
    served = ops.pack_nz(weight) if weight.dtype == torch.int8 else weight
    return partial(ops.npu_moe_tail, **arguments | {"weight": served})


MUTATION_CASES = [
    lambda shape=shape: call(inputs(*shape))
    for shape in (
        (3, 96, 64, True),
        (1030, 32, 32, False),
        (1030, 32, 96, True),
        (20, 1024, 1024, True),
        (2, 4096, 32, True),
        (2, 4096, 416, True),  # On A3, there are more cubes than tiles.
    )
]


def assert_matches(y, x, norm_weight, weight, epsilon, weight_scale=None):
    """Up to the rounding of the result, and one step for each latent that float32 could round either way."""
    x, weight = x.double(), weight.double() * (1 if weight_scale is None else weight_scale)
    latent = x / (x.square().mean(1, keepdim=True) + epsilon).sqrt() * norm_weight
    if weight_scale is None:
        low, high = ((latent * (1 + error)).bfloat16().double() for error in (-1e-6, 1e-6))
    else:
        scale = (latent.abs().amax(1, keepdim=True) / 127).clamp(min=1e-300)
        low, high = ((latent / scale + error).round() * scale for error in (-1e-4, 1e-4))
    want, sizes = low @ weight, weight.abs_()
    allowed = (1 + 2**-8) * ((high - low).abs() + 1e-7 * low.abs()) @ sizes + 2**-8 * want.abs()
    assert y.dtype == torch.bfloat16 and y.shape == want.shape
    assert ((y - want).abs() <= allowed).all()


@pytest.mark.parametrize(
    "shape",
    [
        (1, 32, 32),
        (17, 96, 160),
        (3, 4096, 96),
        (2, 64, 8224),
        (40, 1152, 288),
        (1030, 32, 288),  # three windows, of which the last is short
        pytest.param((8, *K3), marks=pytest.mark.long),
        pytest.param((32, *K3), marks=pytest.mark.long),
    ],
    ids=str,
)
@FORMATS
@BACKENDS
def test_it_matches_the_definition(backend, seeded, shape, int8):
    arguments = inputs(*shape, int8)
    assert_matches(call(arguments)(), **arguments)


@pytest.mark.parametrize("layout", ["ND", "NZ", "TRANSPOSED_NZ", "int8 ND"])
def test_the_other_layouts_of_a_weight(twin_backend, seeded, monkeypatch, layout):
    arguments = inputs(5, 2080, 352, layout == "int8 ND")
    weight = arguments["weight"].contiguous()
    # Only a device has FRACTAL_NZ behind a Linear's shape, so the launch is told what `pack_nz` made.
    stored = {"NZ": ops.pack_nz(weight), "TRANSPOSED_NZ": ops.pack_nz(weight.T)}.get(layout, weight)
    monkeypatch.setattr(weights, "with_layout", lambda _: (stored, getattr(weights, layout.split()[-1])))
    assert_matches(ops.npu_moe_tail(**arguments), **arguments)


@FORMATS
@BACKENDS
def test_strided_inputs_and_a_token_of_zeros(backend, seeded, int8):
    arguments = inputs(6, 128, 192, int8)
    arguments |= {"x": arguments["x"][::2], "weight": arguments["weight"][:, ::2]}
    arguments |= {"weight_scale": arguments["weight_scale"][::2]} if int8 else {}
    arguments["x"][1] = 0
    assert_matches(ops.npu_moe_tail(**arguments), **arguments)


@pytest.mark.parametrize("latent", [64, 128], ids=["basic", "registers"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
@FORMATS
@BACKENDS
def test_a_token_outside_the_range_gives_nan_and_leaves_the_others(backend, seeded, int8, value, latent):
    arguments = inputs(3, latent, 64, int8)
    arguments["x"][1, 5] = value
    y = call(arguments)()
    assert y[1].isnan().all()
    assert_matches(y[::2], **arguments | {"x": arguments["x"][::2]})


@pytest.mark.parametrize(("latent", "hidden"), [(48, 32), (4128, 32), (32, 65536)])
def test_a_width_that_the_kernel_does_not_take(twin_backend, latent, hidden):
    with pytest.raises(ValueError, match="multiples of 32 up to"):
        ops.npu_moe_tail(**inputs(1, latent, hidden, True))


@pytest.mark.parametrize(
    ("int8", "name", "value"),
    [
        (True, "weight_scale", None),
        (True, "weight_scale", torch.ones(32)),
        (False, "weight_scale", torch.ones(64)),
        (False, "weight", torch.ones(64, 64).bfloat16()),
        (False, "weight", torch.ones(32, 64)),
        (False, "norm_weight", torch.ones(32)),
        (False, "epsilon", -1.0),
    ],
)
def test_a_bad_argument_is_named(int8, name, value):
    with pytest.raises(ValueError, match=f"^{name}.*: got .*, expected "):
        ops.npu_moe_tail(**inputs(2, 32, 64, int8) | {name: value})
