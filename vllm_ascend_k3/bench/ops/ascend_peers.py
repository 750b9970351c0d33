"""vllm-ascend's kernels, behind the keywords that the cases give our operators. Only the kernel is timed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_k3.twin import peer

BACKEND = "vllm-ascend"
SOC = "a3"


def recurrent_kda(**arguments: Any) -> Tensor:
    names = "query key value gate beta initial_state cu_seqlens ssm_state_indices A_log dt_bias"
    inputs = [arguments.pop(name) for name in names.split()]
    out, pool = torch.empty_like(inputs[2]), inputs[5]
    # With checks it would fail on the reports that docs/source/twin.md explains.
    operator = peer.operator("RecurrentKda", checks=False)
    operator([*inputs, None], [out, pool, pool], layout="TND", state_v_first=True, **arguments)
    return out


def kda_gate_cumsum(g: Tensor, A_log: Tensor, dt_bias: Tensor, **attributes: Any) -> Tensor:
    out = torch.empty_like(g, dtype=torch.float32)
    peer.operator("KdaGateCumsum", checks=False)([g, A_log, dt_bias, None], [out], **attributes)
    return out


def kda_layout_swap12(x: Tensor) -> Tensor:
    out = x.new_empty(x.transpose(1, 2).shape)
    peer.operator("KdaLayoutSwap12", checks=False)([x, None], [out])
    return out


OPERATORS: dict[str, Callable[..., object]] = {
    "recurrent_kda": recurrent_kda,
    "kda_gate_cumsum": kda_gate_cumsum,
    "kda_layout_swap12": kda_layout_swap12,
}
