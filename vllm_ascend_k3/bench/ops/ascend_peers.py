"""vllm-ascend's kernels, behind the keywords that the cases give our operators.

Each is launched as vllm-ascend's binding launches it. Only the kernel is timed, and not what torch does here.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_k3.bench.ops.timing import Subject
from vllm_ascend_k3.twin import peer

BACKEND = "vllm-ascend"
SOC = "a3"
_VECTOR_CORES = 48
_MOST_GATED_HEADS = 12


def launch(operator_type: str, *tensors: list[Tensor | None], **attributes: Any) -> None:
    # With checks some would fail, on the reports that docs/source/against-vllm-ascend.md explains.
    peer.operator(operator_type, checks=False)(*tensors, **attributes)


def recurrent_kda(**arguments: Any) -> Tensor:
    names = "query key value gate beta initial_state cu_seqlens ssm_state_indices A_log dt_bias"
    inputs = [arguments.pop(name) for name in names.split()]
    out, pool = torch.empty_like(inputs[2]), inputs[5]
    launch("RecurrentKda", [*inputs, None], [out, pool, pool], layout="TND", state_v_first=True, **arguments)
    return out


def chunk_kda_fwd(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **given: Any) -> Tensor:
    """Its kernel has neither the norms nor beta's sigmoid, and wants beta and the states transposed."""
    q, k = (torch.div(x, _length(x), out=torch.empty_like(x)) for x in (q, k))
    pool, slots, chunk = given["state_pool"], given["state_indices"].long(), given["chunk_size"]
    offsets, first = given["cu_seqlens"].long(), pool[slots].mT.contiguous()
    chunks = [(i, j) for i, length in enumerate(offsets.diff().tolist()) for j in range(-(-length // chunk))]
    inputs = [x[None] for x in (q, k, v, g, beta.float().sigmoid().T.contiguous())]
    inputs += [given["A_log"], given["dt_bias"], first, offsets, torch.tensor(chunks).flatten()]
    out, last = torch.empty_like(v), torch.empty_like(first)
    aqk, akk = (v.new_empty(1, v.shape[1], len(v), chunk) for _ in range(2))
    # An output of one element is one that the kernel keeps in its workspace.
    outputs = [out[None], last, torch.empty(1), aqk, akk, *(v.new_empty(1) for _ in range(8))]
    names = "scale", "chunk_size", "safe_gate", "lower_bound", "use_gate_in_kernel"
    launch("ChunkKdaFwd", [*inputs], [*outputs], layout="BSND", **{name: given[name] for name in names})
    pool[slots] = last.mT
    return out


def _length(x: Tensor) -> Tensor:
    return (torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square() + 1e-6).sqrt()


def kda_gate_cumsum(g: Tensor, A_log: Tensor, dt_bias: Tensor, **attributes: Any) -> Tensor:
    out = torch.empty_like(g, dtype=torch.float32)
    launch("KdaGateCumsum", [g, A_log, dt_bias, None], [out], **attributes)
    return out


def kda_layout_swap12(x: Tensor) -> Tensor:
    out = x.new_empty(x.transpose(1, 2).shape)
    launch("KdaLayoutSwap12", [x, None], [out])
    return out


def dequant_situ_quant(x: Tensor, **given: Any) -> tuple[Tensor, Tensor]:
    scales = [given.pop(name, None) for name in ("weight_scale", "activation_scale", "bias")]
    inputs = [x, *scales, None, None, given.pop("group_index", None)]
    y, scale = torch.empty(len(x), x.shape[1] // 2, dtype=torch.int8), torch.empty(len(x))
    launch("DequantSituQuant", inputs, [y, scale], **given)
    return y, scale


def attn_residual(
    running_sum: Tensor, delta: Tensor, bank: Tensor, blocks: int, routed: Tensor | None = None, **given: Any
) -> tuple[Tensor, Tensor]:
    """It updates nothing in place, and returns the new sum too. `routed` is the experts' second delta."""
    inputs = [running_sum, bank, given["proj_weight"][None], given["norm_weight"], delta, given["out_weight"]]
    out, total = torch.empty_like(delta), torch.empty_like(delta)
    attributes = {"norm_eps": given["epsilon"], "output_norm_eps": 1e-5, "valid_blocks": blocks}
    attributes |= {"block_token_stride": bank.stride(0), "fuse_add": True, "optimize_prefill": True}
    if routed is None:
        launch("AttnResFwd", inputs, [out, total, out], **attributes)
    else:
        launch("AttnResFwdWithExpertAdd", [*inputs, routed], [out, total], **attributes)
    return out, total


def rms_norm(
    x: Tensor, weight: Tensor, epsilon: float, gate: Tensor | None = None, **given: Any
) -> tuple[Tensor, Tensor | None]:
    out = torch.empty_like(x)
    if gate is None:
        total, inverse_rms = torch.empty_like(x), torch.empty(len(x), 1)
        launch(
            "AddRmsNormBias", [x, given["residual"], weight, None], [out, inverse_rms, total], epsilon=epsilon
        )
        return out, total
    tokens, heads, width = x.shape
    if heads > _MOST_GATED_HEADS:
        raise NotImplementedError(f"its gated norm takes up to {_MOST_GATED_HEADS} heads")
    storage = gate.as_strided([(tokens - 1) * gate.stride(0) + heads * width], [1])
    sizes = {
        "num_actual_tokens": tokens,
        "capacity": tokens,
        "rank_heads": heads,
        "gate_stride": gate.stride(0),
    }
    modes = {"tp_size": 1, "is_silu": 0, "aiv_limit": _VECTOR_CORES}
    launch("FusedTransposeGatedRmsnorm", [x, storage, weight], [out[None]], eps=epsilon, **sizes, **modes)
    return out, None


def rms_norm_dynamic_quant(x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    y, scale = torch.empty_like(x, dtype=torch.int8), torch.empty(len(x))
    outputs: list[Tensor | None] = [y, y.new_empty(1), scale, torch.empty_like(scale)]
    launch("RmsNormDynamicQuant", [x, weight, None, None, None], outputs, epsilon=epsilon)
    return y, scale


def packed_conv1d_update(
    packed: Tensor, conv_pool: Tensor, weight: Tensor, cu_seqlens: Tensor, slots: Tensor, accepted: Tensor
) -> tuple[Tensor, Tensor]:
    """`packed` is [ranks, T, q, k, v and beta of a rank's heads]. Returns all heads' qkv, and their beta."""
    (ranks, tokens, width), channels = packed.shape, weight.shape[1]
    qkv, beta = packed.new_empty(tokens, channels), packed.new_empty(1, tokens, ranks * width - channels)
    launch(
        "CausalConv1dUpdatePackedQkvBeta",
        [packed, conv_pool, weight, cu_seqlens, slots, accepted],
        [qkv, beta, conv_pool],
        maxQueryLen=conv_pool.shape[1] - 2,
        cacheIndexStride=1,
        stateStride0=conv_pool.stride(0),
        stateStride1=conv_pool.stride(1),
    )
    return qkv, beta


_FUNCTIONS: list[Callable[..., object]] = [
    *(recurrent_kda, chunk_kda_fwd, kda_gate_cumsum, kda_layout_swap12, dequant_situ_quant),
    *(attn_residual, rms_norm, rms_norm_dynamic_quant, packed_conv1d_update),
]
OPERATORS = {function.__name__: function for function in _FUNCTIONS}
OPERATORS["attn_residual_expert_add"] = attn_residual
# The recurrence steers by offsets that it copies to the UB, so it alone is timed with its values.
SUBJECT = Subject(BACKEND, SOC, peer=OPERATORS, dry=frozenset(OPERATORS) - {"recurrent_kda"})
