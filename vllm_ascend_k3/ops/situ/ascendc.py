"""SiTU, plain or with quantisation: the limits of its AscendC kernels, and their launches."""

import torch
from torch import Tensor

from vllm_ascend_k3.ops.ascendc import aclnn
from vllm_ascend_k3.ops.situ.operators import MX_DTYPES, Dequantization, Situ

# By operator, what it uses that an A3 lacks.
A5_ONLY = {"situ_mx_quant": "MXFP8"}
_DST_TYPES = {dtype: code for code, dtype in MX_DTYPES.items()}


def dequant_situ_quant_unsupported_reason(beta: float, linear_beta: float) -> str | None:
    for name, bound in (("beta", beta), ("linear_beta", linear_beta)):
        if bound and not 1 / 16 <= bound <= 256:
            return f"{name} is {bound}, and its kernels take 1/16 to 256"
    return None


def dequant_situ_quant(
    x: Tensor, factors: Dequantization | None, counts: Tensor | None, situ: Situ, y: Tensor, scale: Tensor
) -> None:
    inputs = (x, *(factors or (None, None, None)), None if counts is None else counts.long())
    dense = (None if tensor is None else tensor.contiguous() for tensor in inputs)
    aclnn.call("DequantSituQuantK3", y.device, *dense, *situ, y, scale)


situ_mx_quant_unsupported_reason = dequant_situ_quant_unsupported_reason


def situ_mx_quant(x: Tensor, situ: Situ, y: Tensor, mxscale: Tensor) -> None:
    aclnn.call("SituMxQuantK3", y.device, x.contiguous(), *situ, _DST_TYPES[y.dtype], y, mxscale)


def situ_and_mul_unsupported_reason(dtype: torch.dtype, beta: float, linear_beta: float) -> str | None:
    if dtype != torch.bfloat16:
        return f"x is {dtype}, and its kernel takes bfloat16"
    return dequant_situ_quant_unsupported_reason(beta, linear_beta)


def situ_and_mul(x: Tensor, situ: Situ, out: Tensor) -> None:
    aclnn.call("SituAndMulK3", out.device, x.contiguous(), *situ, out)
