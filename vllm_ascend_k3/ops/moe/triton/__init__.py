"""The launches and limits that dispatch looks up here."""

from vllm_ascend_k3.ops.moe.triton.combine import moe_combine, moe_combine_unsupported_reason
from vllm_ascend_k3.ops.moe.triton.group import moe_group
from vllm_ascend_k3.ops.moe.triton.route import moe_route, moe_route_unsupported_reason
