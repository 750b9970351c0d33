"""Checkpoints with random weights, in which no width or count equals the demo model's."""

import json
import shutil

import torch
from safetensors.torch import save_file
from vllm.transformers_utils.configs.kimi_linear import KimiLinearConfig

from vllm_ascend_k3.checkpoint.formats import read_format
from vllm_ascend_k3.checkpoint.manifest import tensor_manifest
from vllm_ascend_k3.fixtures import MODEL

# One TP16 rank's share of the released model's MLA, for the tests at production widths.
TP16_MLA = {
    "hidden_size": 7168,
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rms_norm_eps": 1e-5,
}
SHAPE = {
    "vocab_size": 300,
    "hidden_size": 72,
    "intermediate_size": 88,
    "num_hidden_layers": 5,
    "attn_res_block_size": 3,
    "first_k_dense_replace": 2,
    "num_experts": 5,
    "num_experts_per_token": 3,
    "num_shared_experts": 1,
    "moe_intermediate_size": 96,
    "routed_expert_hidden_size": 32,
    "routed_scaling_factor": 1.5,
    "activation_situ_beta": 2.0,
    "activation_situ_linear_beta": 3.0,
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "q_lora_rank": 24,
    "kv_lora_rank": 320,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 0.05,  # So large that a norm with the wrong eps shows.
}
# MlaPrologV3 takes multiples of 16, which the widths above are not.
PROLOG_SHAPE = {"hidden_size": 80, "q_lora_rank": 48, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
KDA = {"num_heads": 3, "short_conv_kernel_size": 3, "kda_layers": [1, 3, 4], "full_attn_layers": [2, 5]}


def write_checkpoint(folder, *, mxfp4, kda=(), **fields):
    config = json.loads((MODEL / "config.json").read_text()) | SHAPE | fields
    config["linear_attn_config"] |= KDA | dict(kda)
    if not mxfp4:
        del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(MODEL / name, folder)

    generator = torch.Generator().manual_seed(0)
    fields = tensor_manifest(KimiLinearConfig(**config), read_format(config)).fields
    tensors = {name: random_tensor(name, field.shape, generator) for name, field in fields.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def random_tensor(name, shape, generator):
    if name.endswith("weight_packed"):
        return torch.randint(256, shape, dtype=torch.uint8, generator=generator)
    if name.endswith("weight_scale"):
        return torch.randint(121, 124, shape, dtype=torch.uint8, generator=generator)
    noise = torch.randn(shape, generator=generator)
    if name.endswith("A_log"):
        return torch.cat([0.3 * noise, torch.full((5,), torch.nan)])  # Padded, as released.
    if name.endswith("dt_bias"):
        return noise - 6  # A slow decay, so that outputs depend on tokens a block back.
    if name.endswith("correction_bias"):
        return 0.2 * noise
    if name.endswith("norm.weight"):
        return (1 + 0.2 * noise).bfloat16()
    return (noise if "embed_tokens" in name else noise * shape[-1] ** -0.5).bfloat16()
