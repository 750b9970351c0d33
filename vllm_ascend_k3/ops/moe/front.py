"""All that lies between a layer's attention and its experts, in one launch."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch
from vllm_ascend_k3.ops.library import has_values, operator
from vllm_ascend_k3.ops.mla.fractal_nz import matrix_shape
from vllm_ascend_k3.ops.moe.operators import Routing
from vllm_ascend_k3.ops.norm.operators import Norm, checked_norm


class FrontInputs(NamedTuple):
    running_sum: Tensor
    delta: Tensor | None
    bank: Tensor
    blocks: int
    norm: Norm
    proj_weight: Tensor
    out_norm: Norm
    gate_weight: Tensor
    routing: Routing
    down_weight: Tensor
    down_scales: Tensor | None


class FrontResults(NamedTuple):
    total: Tensor
    hidden: Tensor
    latent: Tensor
    logits: Tensor
    weights: Tensor
    experts: Tensor


class FrontSizes(NamedTuple):
    hidden: int
    bank_entries: int
    experts: int
    latent: int
    top_k: int


@operator(backends=("ascendc",))
def npu_moe_front(
    running_sum: Tensor,
    bank: Tensor,
    blocks: int,
    norm_weight: Tensor,
    proj_weight: Tensor,
    out_weight: Tensor,
    gate_weight: Tensor,
    bias: Tensor,
    down_weight: Tensor,
    top_k: int,
    *,
    delta: Tensor | None = None,
    down_scales: Tensor | None = None,
    epsilon: float = 1e-5,
    out_epsilon: float = 1e-5,
    renormalize: bool = True,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The attention residual with its norm, then the router's choice and the latent down projection.

    It computes what `npu_attn_residual`, two matrix products and `npu_moe_route` do. No input changes.

    Args:
        running_sum: bfloat16, float16 or float32 [T, D]. Tensors without a dtype below have this one.
        bank: [T, entries, D].
        blocks: How many of the bank's first entries take part.
        norm_weight: [D], that of the norm in the residual's scores.
        proj_weight: [D], which gives those scores.
        out_weight: [D], that of the norm after the residual.
        gate_weight: [E, D], the router's.
        bias: float32 [E]. It takes part in the choice of experts, but not in their weights.
        down_weight: [D, L], which may be int8, or that matrix from `pack_nz`. Pass `weight.T` of a
            `torch.nn.Linear`, or an int8 weight as vllm-ascend keeps it: neither is copied.
        top_k: How many experts a token gets.
        delta: [T, D], the attention's output. It is added to the running sum first.
        down_scales: float32 [L], for an int8 `down_weight`. Each token is then quantised to int8 too.
        epsilon: That of the norm in the scores.
        out_epsilon: That of the norm after the residual.
        renormalize: Whether a token's weights are divided by their sum.
        scale: A factor on the weights.

    Returns:
        The new running sum and the normalised residual, each [T, D]; the latent, [T, L]; the float32
        logits, [T, E]; and the float32 weights and int32 experts, each [T, top_k] with the best first.
    """
    checks.float_rows("running_sum", running_sum, "T, D")
    (tokens, width), device, alike = running_sum.shape, running_sum.device, (running_sum.dtype,)
    checks.float_rows("bank", bank, "T, entries, D")
    checks.float_rows("gate_weight", gate_weight, "E, D")
    entries, experts, (depth, latent) = (
        bank.shape[1],
        len(gate_weight),
        matrix_shape("down_weight", down_weight),
    )
    checks.tensor("bank", bank, alike, device, (tokens, entries, width))
    for name, x in (("norm_weight", norm_weight), ("proj_weight", proj_weight), ("out_weight", out_weight)):
        checks.tensor(name, x, alike, device, (width,))
    checks.tensor("gate_weight", gate_weight, alike, device, (experts, width))
    checks.tensor("bias", bias, checks.FLOAT32, device, (experts,))
    checks.tensor("down_weight", down_weight, (*alike, torch.int8), device)
    if depth != width:
        raise checks.invalid("down_weight", f"{depth} rows", f"one for each of the {width} of running_sum")
    if delta is not None:
        checks.tensor("delta", delta, alike, device, (tokens, width))
    if down_weight.dtype != torch.int8:
        checks.absent("unless down_weight is int8", down_scales=down_scales)
    elif down_scales is None:
        raise checks.invalid("down_scales", None, f"float32 [{latent}], since down_weight is int8")
    else:
        checks.tensor("down_scales", down_scales, checks.FLOAT32, device, (latent,))
    if not 0 <= blocks <= entries:
        raise checks.invalid("blocks", blocks, f"0 to the bank's {entries} entries")
    if not 0 < top_k <= experts:
        raise checks.invalid("top_k", top_k, f"1 to the {experts} experts")
    checks.finite("scale", scale)
    norm = checked_norm(("norm_weight", "epsilon"), norm_weight, epsilon, running_sum)
    out_norm = checked_norm(("out_weight", "out_epsilon"), out_weight, out_epsilon, running_sum)

    widths = width, width, latent, experts, top_k, top_k
    dtypes = 3 * alike + (torch.float32, torch.float32, torch.int32)
    shapes = zip(widths, dtypes, strict=True)
    results = FrontResults(*(running_sum.new_empty((tokens, n), dtype=dtype) for n, dtype in shapes))
    if has_values(results.total):
        routing = Routing(bias, renormalize, scale)
        inputs = FrontInputs(
            running_sum, delta, bank, blocks, norm, proj_weight, out_norm, gate_weight, routing, down_weight,
            down_scales,
        )  # fmt: skip
        spec = {"dtype": running_sum.dtype, "sizes": FrontSizes(width, entries, experts, latent, top_k)}
        dispatch.launch("moe_front", device, spec, inputs, results)
    return results
