"""The running log decay inside each chunk."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch, library
from vllm_ascend_k3.ops.operands import KdaNeeds


def _body(
    run: bool,
    g: Tensor,
    chunk_size: int,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    use_gate_in_kernel: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = -5.0,
    layout: str = "BSND",
) -> Tensor:
    layout = _effective_layout(g, layout)
    checks.layout_of("g", g, layout)
    checks.tensor("g", g, checks.FLOATS, g.device)
    if chunk_size not in (32, 64, 128):
        raise checks.refuse("chunk_size", chunk_size, "32, 64 or 128")
    x = checks.as_bsnd(g, layout)
    checks.sequence_count(cu_seqlens, x.shape[0], g.device)
    gate = checks.gate(x, A_log, dt_bias, use_gate_in_kernel, safe_gate, lower_bound)

    out = g.new_empty(g.shape, dtype=torch.float32)
    if run and out.numel():
        # Of KDA's sizes only K matters here.
        needs = KdaNeeds(torch.bfloat16, g.shape[-1], 128)
        operands = (gate, cu_seqlens, chunk_size, checks.as_bsnd(out, layout))
        dispatch.launch("kda_gate_cumsum", g.device, needs, *operands)
    return out


def _effective_layout(g: Tensor, layout: str) -> str:
    """vllm-ascend reads three axes under the default layout as TND."""
    return "TND" if layout == "BSND" and g.dim() == 3 else layout


_operator = library.define(
    "npu_kda_gate_cumsum(Tensor g, int chunk_size, Tensor? A_log=None, Tensor? dt_bias=None,"
    " Tensor? cu_seqlens=None, bool use_gate_in_kernel=False, bool safe_gate=False, float? lower_bound=-5.0,"
    ' str layout="BSND") -> Tensor',
    _body,
)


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
) -> Tensor:
    """The sum of the log decays from the start of each chunk, in base 2, as float32 shaped like `g`."""
    offsets = checks.offsets_on_device(cu_seqlens, "g", g, _effective_layout(g, layout))
    return _operator(
        g, chunk_size, A_log, dt_bias, offsets, bool(use_gate_in_kernel), bool(safe_gate), lower_bound, layout
    )
