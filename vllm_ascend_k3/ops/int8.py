"""The product with an int8 weight in plain PyTorch, as the kernels compute it."""

from torch import Tensor

from vllm_ascend_k3.ops import checks
from vllm_ascend_k3.ops.mla.fractal_nz import as_matrix


def dynamic_int8_matmul(x: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
    """In float32. Each row of `x` is first scaled so that its largest magnitude is 127, and rounded."""
    x = x.float()
    scales = (x.abs().amax(1, keepdim=True) / 127).clamp_min(checks.SMALLEST)
    return (x / scales).round() @ as_matrix(weight).float() * weight_scales * scales
