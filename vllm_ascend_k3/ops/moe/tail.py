"""The end of the latent MoE: the norm, the quantisation and the up projection."""

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch
from vllm_ascend_k3.ops.library import has_values, operator
from vllm_ascend_k3.ops.mla.fractal_nz import matrix_shape
from vllm_ascend_k3.ops.norm.operators import checked_norm


@operator(backends=("ascendc",))
def npu_moe_tail(
    x: Tensor, norm_weight: Tensor, weight: Tensor, weight_scale: Tensor | None = None, epsilon: float = 1e-5
) -> Tensor:
    """`RMSNorm(x) @ weight`, from the routed experts' latent back to the hidden width.

    Before the product, the norm's result is rounded to the dtype of `x`. For an int8 weight it is quantised
    instead: each token's scale takes its largest magnitude to 127, and values are rounded to the nearest.

    Args:
        x: bfloat16, float16 or float32 [T, L], the weighted sum of the routed experts' results.
        norm_weight: [L], in the dtype of `x`.
        weight: [L, H], in int8 or the dtype of `x`, or the same from `pack_nz`. The kernel reads it where it
            lies if it is contiguous, is in torch_npu's FRACTAL_NZ, or is a bfloat16 `linear.weight.T`.
        weight_scale: float32 [H] for an int8 weight, and otherwise None.
        epsilon: That of the norm, 0 or more.

    Returns:
        [T, H], in the dtype of `x`.
    """
    checks.float_rows("x", x, "T L")
    checks.tensor("norm_weight", norm_weight, (x.dtype,), x.device)
    norm = checked_norm(("norm_weight", "epsilon"), norm_weight, epsilon, x)
    checks.tensor("weight", weight, (x.dtype, torch.int8), x.device)
    latent, hidden = matrix_shape("weight", weight)
    if latent != x.shape[1]:
        raise checks.invalid("weight", f"{latent} rows", f"{x.shape[1]}, the width of x")
    if (weight_scale is None) == (weight.dtype == torch.int8):
        given = "None" if weight_scale is None else "a tensor"
        raise checks.invalid("weight_scale", given, "a tensor if, and only if, the weight is int8")
    if weight_scale is not None:
        checks.tensor("weight_scale", weight_scale, checks.FLOAT32, x.device, (hidden,))
    y = x.new_empty(x.shape[0], hidden)
    if has_values(y):
        spec = {"dtype": x.dtype, "latent": latent, "hidden": hidden}
        dispatch.launch("moe_tail", x.device, spec, x, norm, weight, weight_scale, y)
    return y
