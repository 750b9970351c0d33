"""What ModelSlim's `kimi_k3_w4a8c8` recipe writes beyond `kimi_k3_w4a8`."""

import json

import torch
from safetensors.torch import load_file, save_file

from vllm_ascend_k3.checkpoint.formats import DESCRIPTION


def add_cache_scales(folder):
    """Changes a ModelSlim checkpoint of one shard in place. The recipe's queries have no stored scale."""
    shard = folder / "quant_model_weights.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    description = json.loads((folder / DESCRIPTION).read_text()) | {"fa_quant_type": "FAKQuant"}
    for attention in [name.removesuffix(".kv_b_proj.weight") for name in tensors if "kv_b_proj" in name]:
        description[f"{attention}.quant_type"] = "Q_INT8_DYNAMIC_KV_INT8"
        for operand in ("fa_k", "fa_v"):
            scales = {
                f"{attention}.{operand}.scale": torch.full((1, 1), 0.03),
                f"{attention}.{operand}.offset": torch.zeros(1, 1, dtype=torch.int8),
            }
            tensors |= scales
            description |= dict.fromkeys(scales, "FAQuant")
    save_file(tensors, shard)
    (folder / DESCRIPTION).write_text(json.dumps(description))
    (folder / "k3_manifest.json").unlink()
    return folder
