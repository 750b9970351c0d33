"""The formats that `quantize` writes, and the JSON that tells each."""

import copy
from typing import NamedTuple

from vllm_ascend_k3.checkpoint import formats
from vllm_ascend_k3.checkpoint.layout import Config, Layout, text_config


class ModelSlimRecipe(NamedTuple):
    experts: str  # routed and shared
    projections: str  # KDA's q, k and v, MLA's q_a, q_b and kv_a, the dense MLP and the latent projections


# The first two are ModelSlim's own for K3.
MODELSLIM = {
    "w4a8": ModelSlimRecipe("W4A8_DYNAMIC", "W8A8_DYNAMIC"),
    "w4a8-mxfp": ModelSlimRecipe("W4A8_MXFP", "W8A8_MXFP8"),
    "w8a8": ModelSlimRecipe("W8A8_DYNAMIC", "W8A8_DYNAMIC"),
}
PLAIN = {"bf16": "bfloat16", "float32": "float32"}
COMPRESSED_TENSORS = {
    "mxfp4": ("mxfp4-pack-quantized", {"type": "float", "scale_dtype": "torch.uint8"}),
    "w4a16": ("pack-quantized", {"type": "int"}),
}
FORMATS = [*PLAIN, *COMPRESSED_TENSORS, *MODELSLIM, "fp8"]

ROTATION_FILE = "optional/quarot.safetensors"
_FFN_EXPERTS = formats.any_of(formats.EXPERTS, formats.SHARED_EXPERTS)
_EIGHT_BIT = formats.any_of(
    r"\.self_attn\.([qkv]_proj|q_[ab]_proj|kv_a_proj_with_mqa)", formats.DENSE_MLP, formats.LATENT
)
# vLLM fuses a layer's input projections, whose narrow gates neither fill a block nor suit FP8.
_ATTENTION_INPUTS = formats.any_of(r"\.self_attn\.(([qkvgb]|f_[ab]|q_a)_proj|kv_a_proj_with_mqa)")


def describe(config: Config, layout: Layout, format: str, rotate: bool) -> tuple[Config, Config | None]:
    """The new `config.json`, and ModelSlim's description of the quantised matrices if it has one."""
    config = copy.deepcopy(config)
    text = text_config(config)
    for holder in (config, text):
        holder.pop("quantization_config", None)
        holder.pop("torch_dtype", None)
        holder["dtype"] = PLAIN.get(format, "bfloat16")
    matrices = [name.removesuffix(".weight") for name in layout]
    if format in COMPRESSED_TENSORS:
        text["quantization_config"] = _compressed_tensors(*COMPRESSED_TENSORS[format])
    elif format == "fp8":
        text["quantization_config"] = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "ignored_layers": list(filter(_ATTENTION_INPUTS.search, matrices)) + _vision_linears(layout),
        }
    if format not in MODELSLIM and not rotate:
        return config, None

    recipe = MODELSLIM.get(format, ModelSlimRecipe("FLOAT", "FLOAT"))
    description: Config = {
        "version": "1.0.0",
        "model_quant_type": recipe.projections,
        "metadata": {},
        "group_size": 32 if "MXFP" in recipe.experts else 0,
        "optional": {"quarot": {"rotation_map": {formats.GLOBAL_ROTATION: ROTATION_FILE}}} if rotate else {},
    }
    for kinds, scheme in ((_FFN_EXPERTS, recipe.experts), (_EIGHT_BIT, recipe.projections)):
        description |= {f"{matrix}.weight": scheme for matrix in filter(kinds.search, matrices)}
    return config, description


def _vision_linears(layout: Layout) -> list[str]:
    """vLLM takes any linear layer that is not listed for FP8."""
    names = (name.removesuffix(".weight") for name, weight in layout.items() if len(weight.shape) == 2)
    return [name for name in names if name.startswith(("vision_tower.", "mm_projector."))]


def _compressed_tensors(packing: str, numbers: dict[str, str]) -> Config:
    weights = {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True, "dynamic": False}
    plain = (
        "self_attn",
        "shared_experts",
        "routed_expert_",
        "_res_proj",
        "lm_head",
        "vision_tower",
        "mm_projector",
    )
    return {
        "quant_method": "compressed-tensors",
        "format": packing,
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {"format": packing, "targets": ["Linear"], "weights": weights | numbers}
        },
        "ignore": [f"re:.*{part}.*" for part in plain]
        + [r"re:.*\.gate$", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
    }
