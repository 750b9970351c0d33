"""Checkpoints in each format, and how to serve them."""

import json
import re
from dataclasses import dataclass, field

from safetensors.torch import load_file, save_file

from vllm_ascend_k3.checkpoint.folder import Checkpoint
from vllm_ascend_k3.checkpoint.formats import DESCRIPTION
from vllm_ascend_k3.checkpoint.quantize import quantize

# Two ranks can share every width in whole blocks of 32, but few widths fill FP8's blocks of 128.
SHAPE = {
    "hidden_size": 96,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "attn_res_block_size": 2,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 64,
    "num_shared_experts": 2,
    "routed_expert_hidden_size": 160,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 32,
    "v_head_dim": 16,
    "kda": {"num_heads": 2, "head_dim": 32, "kda_layers": [1, 3], "full_attn_layers": [2]},
}


def quantized(source, out, format, rotate=False):
    quantize(Checkpoint(source), out, format, rotate, lambda done, total: None)
    return out


@dataclass(frozen=True)
class Served:
    format: str
    rotate: bool = False
    arguments: tuple[str, ...] = ()
    reference: dict = field(default_factory=dict)
    keep_float: str = ""  # The matrices that a ModelSlim recipe of somebody's own leaves alone.

    def write(self, source, out):
        quantized(source, out, self.format, self.rotate)
        if self.keep_float:
            kept, weights = re.compile(self.keep_float).search, out / "quant_model_weights.safetensors"
            tensors = {name: t.clone() for name, t in load_file(weights).items() if not kept(name)}
            plain = {name: t for name, t in load_file(source / "model.safetensors").items() if kept(name)}
            save_file(tensors | plain, weights)
            description = {
                k: v for k, v in json.loads((out / DESCRIPTION).read_text()).items() if not kept(k)
            }
            (out / DESCRIPTION).write_text(json.dumps(description | dict.fromkeys(plain, "FLOAT")))
        return out


SERVED = {
    "w4a8": Served("w4a8", arguments=("--quantization=ascend",)),
    "w4a8-quarot": Served("w4a8", rotate=True),
    "w8a8": Served("w8a8"),
    "w8a8-in-part": Served("w8a8", keep_float=r"_a_proj|\.k_proj|mlp\.down_proj|layers\.2\..*\.experts\."),
    "w4a8-mxfp": Served("w4a8-mxfp"),
    "w4a8-mxfp-quarot": Served("w4a8-mxfp", rotate=True),
    "w4a16": Served("w4a16"),
    "mxfp4": Served("mxfp4"),
    "mxfp4-a8": Served(
        "mxfp4",
        arguments=('--additional-config={"mxfp8_activations": true}',),
        reference={"mxfp8_activations": True},
    ),
    "fp8": Served("fp8", arguments=("--quantization=fp8",)),
    "fp8-at-load": Served("bf16", arguments=("--quantization=fp8",), reference={"fp8": True}),
    "quarot": Served("bf16", rotate=True),
}
