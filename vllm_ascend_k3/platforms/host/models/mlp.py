"""vLLM's MLP, for the dense layer and the shared experts."""

from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.models.kimi_k3.amd.linear import KimiMLP

from vllm_ascend_k3.checkpoint.schemes.base import Activations
from vllm_ascend_k3.platforms.host.layers.packed_ffn import Ffn, feed_forward
from vllm_ascend_k3.platforms.host.layers.packed_linear import matrices


class Mlp(KimiMLP):
    """Where both matmuls round their inputs alike, one operator does all that lies between them."""

    def forward(self, x: Tensor) -> Tensor:
        gate_up, (down,) = matrices(self.gate_up_proj), matrices(self.down_proj)
        kind = down.scheme.activations
        if kind is Activations.FLOAT or any(matrix.scheme.activations is not kind for matrix in gate_up):
            y: Tensor = super().forward(x)
            return y
        y = feed_forward(x, [Ffn(gate_up, down)], [len(x)], self.act_fn.beta, self.act_fn.linear_beta)
        if self.down_proj.reduce_results:
            y = tensor_model_parallel_all_reduce(y)
        return y
