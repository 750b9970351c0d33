"""Formats as their JSON tells them."""

import json
import pickle

import pytest

from vllm_ascend_k3.checkpoint.errors import CheckpointError
from vllm_ascend_k3.checkpoint.formats import read_format
from vllm_ascend_k3.checkpoint.schemes.base import PLAIN, Activations
from vllm_ascend_k3.fixtures import MODEL

LAYER = "language_model.model.layers.1"
EXPERT = f"{LAYER}.block_sparse_moe.experts.0.w1"
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def mxfp4_config(part, change):
    config = json.loads((MODEL / "config.json").read_text())
    group = config["quantization_config"]["config_groups"]["group_0"]
    group[part] = group["weights"] | change
    return config


@pytest.mark.parametrize(
    ("part", "change", "complaint"),
    [
        ("weights", {"group_size": 16}, "group_size"),
        ("weights", {"type": "int"}, "type"),
        ("weights", {"symmetric": False}, "symmetric"),
        ("input_activations", {"dynamic": True}, "activations.num_bits"),
        ("input_activations", {"num_bits": 8}, "activations.dynamic"),
    ],
)
def test_another_scheme_under_the_same_name_is_refused(part, change, complaint):
    with pytest.raises(CheckpointError, match=f"config.json: group_0.*{complaint}"):
        read_format(mxfp4_config(part, change))


def test_a_config_may_ask_for_mxfp8_activations():
    config = mxfp4_config("input_activations", {"num_bits": 8, "dynamic": True})
    assert read_format(config).scheme(EXPERT).activations is Activations.MXFP8


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"quant_method": "awq"}, "quant_method is 'awq'"),
        ({"quant_method": "ascend"}, "quant_model_description.json is missing"),
        (FP8 | {"weight_block_size": None}, "weight_block_size"),
        (FP8 | {"activation_scheme": "static"}, "activation_scheme"),
    ],
)
def test_an_unknown_method_is_refused(settings, complaint):
    with pytest.raises(CheckpointError, match=complaint):
        read_format({"text_config": {"quantization_config": settings}})


def test_a_format_survives_the_way_to_a_spawned_worker():
    format = pickle.loads(pickle.dumps(read_format({}, {f"{EXPERT}.weight": "W4A8_DYNAMIC"})))
    assert format.scheme(EXPERT).name == "W4A8_DYNAMIC"
    assert format.scheme(f"{LAYER}.self_attn.o_proj") is PLAIN


def test_fp8_ignores_whole_modules_and_ends_of_names():
    ignored = [f"{LAYER}.self_attn", "down_proj", "model.layers.1.mlp.gate"]
    format = read_format({"quantization_config": FP8 | {"modules_to_not_convert": ignored}})
    plain = [
        f"{LAYER}.self_attn.o_proj",
        f"{LAYER}.mlp.down_proj",
        "lm_head",
        f"{LAYER}.block_sparse_moe.gate",
    ]
    packed = [f"{LAYER}0.self_attn.o_proj", f"{LAYER}.mlp.gate_proj", EXPERT]
    assert [name for name in plain + packed if format.scheme(name) is PLAIN] == plain


@pytest.mark.parametrize(
    ("description", "complaint"),
    [
        ({"version": "2.0.0"}, "version 2.0.0"),
        ({"lm_head.weight": "W8A8_DYNAMIC"}, "lm_head.weight.*only be FLOAT"),
        ({f"{EXPERT}.weight": "W4A8_DYNAMIC", f"{EXPERT}.weight_scale": "W8A8_DYNAMIC"}, "unlike the rest"),
        ({f"{LAYER}.self_attn.fa_k.scale": "FAQuant"}, "fa_k.scale has the scheme 'FAQuant'"),
        ({"optional": {"quarot": {}}}, "global_rotation"),
    ],
)
def test_a_description_that_cannot_be_served_is_refused(description, complaint):
    with pytest.raises(CheckpointError, match=f"quant_model_description.json.*{complaint}"):
        read_format({}, description)


@pytest.mark.parametrize(
    ("format", "asked", "complaint"),
    [
        (None, "compressed-tensors", "is not quantised"),
        (None, "ascend", "quant_model_description.json cannot be read"),
        ("w4a8", "fp8", "cannot be served as fp8"),
    ],
)
def test_a_method_that_the_folder_does_not_have_is_refused(host_platform, stored, format, asked, complaint):
    from vllm.engine.arg_utils import EngineArgs

    with pytest.raises(ValueError, match=complaint):
        EngineArgs(str(stored(format)), quantization=asked).create_engine_config()
