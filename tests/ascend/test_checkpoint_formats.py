"""What we read from a checkpoint against what vllm-ascend makes of the same tensors."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from tests.support.ascend.npu import libraries
from tests.support.formats import quantized
from vllm_ascend_k3.checkpoint.folder import Checkpoint
from vllm_ascend_k3.checkpoint.formats import DESCRIPTION, modelslim_scheme
from vllm_ascend_k3.checkpoint.schemes.fp8 import Fp8Blocks
from vllm_ascend_k3.checkpoint.schemes.w4a16 import Int4Groups
from vllm_ascend_k3.fixtures import MODEL

pytestmark = pytest.mark.chips("a3")  # None of this depends on the chip.
EXPERTS = "model.layers.1.block_sparse_moe.experts"
STACKS = {"w13": ("w1", "w3"), "w2": ("w2",)}


@pytest.fixture(scope="module")
def w4a8(tmp_path_factory):
    return quantized(MODEL, tmp_path_factory.mktemp("formats") / "w4a8", "w4a8", rotate=True)


def device_tensors(method_name, stacked):
    """The operands of the NPU's grouped matmul, from `stacked(stack, suffix)` for each parameter."""
    from vllm_ascend.quantization.methods.w4a8.w4a8 import AscendW4A8DynamicFusedMoEMethod as Method

    method = Method.__new__(Method)  # Its constructor asks for a process group.
    method.quant_method, method.tp_size = method_name, 1
    sizes = 8, 64, 128, torch.bfloat16
    layer = torch.nn.Module()
    for name, empty in (method.get_weight(*sizes) | method.get_dynamic_quant_param(*sizes)).items():
        tensor = stacked(*name.split("_", 1))
        assert tensor.shape == empty.shape, name
        assert tensor.dtype == empty.dtype or method_name != "ascend", name
        layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    flavour = "modelslim" if method_name == "ascend" else "compressed_tensors"
    getattr(method, f"process_weights_after_loading_{flavour}")(layer)
    return layer


def test_w4a8_bytes_and_our_integers_become_the_same_operands(ascend_platform, w4a8, monkeypatch):
    """It also takes int4 weights unpacked, from LLM-Compressor, and then packs and sums them itself."""
    monkeypatch.setitem(libraries.DEFINITIONS, "torch_npu.npu_format_cast", lambda x, *args, **kwargs: x)
    tensors = load_file(w4a8 / "quant_model_weights.safetensors")

    def shipped(stack, suffix, read=lambda tensor: tensor):
        rows = [[read(tensors[f"{EXPERTS}.{e}.{w}.{suffix}"]) for w in STACKS[stack]] for e in range(8)]
        return torch.stack([torch.cat(parts) for parts in rows])

    def as_we_read(stack, suffix):
        unpack = modelslim_scheme("W4A8_DYNAMIC", stack).integers
        return shipped(stack, suffix, unpack) if suffix == "weight" else shipped(stack, suffix)

    theirs, ours = device_tensors("ascend", shipped), device_tensors("compressed-tensors", as_we_read)
    for stack in STACKS:
        for suffix in ("weight", "weight_scale"):
            assert torch.equal(getattr(ours, f"{stack}_{suffix}"), getattr(theirs, f"{stack}_{suffix}"))
        torch.testing.assert_close(
            getattr(ours, f"{stack}_scale_bias"), getattr(theirs, f"{stack}_scale_bias")
        )


def test_it_finds_our_schemes_and_our_rotation(ascend_platform, w4a8):
    from vllm_ascend.quantization.configs.modelslim_config import (
        AscendModelSlimConfig,
        get_quant_type_for_layer,
    )
    from vllm_ascend.utils import get_rotation_matrix, get_rotation_path

    description, checkpoint = json.loads((w4a8 / DESCRIPTION).read_text()), Checkpoint(w4a8)
    for name in checkpoint.manifest.layout:
        matrix = name.removesuffix(".weight")
        assert (get_quant_type_for_layer(description, matrix) or "float") == checkpoint.format.scheme(
            matrix
        ).name
    config = AscendModelSlimConfig(description)
    assert config.uses_kimi_k3_mixed_kda_projection("model.layers.0.self_attn")
    assert config.uses_kimi_k3_mixed_mla_projection("model.layers.2.self_attn")

    served = SimpleNamespace(quant_config=config, model_config=SimpleNamespace(model=w4a8))
    rotation = get_rotation_matrix(get_rotation_path(served))
    rotated, plain = (c.tensors["model.embed_tokens.weight"].read() for c in (checkpoint, Checkpoint(MODEL)))
    # This is how it gives a draft the embedding.
    assert (rotated.float() @ rotation.T - plain).norm() < 0.004 * plain.norm()


def test_fp8_blocks_and_w4a16_expand_alike(ascend_platform):
    from vllm_ascend.quantization.methods.w8a8.fp8_block import resolve_block_scales
    from vllm_ascend.quantization.methods.wna16.w4a16 import unpack_from_int32

    weight = torch.randn(200, 288, generator=torch.Generator().manual_seed(0))
    fp8 = Fp8Blocks().encode(weight)
    theirs = resolve_block_scales(fp8["weight"], fp8["weight_scale_inv"], 128, 128, torch.bfloat16)
    assert torch.equal(Fp8Blocks().decode(fp8, torch.bfloat16), theirs)

    int4 = Int4Groups().encode(weight)
    integers = unpack_from_int32(int4["weight_packed"], weight.shape, 4)
    theirs = integers * int4["weight_scale"].float().repeat_interleave(32, dim=1)
    assert torch.equal(Int4Groups().decode(int4, torch.float32), theirs)
