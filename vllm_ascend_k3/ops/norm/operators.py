"""RMSNorm with a residual and a gate, and the attention residual."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch
from vllm_ascend_k3.ops.library import has_values, operator

_ACTIVATIONS = ("sigmoid", "silu", "swish")


class Norm(NamedTuple):
    weight: Tensor | None
    epsilon: float


def checked_norm(names: Sequence[str], weight: Tensor | None, epsilon: float, x: Tensor) -> Norm:
    """An RMSNorm over the last axis of `x`."""
    if weight is not None:
        checks.tensor(names[0], weight, checks.FLOATS, x.device, x.shape[-1:])
    if not 0 <= epsilon <= checks.LARGEST:
        raise checks.invalid(names[1], epsilon, "a finite number in float32's range that is not negative")
    return Norm(weight, epsilon)


@operator(backends=("triton",))
def npu_rms_norm(
    x: Tensor,
    weight: Tensor | None,
    epsilon: float,
    *,
    gate: Tensor | None = None,
    activation: str = "sigmoid",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`RMSNorm(x + residual) · activation(gate)` over the last axis. No input changes.

    Each tensor may be bfloat16, float16 or float32.

    Args:
        x: [..., D].
        weight: [D], or None.
        epsilon: That of the norm, 0 or more.
        gate: [..., D], in the shape of `x`.
        activation: The gate's: "sigmoid", or "silu", which is also called "swish".
        residual: [..., D], in the shape of `x`.
        prenorm: Whether to return `x + residual` too.
        residual_in_fp32: Whether that sum is float32. Otherwise it has the dtype of `residual`, or of `x`.
        out: A contiguous buffer for the result, in its shape and dtype. It may overlap no other argument.

    Returns:
        The result in the shape and dtype of `x`, then the sum or None. `torch.ops` gives an empty tensor
        for None.
    """
    checks.float_rows("x", x, "..., D")
    norm = checked_norm(("weight", "epsilon"), weight, epsilon, x)
    if activation not in _ACTIVATIONS:
        raise checks.invalid("activation", repr(activation), "one of " + ", ".join(_ACTIVATIONS))
    if gate is None:
        checks.unused("activation", activation, "sigmoid", "without a gate to apply it to")
    if not prenorm:
        checks.unused("residual_in_fp32", residual_in_fp32, False, "without prenorm, which returns the sum")
    for name, given in (("gate", gate), ("residual", residual)):
        if given is not None:
            checks.tensor(name, given, checks.FLOATS, x.device, x.shape)
    dtype = torch.float32 if residual_in_fp32 else (x if residual is None else residual).dtype
    out, total = checks.output(out, x, x.shape), x.new_empty(x.shape, dtype=dtype) if prenorm else None
    if has_values(out):
        operands = (x, residual, norm, gate, activation != "sigmoid", total, out)
        dispatch.launch("rms_norm", x.device, {"width": x.shape[-1]}, *operands)
    return out, total


@operator(backends=("triton",), mutates=("running_sum", "bank"))
def npu_attn_residual(
    running_sum: Tensor,
    bank: Tensor,
    blocks: int,
    norm_weight: Tensor | None,
    proj_weight: Tensor,
    epsilon: float,
    *,
    delta: Tensor | None = None,
    write_index: int = -1,
    out_weight: Tensor | None = None,
    out_epsilon: float = 1e-5,
) -> Tensor:
    """`Σ softmaxᵢ(⟨proj_weight, RMSNorm(zᵢ)⟩) zᵢ`, where zᵢ are the bank's entries and the running sum.

    Each tensor may be bfloat16, float16 or float32.

    Args:
        running_sum: [T, D]. Updated in place if there is a `delta`.
        bank: [T, entries, D]. Updated in place if there is a `write_index`.
        blocks: How many of the bank's first entries take part.
        norm_weight: [D], that of the norm in the scores, or None.
        proj_weight: [D].
        epsilon: That of the norm in the scores.
        delta: [T, D], the last layer's output. It is added to the running sum first.
        write_index: The entry of the bank, from `blocks` on, that the sum is copied to. -1 is none.
        out_weight: [D]. With it, the mix goes through a second RMSNorm before it is rounded.
        out_epsilon: That of the second norm.

    Returns:
        [T, D], in the dtype of `running_sum`.
    """
    checks.float_rows("running_sum", running_sum, "T, D")
    checks.float_rows("bank", bank, "T, entries, D")
    (tokens, width), entries, device = running_sum.shape, bank.shape[1], running_sum.device
    checks.tensor("bank", bank, checks.FLOATS, device, (tokens, entries, width))
    checks.tensor("proj_weight", proj_weight, checks.FLOATS, device, (width,))
    norm = checked_norm(("norm_weight", "epsilon"), norm_weight, epsilon, running_sum)
    after = checked_norm(("out_weight", "out_epsilon"), out_weight, out_epsilon, running_sum)
    if out_weight is None and out_epsilon:  # vLLM passes 0 where there is no second norm.
        checks.unused("out_epsilon", out_epsilon, 1e-5, "or 0 without out_weight, which turns that norm on")
    if not 0 <= blocks <= entries:
        raise checks.invalid("blocks", blocks, f"0 to the bank's {entries} entries")
    if delta is not None:
        checks.tensor("delta", delta, checks.FLOATS, device, running_sum.shape)
        checks.writable_rows("running_sum", running_sum)
    if write_index != -1:
        if not blocks <= write_index < entries:
            raise checks.invalid(
                "write_index", write_index, f"-1, or an unread entry in [{blocks}, {entries})"
            )
        checks.writable_rows("bank", bank)

    out = running_sum.new_empty(running_sum.shape)
    if has_values(out):
        deposit = None if write_index == -1 else bank[:, write_index]
        operands = (running_sum, delta, bank, blocks, deposit, norm, proj_weight, after, out)
        dispatch.launch("attn_residual", device, {"width": width}, *operands)
    return out
