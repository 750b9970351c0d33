"""vLLM's RMSNorm and SiTU modules, on our operators."""

from torch import Tensor
from vllm.model_executor.layers.activation import SituAndMul
from vllm.model_executor.layers.layernorm import RMSNorm

from vllm_ascend_k3 import ops


class K3RMSNorm(RMSNorm):
    def forward_oot(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor | None]:
        if self.variance_size_override is not None:  # No layer of K3 has one.
            return self.forward_native(x, residual)
        weight, added = self.weight.data if self.has_weight else None, residual is not None
        out, total = ops.npu_rms_norm(x, weight, self.variance_epsilon, residual=residual, prenorm=added)
        return (out, total) if added else out


class K3SituAndMul(SituAndMul):
    def forward_oot(self, x: Tensor) -> Tensor:
        return ops.npu_situ_and_mul(x, self.beta, self.linear_beta or 0.0)


def register() -> None:
    """Only the host calls this. On Ascend, RMSNorm is vllm-ascend's own."""
    RMSNorm.register_oot(K3RMSNorm)
    SituAndMul.register_oot(K3SituAndMul)
