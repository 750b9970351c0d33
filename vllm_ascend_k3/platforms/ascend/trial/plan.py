"""Which operators the wanted layers call, and at what sizes. Loads neither torch nor vLLM."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

# By operator: the keywords of its function in `cases`, as JSON can hold them.
Plan = dict[str, dict[str, Any]]

_MLA_WIDTHS = (
    "hidden_size",
    "q_lora_rank",
    "kv_lora_rank",
    "num_attention_heads",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
)


@dataclass(frozen=True)
class Deployment:
    model: Mapping[str, Any]  # the text model's config.json
    tensor_parallel_size: int
    draft: Mapping[str, Any] | None = None
    num_speculative_tokens: int = 0
    max_num_seqs: int = 32
    is_quantized: bool = False
    dtype: str = "bfloat16"
    state_dtype: str = "float32"
    replay: bool = False


def plan_for(layers: Iterable[str], deployment: Deployment) -> Plan:
    model, steps = deployment.model, 1 + deployment.num_speculative_tokens
    ranks, kda = deployment.tensor_parallel_size, model["linear_attn_config"]
    heads = {"heads": kda["num_heads"] // ranks, "dim": kda["head_dim"], "dtype": deployment.dtype}
    taps = {"taps": kda["short_conv_kernel_size"]}
    state = {"state_dtype": deployment.state_dtype}
    gate = {"lower_bound": kda.get("gate_lower_bound")}
    situ = {
        "width": model["moe_intermediate_size"],
        "beta": model.get("activation_situ_beta") or 1.0,
        "linear_beta": model.get("activation_situ_linear_beta") or 0.0,
    }
    shared = situ | {"width": situ["width"] * (model.get("num_shared_experts") or 1) // ranks}
    attention = {
        "heads": model["num_attention_heads"] // ranks,
        "widths": [model["kv_lora_rank"], model["qk_rope_head_dim"]],
        "requests": deployment.max_num_seqs,
        "steps": steps,
        "dtype": deployment.dtype,
    }
    front = {
        "widths": [model["hidden_size"], model["num_experts"], model.get("routed_expert_hidden_size")],
        "top_k": model["num_experts_per_token"],
        "is_quantized": deployment.is_quantized,
        "dtype": deployment.dtype,
    }
    sublayer = {"steps": steps, "hidden": model["hidden_size"], "is_quantized": deployment.is_quantized}
    operators: dict[str, Plan] = {
        "kda": {
            "chunk_kda_fwd": heads | taps | state | gate,
            "causal_conv1d": heads | taps,
            "kda_decode": heads | taps | state | gate | {"steps": steps},
        },
        "mla_prolog": {"mla_prolog_v3": {"layers": _prologs(deployment), "dtype": deployment.dtype}},
        "state_copy": {"state_copy": heads | taps | state | {"steps": steps}},
        "kda_sublayer": {"kda_sublayer": heads | taps | state | gate | sublayer},
        "attn_residual": {"attn_res_fwd": {"width": model["hidden_size"], "dtype": deployment.dtype}},
        "shared_experts": {"situ_and_mul": shared | {"dtype": deployment.dtype}},
        "situ": {"dequant_situ_quant": situ | {"shared_width": shared["width"]}, "situ_mx_quant": situ},
        "expert_ffn": {"expert_ffn": situ | {"hidden": model.get("routed_expert_hidden_size")}},
        "router": {"moe_route": {"experts": model["num_experts"], "top_k": model["num_experts_per_token"]}},
        "mla_decode": {"mla_decode": attention},
        "moe_front": {"moe_front": front},
        "moe_tail": {"moe_tail": {name: front[name] for name in ("widths", "is_quantized", "dtype")}},
    }
    if deployment.is_quantized:
        operators["shared_experts"]["dequant_situ_quant"] = operators["situ"]["dequant_situ_quant"]
    if deployment.replay:  # Its commit also moves states between blocks.
        operators["kda"]["kda_decode"]["replay"] = True
        operators["kda"] |= operators["state_copy"]
    return {operator: sizes for layer in layers for operator, sizes in operators[layer].items()}


def _prologs(deployment: Deployment) -> list[dict[str, Any]]:
    """A checkpoint's projections may be plain or int8, which is not known until its layers are built."""
    prologs = []
    for config in (deployment.model, deployment.draft or {}):
        if all(config.get(name) for name in _MLA_WIDTHS):
            widths = [config[name] for name in _MLA_WIDTHS]
            widths[3] //= deployment.tensor_parallel_size
            for int8 in (False, True) if deployment.is_quantized else (False,):
                prolog = {"widths": widths, "rotates": not config.get("mla_use_nope"), "int8": int8}
                prologs += [prolog] * (prolog not in prologs)
    return prologs
