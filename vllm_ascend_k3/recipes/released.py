"""The shapes of the released model and of its published drafts, for when the checkpoint is elsewhere."""

from vllm_ascend_k3.checkpoint.layout import Config

LAYERS, EXPERTS = 93, 896

_COMMON = {
    "dtype": "bfloat16",
    "hidden_size": 7168,
    "vocab_size": 163840,
    "max_position_embeddings": 1 << 20,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
_LATENT_ATTENTION = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}


def target(layers: int = LAYERS, experts: int = EXPERTS, *, mtp: bool = False) -> Config:
    """Its `config.json`, with the first layers and experts, and without a format."""
    numbers = range(1, layers + 1)
    mla = [number for number in numbers if number % 4 == 0 or number == LAYERS]
    text = {
        "architectures": ["KimiLinearForCausalLM"],
        "model_type": "kimi_linear",
        **_COMMON,
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": int(mtp),
        "attn_res_block_size": 12,
        "num_attention_heads": 96,
        "num_key_value_heads": 96,
        **_LATENT_ATTENTION,
        "mla_use_nope": True,
        "mla_use_output_gate": True,
        "linear_attn_config": {
            "num_heads": 96,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
            "use_full_rank_gate": True,
            "gate_lower_bound": -5.0,
            "full_attn_layers": mla,
            "kda_layers": [number for number in numbers if number not in mla],
        },
        "hidden_act": "situ",
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
        "first_k_dense_replace": 1,
        "intermediate_size": 33792,
        "num_experts": experts,
        "num_experts_per_token": min(16, experts),
        "num_shared_experts": 2,
        "moe_intermediate_size": 3072,
        "routed_expert_hidden_size": 3584,
        "latent_moe_use_norm": True,
        "moe_router_activation_func": "sigmoid",
        "moe_renormalize": True,
        "topk_method": "noaux_tc",
        "use_grouped_topk": True,
        "num_expert_group": 1,
        "topk_group": 1,
    }
    return {
        "architectures": ["KimiK3ForConditionalGeneration"],
        "model_type": "kimi_k3",
        "dtype": "bfloat16",
        "text_config": text,
        "vision_config": {"text_hidden_size": 7168},  # vLLM's defaults are the released tower's.
    }


def draft(kind: str, target_layers: int = LAYERS) -> Config:
    """The block-5 draft's taps are not known here, and are taken to be the other MLA draft's."""
    taps = [7, 23, 51, 67, 83] if kind == "gqa" else [2, 23, 47, 71, 89]
    common = _COMMON | {
        "num_hidden_layers": 5,
        "num_attention_heads": 64,
        "intermediate_size": 14336,
        "hidden_act": "silu",
        "draft_vocab_size": 163840,
        "markov_rank": 256,
        "block_size": 7,
        "target_layer_ids": [tap * target_layers // LAYERS for tap in taps],
    }
    if kind == "gqa":
        masking = {"mask_token_id": 163824, "target_layer_ids": common["target_layer_ids"]}
        return common | {
            "architectures": ["DSparkDraftModel"],
            "model_type": "qwen3",
            "num_key_value_heads": 16,
            "head_dim": 64,
            "num_target_layers": target_layers,
            "dflash_config": masking,
            "rope_parameters": _yarn(10_000, 16),
        }
    mla = common | {
        "architectures": ["K3DSparkModel"],
        "model_type": "k3_dspark",
        "num_key_value_heads": 64,
        **_LATENT_ATTENTION,
        "target_hidden_size": 7168,
        "target_num_hidden_layers": target_layers,
        "num_target_layers": len(taps),
        "mask_token_id": 163837,
        "rope_parameters": _yarn(50_000, 32),
    }
    if kind == "mla":
        return mla
    return mla | {
        "num_hidden_layers": 3,
        "num_attention_heads": 96,
        "num_key_value_heads": 96,
        "markov_rank": 512,
        "block_size": 5,
        "mask_token_id": 163839,
        "sample_from_anchor": True,
        "dflash_config": {"causal": True},
        "rope_parameters": _yarn(1_000_000, 32),
    }


def _yarn(theta: int, factor: int) -> Config:
    return {
        "rope_type": "yarn",
        "rope_theta": float(theta),
        "factor": float(factor),
        "original_max_position_embeddings": (1 << 20) // factor,
    }
