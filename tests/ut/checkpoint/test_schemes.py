"""Each scheme's bytes against their definitions, and against compressed-tensors."""

import json

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.quantization.utils import calculate_qparams

from tests.support import reference_formats as reference
from vllm_ascend_k3.checkpoint.errors import CheckpointError
from vllm_ascend_k3.checkpoint.formats import read_format
from vllm_ascend_k3.checkpoint.schemes.base import Activations
from vllm_ascend_k3.checkpoint.schemes.fp8 import Fp8Blocks, Mxfp8
from vllm_ascend_k3.checkpoint.schemes.integer import Int4Channels, Int8Channels
from vllm_ascend_k3.checkpoint.schemes.mxfp4 import Mxfp4
from vllm_ascend_k3.checkpoint.schemes.w4a16 import Int4Groups
from vllm_ascend_k3.platforms.host.layers.packed_matrix import Matrix, Rounded, products

# With the relative error of rounding normal values, and a little room.
SCHEMES = {Int8Channels(): 0.008, Int4Channels(): 0.14, Int4Groups(): 0.11, Mxfp4(): 0.13}
SCHEMES |= {Mxfp8(): 0.035, Fp8Blocks(): 0.03}


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: scheme.name)
def test_a_matrix_comes_back_within_the_scheme_s_rounding(scheme):
    weight = normal(130, 160) * torch.logspace(-2, 0, 130)[:, None]
    weight[128:] = 0  # Whole rows, groups and blocks of zeros.
    tensors = scheme.encode(weight)
    assert {name: (tuple(t.shape), t.dtype) for name, t in tensors.items()} == {
        name: (field.shape, getattr(torch, field.dtypes[0]))
        for name, field in scheme.fields(130, 160).items()
    }
    scheme.check_values("m", tensors)
    error = scheme.decode(tensors, torch.float32) - weight
    assert 0 < error.norm() < SCHEMES[scheme] * weight.norm()
    assert not error[128:].any()


def test_every_w4a8_byte_holds_two_outputs():
    codes = torch.arange(-128, 128, dtype=torch.int8).view(8, 32)
    assert torch.equal(Int4Channels().integers(codes).double(), reference.unpack_w4a8(codes))
    assert Int4Channels().integers(torch.tensor([[0x87 - 256]], dtype=torch.int8)).tolist() == [[7], [-8]]


@pytest.mark.parametrize("format", ["mxfp4", "w4a16"])
def test_compressed_tensors_reads_our_bytes_and_we_read_its(stored, format):
    config = json.loads((stored(format) / "config.json").read_text())
    theirs = QuantizationConfig.model_validate(config["quantization_config"]).config_groups["group_0"]
    library = BaseCompressor.get_value_from_registry(config["quantization_config"]["format"])
    ours = read_format(config).scheme("model.layers.1.block_sparse_moe.experts.0.w1")
    weight = normal(24, 96).bfloat16()
    scale, _ = calculate_qparams(*weight.view(24, 3, 32).aminmax(dim=-1), theirs.weights)

    for tensors in (ours.encode(weight), library.compress({"weight": weight, "weight_scale": scale}, theirs)):
        assert tensors.keys() == ours.fields(24, 96).keys()
        ours.check_values("m", tensors)
        assert torch.equal(
            ours.decode(tensors, torch.bfloat16), library.decompress(tensors, theirs)["weight"]
        )


@pytest.mark.parametrize(("kind", "name"), [(Activations.INT8, "int8"), (Activations.MXFP8, "mxfp8")])
def test_activations_are_rounded_as_defined(kind, name):
    x = normal(9, 64) * torch.logspace(-20, 20, 9)[:, None]
    x[4] = 0
    values, scales = Rounded.of(x, kind)
    found = values if scales is None else values * scales
    torch.testing.assert_close(found.double(), reference.rounded(x.double(), name), rtol=1e-6, atol=0)


@pytest.mark.parametrize("scheme", [Int8Channels(), Mxfp8()], ids=lambda scheme: scheme.name)
def test_a_nan_stays_in_its_token(scheme):
    x, matrix = normal(3, 64), Matrix(scheme, scheme.encode(normal(8, 64)))
    clean = products(x, [matrix])
    x[1, 5] = torch.nan
    found = products(x, [matrix])
    assert found[1].isnan().all()
    assert torch.equal(found[::2], clean[::2])


def test_int8_sums_are_exact_at_the_widest_matrix():
    codes = torch.full((8, 33792), 127, dtype=torch.int8)
    matrix = Matrix(Int8Channels(), {"weight": codes})
    assert matrix.sums(Rounded(-codes[:3])).unique().tolist() == [-127 * 127 * 33792]


@pytest.mark.parametrize(
    ("scheme", "field"),
    [
        (Int8Channels(), "weight_offset"),
        (Int4Channels(bias_parts=16), "scale_bias"),
        (Int4Groups(), "weight_shape"),
    ],
)
def test_a_field_that_contradicts_the_weights_is_refused(scheme, field):
    tensors = scheme.encode(normal(8, 64))
    tensors[field][-1] += 1
    with pytest.raises(CheckpointError, match=f"up_proj.{field}"):
        scheme.check_values("up_proj", tensors)
