"""SiTU, the gated activation of every FFN in K3."""

from torch import Tensor

from vllm_ascend_k3 import ops


def situ(gate_up: Tensor, beta: float, linear_beta: float | None) -> Tensor:
    """`β·tanh(g/β)·sigmoid(g) · λ·tanh(u/λ)` for the halves g, u of the last axis.

    Without `linear_beta` (λ), u is not clipped.
    """
    return ops.npu_situ_and_mul(gate_up, beta, linear_beta or 0.0)
