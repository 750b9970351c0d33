"""What surrounds the experts: choosing them, sorting the tokens by expert, and summing their results."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch
from vllm_ascend_k3.ops.library import has_values, operator
from vllm_ascend_k3.ops.norm.operators import checked_norm


class Routing(NamedTuple):
    bias: Tensor | None
    renormalize: bool
    scale: float


def _choices(name: str, x: Tensor, device: torch.device) -> None:
    checks.tensor(name, x, checks.INDICES, device)
    if x.dim() != 2 or x.shape[1] == 0:
        raise checks.invalid(name, f"shape {list(x.shape)}", "[T, top_k] with top_k > 0")


@operator(backends=("triton",))
def npu_moe_route(
    logits: Tensor, bias: Tensor | None, top_k: int, *, renormalize: bool = True, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Chooses each token's experts by `sigmoid(logits) + bias`, and weighs them by the sigmoid alone.

    A NaN ranks last, so that a token's experts always exist and differ.

    Args:
        logits: bfloat16, float16 or float32 [T, experts].
        bias: bfloat16, float16 or float32 [experts], or None.
        top_k: How many experts a token gets.
        renormalize: Whether a token's weights are divided by their sum.
        scale: A factor on the weights.

    Returns:
        The float32 weights and the int32 experts, each [T, top_k] with the best first.
    """
    checks.float_rows("logits", logits, "T, experts")
    tokens, count = logits.shape
    if bias is not None:
        checks.tensor("bias", bias, checks.FLOATS, logits.device, (count,))
    if not 0 < top_k <= count:
        raise checks.invalid("top_k", top_k, f"1 to the {count} experts")
    checks.finite("scale", scale)
    weights, experts = (
        logits.new_empty((tokens, top_k), dtype=dtype) for dtype in (torch.float32, torch.int32)
    )
    if has_values(weights):
        routing = Routing(bias, renormalize, scale)
        dispatch.launch("moe_route", logits.device, {"width": count}, logits, routing, weights, experts)
    return weights, experts


@operator(backends=("triton",))
def npu_moe_group(experts: Tensor, count: int, *, first: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    """Gives each (token, expert) pair a row: by expert, and for each expert in the tokens' order.

    Args:
        experts: int32 or int64 [T, top_k].
        count: How many experts this rank has.
        first: The number of its first expert. Other experts' pairs fill the last rows.

    Returns:
        In int32: each expert's number of rows, [count]; each row's token, [T * top_k]; and each pair's row,
        [T, top_k], which is -1 for another rank's expert.
    """
    _choices("experts", experts, experts.device)
    if count < 1:
        raise checks.invalid("count", count, "one expert or more")
    if not 0 <= first < 2**31 - count:
        raise checks.invalid("first", first, "an expert's number, from 0 and within int32")
    counts, tokens, rows = (
        experts.new_empty(shape, dtype=torch.int32) for shape in ((count,), (experts.numel(),), experts.shape)
    )
    if has_values(rows):
        dispatch.launch("moe_group", experts.device, None, experts, first, counts, tokens, rows)
    else:
        counts.zero_()
    return counts, tokens, rows


@operator(backends=("triton",))
def npu_moe_combine(
    y: Tensor, rows: Tensor, weights: Tensor, *, norm_weight: Tensor | None = None, epsilon: float = 1e-5
) -> Tensor:
    """`Σᵢ weights[t, i] · y[rows[t, i]]` for each token t, and optionally RMSNorm.

    Args:
        y: bfloat16, float16 or float32 [rows, D], the experts' results.
        rows: int32 or int64 [T, top_k]. A row outside `y` adds nothing.
        weights: bfloat16, float16 or float32 [T, top_k].
        norm_weight: bfloat16, float16 or float32 [D]. It turns the norm on, which is right only where no
            other rank holds a part of the sum.
        epsilon: That of the norm.

    Returns:
        [T, D], in the dtype of `y`.
    """
    checks.float_rows("y", y, "rows, D")
    _choices("rows", rows, y.device)
    checks.tensor("weights", weights, checks.FLOATS, y.device, rows.shape)
    norm = checked_norm(("norm_weight", "epsilon"), norm_weight, epsilon, y)
    if norm_weight is None:
        checks.unused("epsilon", epsilon, 1e-5, "without norm_weight")
    out = y.new_empty((rows.shape[0], y.shape[1]))
    if has_values(out) and y.numel():
        dispatch.launch("moe_combine", y.device, {"width": y.shape[1]}, y, rows, weights, norm, out)
    else:
        out.zero_()
    return out
