"""The public operators. Importing this registers them as `torch.ops.vllm_ascend_k3.*` too."""

from vllm_ascend_k3.ops import policy
from vllm_ascend_k3.ops.dispatch import launch_counts
from vllm_ascend_k3.ops.experts.int4 import pack_int4
from vllm_ascend_k3.ops.experts.operators import npu_expert_ffn
from vllm_ascend_k3.ops.kda.causal_conv1d import npu_causal_conv1d
from vllm_ascend_k3.ops.kda.chunk import npu_chunk_kda_fwd
from vllm_ascend_k3.ops.kda.decode import npu_kda_decode
from vllm_ascend_k3.ops.kda.gate_cumsum import npu_kda_gate_cumsum
from vllm_ascend_k3.ops.kda.layout_swap12 import npu_kda_layout_swap12
from vllm_ascend_k3.ops.kda.recurrent import npu_recurrent_kda
from vllm_ascend_k3.ops.kda.sublayer import npu_kda_sublayer
from vllm_ascend_k3.ops.mla.decode import npu_mla_decode
from vllm_ascend_k3.ops.mla.fractal_nz import pack_nz
from vllm_ascend_k3.ops.mla.prolog import npu_mla_prolog_v3
from vllm_ascend_k3.ops.moe.front import npu_moe_front
from vllm_ascend_k3.ops.moe.operators import npu_moe_combine, npu_moe_group, npu_moe_route
from vllm_ascend_k3.ops.moe.tail import npu_moe_tail
from vllm_ascend_k3.ops.norm.attn_res_fwd import npu_attn_res_fwd
from vllm_ascend_k3.ops.norm.operators import npu_attn_residual, npu_rms_norm
from vllm_ascend_k3.ops.situ.operators import npu_dequant_situ_quant, npu_situ_and_mul, npu_situ_mx_quant
from vllm_ascend_k3.ops.state_copy.operators import npu_state_copy

__all__ = ["launch_counts", "pack_int4", "pack_nz", *(f"npu_{name}" for name in policy.operators())]
