"""The convolution in front of `npu_chunk_kda_fwd`: its checks, and its launch where no kernel fuses it."""

from dataclasses import replace

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch, policy
from vllm_ascend_k3.ops.kda import checks as kda_checks
from vllm_ascend_k3.ops.kda.operands import Conv, StatePool, Tokens


def checked(
    weight: Tensor | None, conv_pool: Tensor | None, inputs: tuple[Tensor, ...], states: Tensor | None,
    cu_seqlens: Tensor | None,
) -> Conv | None:  # fmt: skip
    """`inputs` are q, k and v, as [B, T, H, *]."""
    if weight is None:
        checks.absent("without conv_weight", conv_pool=conv_pool)
        return None
    if conv_pool is None or states is None or cu_seqlens is None:
        raise checks.invalid("conv_weight", "a value", "None without conv_pool, state_pool and cu_seqlens")
    row = inputs[0].new_empty(0, sum(x.shape[2] * x.shape[3] for x in inputs))
    kda_checks.convolution(("q", "conv_weight"), row, weight, conv_pool, 1)
    if len(conv_pool) != len(states):
        raise checks.invalid("conv_pool", f"{len(conv_pool)} slots", f"the {len(states)} of state_pool")
    return Conv(weight, conv_pool)


def prepared(
    tokens: Tokens, conv: Conv, pool: StatePool, has_initial_state: Tensor | None, spec: dispatch.Spec,
    may_fuse: bool,
) -> Tokens:  # fmt: skip
    """The tokens with `conv` for the chunk kernel to apply, or else already convolved.

    It is fused only if both operators would run on AscendC, so that the settings for either still hold.
    """
    device = tokens.q.device.type
    specs = {
        "chunk_kda_fwd": spec,
        "causal_conv1d": kda_checks.convolution_spec(tokens.q, conv.weight, conv.states),
    }
    # This also refuses a call that either cannot serve, before the conv pool changes.
    backends = {dispatch.choose(operator, device, each).backend for operator, each in specs.items()}
    if (
        may_fuse
        and backends == {"ascendc"}
        and policy.backend_module("chunk_kda_fwd", "ascendc").chunk_kda_fwd_fuses_conv(tokens)
    ):
        return replace(tokens, conv=conv)
    return convolved(tokens, conv, pool, has_initial_state)


def convolved(tokens: Tokens, conv: Conv, pool: StatePool, has_initial_state: Tensor | None) -> Tokens:
    inputs = tokens.q, tokens.k, tokens.v
    parts = [x[0].flatten(1) for x in inputs]
    rows = _side_by_side(parts)
    out = rows.new_empty(rows.shape)
    spec = kda_checks.convolution_spec(rows, conv.weight, conv.states)
    operands = rows, conv.weight, tokens.cu_seqlens, replace(pool, states=conv.states), has_initial_state, out
    dispatch.launch("causal_conv1d", rows.device, spec, *operands)
    results = out.split([part.shape[1] for part in parts], 1)
    q, k, v = (result.view(x.shape) for result, x in zip(results, inputs, strict=True))
    return replace(tokens, q=q, k=k, v=v, conv=None)


def _side_by_side(parts: list[Tensor]) -> Tensor:
    """`torch.cat(parts, 1)`, without the copy where they are columns of one matrix, as a layer's are."""
    first, width = parts[0], 0
    for part in parts:
        if (
            part.untyped_storage().data_ptr() != first.untyped_storage().data_ptr()
            or part.storage_offset() != first.storage_offset() + width
            or part.stride() != (first.stride(0), 1)
        ):
            return torch.cat(parts, 1)
        width += part.shape[1]
    return first.as_strided((len(first), width), first.stride())
