"""The routed experts in W4A8: the limits of their AscendC kernel, and its launch."""

from torch import Tensor

from vllm_ascend_k3.ops.ascendc import aclnn
from vllm_ascend_k3.ops.experts.int4 import BLOCK_INPUTS
from vllm_ascend_k3.ops.experts.operators import Int4Weights
from vllm_ascend_k3.ops.situ.ascendc import dequant_situ_quant_unsupported_reason
from vllm_ascend_k3.ops.situ.operators import Situ

# By operator, what it uses that an A5 lacks.
A3_ONLY = {"expert_ffn": "int4 on the cube"}
# As in expert_ffn_tiling.h.
_MAX_HIDDEN, _MAX_INTERMEDIATE = 3584, 3072


def expert_ffn_unsupported_reason(
    hidden: int, intermediate: int, beta: float, linear_beta: float
) -> str | None:
    for name, width, most in (("H", hidden, _MAX_HIDDEN), ("I", intermediate, _MAX_INTERMEDIATE)):
        if width > most or width % BLOCK_INPUTS:
            return f"the experts' width {name} is {width}, and its kernel takes multiples of 64 up to {most}"
    return dequant_situ_quant_unsupported_reason(beta, linear_beta)


def expert_ffn(
    x: Tensor, x_scale: Tensor, counts: Tensor, gate_up: Int4Weights, down: Int4Weights, situ: Situ, y: Tensor
) -> None:
    inputs = (tensor.contiguous() for tensor in (x, x_scale, counts.long(), *gate_up, *down))
    aclnn.call("ExpertFfnK3", y.device, *inputs, y, situ.beta, situ.linear_beta)
