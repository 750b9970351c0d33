import pytest
import torch

from tests.support.ops.situ_case import K3, activations, assert_mx, every_bfloat16, mx_blocks, situ
from vllm_ascend_k3 import ops

pytestmark = pytest.mark.parametrize("backend", ["ascendc-a5", "torch"], indirect=True)

DTYPES = {36: torch.float8_e4m3fn, 35: torch.float8_e5m2}
SHAPES = [(1, 1), (70, 32), (70, 33), (300, 100), (2200, 384), (330, 3072), (70, 6145), (2, 33792)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_matches_the_definition(backend, shape):
    x = activations(*shape)
    assert_mx(ops.npu_situ_mx_quant(x, **K3), situ(x, **K3))


@pytest.mark.parametrize("dst_type", DTYPES)
def test_each_type_from_its_subnormals_to_saturation(backend, dst_type):
    values = every_bfloat16()
    up = values[(values.abs() > 1e-15) & (values.abs() < 1e15)]
    up = up[torch.randperm(len(up), generator=torch.Generator().manual_seed(0))]
    x = torch.stack([torch.cat([half, torch.ones_like(up)]) for half in (up, up.sort().values)])
    result = ops.npu_situ_mx_quant(x, 4.0, 0.0, False, dst_type)
    assert_mx(result, situ(x, 4.0, 0.0, False), DTYPES[dst_type])
    assert result[0].float().max() == torch.finfo(DTYPES[dst_type]).max


@pytest.mark.parametrize("shape", [(96,), (2, 3, 96), (0, 96), (2, 0, 96)], ids=str)
def test_the_defaults_on_a_strided_input_of_any_rank(backend, shape):
    x = activations(6, 96).flatten()[::2][: torch.Size(shape).numel()].view(shape)
    assert_mx(ops.npu_situ_mx_quant(x), situ(x, 1.0, 0.0, False))


def test_zeros_and_huge_inputs(backend):
    x = activations(4, 96)
    x[0], x[1, 32:64], x[2, :96], x[3, :5], x[3, 96:100] = 0, 0, -1000, torch.inf, -3e38
    assert_mx(ops.npu_situ_mx_quant(x, **K3), situ(x, **K3))


@pytest.mark.parametrize(("column", "value"), [(40, torch.nan), (140, -torch.nan), (140, torch.inf)])
def test_what_is_not_finite_stays_in_its_block(backend, column, value):
    x = activations(130, 96)
    y, mxscale = ops.npu_situ_mx_quant(x, activate_left=True)
    want_y, want_scale = mx_blocks(y.view(torch.uint8)), mxscale.view(torch.uint8)
    want_scale[1, 0, 1] = 255
    x[1, column] = value
    y, mxscale = ops.npu_situ_mx_quant(x, activate_left=True)
    assert torch.equal(mxscale.view(torch.uint8), want_scale)
    assert torch.equal(mx_blocks(y.view(torch.uint8))[want_scale != 255], want_y[want_scale != 255])


def test_on_a3_only_torch_serves_it(backend, monkeypatch):
    x = activations(3, 40)
    monkeypatch.setenv("VLLM_ASCEND_K3_SOC", "a3")
    if backend != "torch":
        with pytest.raises(ValueError, match="MXFP8 needs an A5"):
            ops.npu_situ_mx_quant(x, **K3)
        monkeypatch.delenv("VLLM_ASCEND_K3_BACKEND")
    assert_mx(ops.npu_situ_mx_quant(x, **K3), situ(x, **K3))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", torch.ones(2, 64)),
        ("x", torch.ones(2, 63, dtype=torch.bfloat16)),
        ("x", torch.ones((), dtype=torch.bfloat16)),
        ("beta", -1.0),
        ("linear_beta", torch.inf),
        ("dst_type", 40),
    ],
)
def test_a_bad_argument_is_named(backend, name, value):
    with pytest.raises(ValueError, match=f"^{name}: got"):
        ops.npu_situ_mx_quant(**{"x": activations(2, 32), name: value})


def test_opcheck(backend):
    results = torch.library.opcheck(torch.ops.vllm_ascend_k3.npu_situ_mx_quant, (activations(3, 40),), K3)
    assert set(results.values()) == {"SUCCESS"}
