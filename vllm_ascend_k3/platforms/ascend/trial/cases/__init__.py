"""The trial's calls, on CPU tensors. Each operator's function takes its entry of a plan.

They have what a step has and a kernel can get wrong: ragged lengths, padding, views of a packed projection,
and pools with gaps between their slots.
"""

from collections.abc import Callable

from vllm_ascend_k3.platforms.ascend.trial.cases import kda, mla, moe
from vllm_ascend_k3.platforms.ascend.trial.cases.inputs import Calls

CALLS: dict[str, Callable[..., Calls]] = {
    "chunk_kda_fwd": kda.chunk_kda_fwd,
    "causal_conv1d": kda.causal_conv1d,
    "kda_decode": kda.kda_decode,
    "kda_sublayer": kda.kda_sublayer,
    "state_copy": kda.state_copy,
    "mla_prolog_v3": mla.mla_prolog_v3,
    "mla_decode": mla.mla_decode,
    "attn_res_fwd": moe.attn_res_fwd,
    "situ_and_mul": moe.situ_and_mul,
    "dequant_situ_quant": moe.dequant_situ_quant,
    "situ_mx_quant": moe.situ_mx_quant,
    "expert_ffn": moe.expert_ffn,
    "moe_route": moe.moe_route,
    "moe_front": moe.moe_front,
    "moe_tail": moe.moe_tail,
}
