"""The convolution in front of `npu_chunk_kda_fwd`: its checks, and its launches where no kernel fuses it."""

from dataclasses import replace
from typing import Any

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


def _spec(x: Tensor, conv: Conv) -> dict[str, Any]:
    return kda_checks.convolution_spec(x, conv.weight, conv.states)


def is_fused(tokens: Tokens, conv: Conv, spec: dispatch.Spec) -> bool:
    """Only if each of the two operators would run on AscendC, so that the settings for either still hold."""
    device = tokens.q.device.type
    specs = {"chunk_kda_fwd": spec, "causal_conv1d": _spec(tokens.q, conv)}
    if any(dispatch.choose(operator, device, each).backend != "ascendc" for operator, each in specs.items()):
        return False
    return bool(policy.backend_module("chunk_kda_fwd", "ascendc").chunk_kda_fwd_fuses_conv(tokens))


def convolved(tokens: Tokens, conv: Conv, pool: StatePool, has_initial_state: Tensor | None) -> Tokens:
    """q, k and v need not lie side by side, so each takes a launch."""
    results, first = {}, 0
    for name, x in (("q", tokens.q), ("k", tokens.k), ("v", tokens.v)):
        rows = x[0].flatten(1)
        columns = slice(first, first := first + rows.shape[1])
        own = Conv(conv.weight[:, columns].contiguous(), conv.states[..., columns])
        out = torch.empty(rows.shape, dtype=x.dtype, device=x.device)
        operands = (
            rows,
            own.weight,
            tokens.cu_seqlens,
            replace(pool, states=own.states),
            has_initial_state,
            out,
        )
        dispatch.launch("causal_conv1d", x.device, _spec(x, own), *operands)
        results[name] = out.view(x.shape)
    return replace(tokens, q=results["q"], k=results["k"], v=results["v"], conv=None)
