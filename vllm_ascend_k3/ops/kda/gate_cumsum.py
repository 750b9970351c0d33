"""The running log decay inside each chunk."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch
from vllm_ascend_k3.ops.kda import checks as kda_checks
from vllm_ascend_k3.ops.library import has_values, operator


def _convert_list(
    g: Tensor, chunk_size: int, *, cu_seqlens: Any = None, layout: str = "BSND", **_: Any
) -> dict:
    return {"cu_seqlens": kda_checks.offsets_on_device(cu_seqlens, "g", g, _effective_layout(g, layout))}


@operator(backends=("ascendc",), convert=_convert_list)
def npu_kda_gate_cumsum(
    g: Tensor,
    chunk_size: int,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    cu_seqlens: Sequence[int] | Tensor | None = None,
    use_gate_in_kernel: bool | None = False,
    safe_gate: bool | None = False,
    lower_bound: float | None = -5.0,
    layout: str = "BSND",
    out: Tensor | None = None,
) -> Tensor:
    """The sum of the log decays from the start of each chunk, in base 2.

    Args:
        g: bfloat16, float16 or float32 [B, T, HV, K]: the log decay, or with `use_gate_in_kernel` its input.
        chunk_size: 32, 64 or 128.
        A_log: float32 [HV], the log of each head's rate. Required with `use_gate_in_kernel`, else None.
        dt_bias: float32 [HV * K] or [HV, K], added to the gate. Only with `use_gate_in_kernel`.
        cu_seqlens: A list, or int32 or int64 [N + 1], where each sequence starts. B must then be 1. Without
            it, each batch row is a sequence. `torch.ops` takes only a tensor.
        use_gate_in_kernel: Whether the log decay is computed from `g`, `A_log` and `dt_bias`.
        safe_gate: With `use_gate_in_kernel`, True selects the bounded gate, and otherwise it is softplus.
        lower_bound: The bounded gate's lowest log decay, in [-5, 0). None means -5.
        layout: The axes of `g`: "BSND", "BNSD", "TND" or "NTD". Three axes under "BSND" are read as "TND".
        out: A contiguous buffer for the result, in its shape and dtype. It may overlap no other argument.

    Returns:
        float32, in the shape of `g`.
    """
    layout = _effective_layout(g, layout)
    kda_checks.layout_of("g", g, layout)
    checks.tensor("g", g, checks.FLOATS, g.device)
    if chunk_size not in (32, 64, 128):
        raise checks.invalid("chunk_size", chunk_size, "32, 64 or 128")
    x = kda_checks.as_bsnd(g, layout)
    assert cu_seqlens is None or isinstance(cu_seqlens, Tensor)  # A list is converted by now.
    kda_checks.sequence_count(cu_seqlens, x.shape[0], g.device)
    gate = kda_checks.gate(x, A_log, dt_bias, bool(use_gate_in_kernel), bool(safe_gate), lower_bound)

    out = checks.output(out, g, g.shape, torch.float32)
    if has_values(out):
        operands = (gate, cu_seqlens, chunk_size, kda_checks.as_bsnd(out, layout))
        dispatch.launch("kda_gate_cumsum", g.device, {"k_dim": g.shape[-1]}, *operands)
    return out


def _effective_layout(g: Tensor, layout: str) -> str:
    """vllm-ascend reads three axes under the default layout as TND."""
    return "TND" if layout == "BSND" and g.dim() == 3 else layout
