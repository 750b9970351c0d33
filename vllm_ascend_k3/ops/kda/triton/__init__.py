"""The launches and limits that dispatch looks up here."""

from vllm_ascend_k3.ops.kda.triton.conv import causal_conv1d, causal_conv1d_unsupported_reason
from vllm_ascend_k3.ops.kda.triton.decode import kda_decode, kda_decode_unsupported_reason
from vllm_ascend_k3.ops.kda.triton.recurrences import (
    chunk_kda_fwd,
    chunk_kda_fwd_unsupported_reason,
    recurrent_kda,
    recurrent_kda_unsupported_reason,
)
