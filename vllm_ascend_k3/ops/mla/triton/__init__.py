"""The launch and the limits that dispatch looks up here."""

from vllm_ascend_k3.ops.mla.triton.decode import mla_decode, mla_decode_unsupported_reason
