"""What surrounds the experts: choosing them, sorting the tokens by expert, and summing their results."""

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch, library
from vllm_ascend_k3.ops.operands import Routing, RowNeeds


def _choices(name: str, x: Tensor, device: torch.device) -> None:
    checks.tensor(name, x, checks.INDICES, device)
    if x.dim() != 2 or x.shape[1] == 0:
        raise checks.refuse(name, f"shape {list(x.shape)}", "[T, top_k] with top_k > 0")


def _route(
    run: bool, logits: Tensor, bias: Tensor | None, top_k: int, renormalize: bool = True, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    checks.float_rows("logits", logits, "T, experts")
    tokens, count = logits.shape
    if bias is not None:
        checks.tensor("bias", bias, checks.FLOATS, logits.device, (count,))
    if not 0 < top_k <= count:
        raise checks.refuse("top_k", top_k, f"1 to the {count} experts")
    checks.finite("scale", scale)
    weights, experts = (
        logits.new_empty((tokens, top_k), dtype=dtype) for dtype in (torch.float32, torch.int32)
    )
    if run and tokens:
        routing = Routing(bias, renormalize, scale)
        dispatch.launch("moe_route", logits.device, RowNeeds(count), logits, routing, weights, experts)
    return weights, experts


def _group(run: bool, experts: Tensor, count: int, first: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    _choices("experts", experts, experts.device)
    if count < 1:
        raise checks.refuse("count", count, "one expert or more")
    if not 0 <= first < 2**31 - count:
        raise checks.refuse("first", first, "an expert's number, from 0 and within int32")
    counts, tokens, rows = (
        experts.new_empty(shape, dtype=torch.int32) for shape in ((count,), (experts.numel(),), experts.shape)
    )
    if run and experts.numel():
        dispatch.launch("moe_group", experts.device, None, experts, first, counts, tokens, rows)
    elif run:
        counts.zero_()
    return counts, tokens, rows


def _combine(
    run: bool,
    y: Tensor,
    rows: Tensor,
    weights: Tensor,
    norm_weight: Tensor | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    checks.float_rows("y", y, "rows, D")
    _choices("rows", rows, y.device)
    checks.tensor("weights", weights, checks.FLOATS, y.device, rows.shape)
    norm = checks.norm(("norm_weight", "epsilon"), norm_weight, epsilon, y)
    if norm_weight is None:
        checks.unused("epsilon", epsilon, 1e-5, "without norm_weight")
    out = y.new_empty((rows.shape[0], y.shape[1]))
    if run and out.numel() and y.numel():
        dispatch.launch("moe_combine", y.device, RowNeeds(y.shape[1]), y, rows, weights, norm, out)
    elif run:
        out.zero_()
    return out


_route_operator = library.define(
    "npu_moe_route(Tensor logits, Tensor? bias, int top_k, bool renormalize=True, float scale=1.0)"
    " -> (Tensor, Tensor)",
    _route,
)
_group_operator = library.define(
    "npu_moe_group(Tensor experts, int count, int first=0) -> (Tensor, Tensor, Tensor)", _group
)
_combine_operator = library.define(
    "npu_moe_combine(Tensor y, Tensor rows, Tensor weights, Tensor? norm_weight=None, float epsilon=1e-05)"
    " -> Tensor",
    _combine,
)


def npu_moe_route(
    logits: Tensor, bias: Tensor | None, top_k: int, *, renormalize: bool = True, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Each token's float32 weights and int32 experts, [T, top_k], the best first.

    The choice goes by `sigmoid(logits) + bias`, and the weights by the sigmoid alone. A NaN ranks last, so
    that a token's experts always exist and differ.
    """
    return _route_operator(logits, bias, top_k, renormalize, scale)


def npu_moe_group(experts: Tensor, count: int, *, first: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    """Gives each entry of `experts`, [T, top_k], a row: by expert, and for each expert in the tokens' order.

    Returns, in int32, how many rows each of the `count` experts from `first` has; each row's token,
    [T · top_k]; and each entry's row, [T, top_k]. Other experts' entries fill the last rows, and get -1.
    """
    return _group_operator(experts, count, first)


def npu_moe_combine(
    y: Tensor, rows: Tensor, weights: Tensor, *, norm_weight: Tensor | None = None, epsilon: float = 1e-5
) -> Tensor:
    """`Σᵢ weights[t, i] · y[rows[t, i]]` for each token t, without the rows that lie outside `y`.

    With `norm_weight`, RMSNorm follows. That is right only where no other rank holds a part of the sum.
    """
    return _combine_operator(y, rows, weights, norm_weight, epsilon)
