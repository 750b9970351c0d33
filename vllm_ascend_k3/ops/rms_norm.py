"""RMSNorm, with a residual before it and a gate after it."""

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch, library
from vllm_ascend_k3.ops.operands import RowNeeds

_ACTIVATIONS = ("sigmoid", "silu", "swish")


def _body(
    run: bool,
    x: Tensor,
    weight: Tensor | None,
    epsilon: float,
    gate: Tensor | None = None,
    activation: str = "sigmoid",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
) -> tuple[Tensor, Tensor]:
    checks.float_rows("x", x, "..., D")
    norm = checks.norm(("weight", "epsilon"), weight, epsilon, x)
    if activation not in _ACTIVATIONS:
        raise checks.refuse("activation", repr(activation), "one of " + ", ".join(_ACTIVATIONS))
    if gate is None:
        checks.unused("activation", activation, "sigmoid", "without a gate to apply it to")
    if not prenorm:
        checks.unused("residual_in_fp32", residual_in_fp32, False, "without prenorm, which returns the sum")
    for name, given in (("gate", gate), ("residual", residual)):
        if given is not None:
            checks.tensor(name, given, checks.FLOATS, x.device, x.shape)
    dtype = torch.float32 if residual_in_fp32 else (x if residual is None else residual).dtype
    out, total = x.new_empty(x.shape), x.new_empty(x.shape if prenorm else 0, dtype=dtype)
    if run and out.numel():
        operands = (x, residual, norm, gate, activation != "sigmoid", total if prenorm else None, out)
        dispatch.launch("rms_norm", x.device, RowNeeds(x.shape[-1]), *operands)
    return out, total


_operator = library.define(
    'npu_rms_norm(Tensor x, Tensor? weight, float epsilon, Tensor? gate=None, str activation="sigmoid",'
    " Tensor? residual=None, bool prenorm=False, bool residual_in_fp32=False) -> (Tensor, Tensor)",
    _body,
)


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
) -> tuple[Tensor, Tensor | None]:
    """`RMSNorm(x + residual) · activation(gate)` over the last axis, and with `prenorm` that sum too.

    The sum has the residual's dtype, or float32 with `residual_in_fp32`. No input changes.
    """
    out, total = _operator(x, weight, epsilon, gate, activation, residual, prenorm, residual_in_fp32)
    return out, total if prenorm else None
