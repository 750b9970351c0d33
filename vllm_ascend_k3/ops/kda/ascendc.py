"""The KDA operators: the limits of their AscendC kernels, and their launches."""

from typing import Any

import torch
from torch import Tensor

from vllm_ascend_k3.ops.ascendc import aclnn
from vllm_ascend_k3.ops.ascendc.aclnn import Flat, dense
from vllm_ascend_k3.ops.ascendc.weights import NZ, TRANSPOSED_ND, by_rows, with_layout
from vllm_ascend_k3.ops.kda.operands import DecodeStep, Gate, GateForm, Projections, StatePool, Tokens
from vllm_ascend_k3.ops.layer_tensors import offset_table


def _rows(x: Tensor) -> Tensor:
    """`x`, [B, T, H, *], in a form that the kernels read: each token a dense row of its own."""
    if x.dtype == torch.float16:
        x = x.float()
    width = x.shape[3] if x.dim() == 4 else 1
    readable = (width == 1 or x.stride(3) == 1) and (x.shape[1] == 1 or width <= x.stride(1) < 2**30)
    return x if readable else x.contiguous()


def _pool(pool: Tensor, null_slot: int) -> tuple[int, ...]:
    """Its attribute. A pool of conv states has no heads."""
    strides = pool.stride()
    return pool.shape[0], *(strides[:3] if pool.dim() > 3 else (strides[0], 0, strides[1])), null_slot


def _kda(
    operator_type: str, tokens: Tokens, pool: StatePool, own_inputs: tuple, own_attributes: tuple, out: Tensor
) -> None:
    gate = tokens.gate
    q, k, v, g, beta = inputs = [_rows(x) for x in (tokens.q, tokens.k, tokens.v, gate.x, tokens.beta)]
    aclnn.call(
        operator_type,
        out.device,
        *map(Flat, (*inputs, pool.states)),
        *map(dense, (gate.A_log, gate.dt_bias, tokens.cu_seqlens, pool.slots)),
        *own_inputs,
        (*q.shape[:3], *v.shape[2:]),
        q.stride()[:3] + k.stride()[:3] + v.stride()[:3] + g.stride()[:3] + beta.stride(),
        _pool(pool.states, pool.null_slot),
        gate.form,
        gate.lower_bound,
        tokens.scale,
        tokens.l2_norm,
        tokens.beta_sigmoid,
        tokens.beta_scale,
        *own_attributes,
        out,
    )


def recurrent_kda_unsupported_reason(dtype: torch.dtype, k_dim: int, v_dim: int, **_: bool) -> str | None:
    if dtype != torch.bfloat16:
        return f"q, k and v are {dtype}, and its kernels take torch.bfloat16"
    if k_dim != 128 or v_dim not in (128, 256):
        return f"K is {k_dim} and V is {v_dim}, and its kernels take K = 128 and V = 128 or 256"
    return None


def recurrent_kda(tokens: Tokens, pool: StatePool, accepted: Tensor | None, out: Tensor) -> None:
    _kda("RecurrentKdaK3", tokens, pool, (dense(accepted),), (), out)


def chunk_kda_fwd_unsupported_reason(v_dim: int, norm: bool = False, **others: Any) -> str | None:
    if norm and v_dim != 128:
        return f"V is {v_dim}, and its kernel's norm takes V = 128"
    return recurrent_kda_unsupported_reason(v_dim=v_dim, **others)


def chunk_kda_fwd(tokens: Tokens, pool: StatePool, has_initial_state: Tensor | None, out: Tensor) -> None:
    per_sequence = map(dense, (has_initial_state, *(pool.checkpoints or (None, None))))
    norm, conv = tokens.norm, tokens.conv
    gate = _rows(norm.gate) if norm else None
    inputs = (
        *per_sequence,
        None if gate is None else Flat(gate),
        dense(norm.weight) if norm else None,
        dense(conv.weight) if conv else None,
        # CANN has no documented way to leave out an operand that is updated in place.
        Flat(conv.states if conv else out.new_empty(1)),
    )
    attributes = (
        () if gate is None else gate.stride()[:3],
        norm.epsilon if norm else 0.0,
        _pool(conv.states, pool.null_slot) if conv else (),
    )
    _kda("ChunkKdaFwdK3", tokens, pool, inputs, attributes, out)


def chunk_kda_fwd_fuses_conv(tokens: Tokens) -> bool:
    """Given that it serves the call, and that `causal_conv1d` would serve the convolution."""
    gate = tokens.gate
    return (
        tokens.q.shape == tokens.v.shape and gate.form == GateForm.BOUNDED and gate.x.dtype == torch.bfloat16
    )


def _matrix(x: Tensor) -> Tensor:
    """`x`, [T, *], as dense rows."""
    return _rows(x.flatten(1)[None, :, None])[0, :, 0]


def causal_conv1d_unsupported_reason(
    dtypes: tuple[torch.dtype, torch.dtype], taps: int, channels: int, channels_last: bool
) -> str | None:
    """`dtypes` are those of the inputs and of `conv_pool`."""
    if set(dtypes) != {torch.bfloat16}:
        return f"the inputs and the pool are {dtypes}, and its kernels take torch.bfloat16"
    if taps != 4 or channels % 64:
        return f"W is {taps} and C is {channels}, and its kernels take W = 4 and C a multiple of 64"
    return None if channels_last else "its kernels need a conv_pool whose channels lie side by side"


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    cu_seqlens: Tensor,
    pool: StatePool,
    has_initial_state: Tensor | None,
    out: Tensor,
) -> None:
    x = _matrix(x)
    aclnn.call(
        "CausalConv1dK3",
        out.device,
        Flat(x),
        dense(weight),
        Flat(pool.states),
        *map(dense, (cu_seqlens, pool.slots, has_initial_state, *(pool.checkpoints or (None, None)))),
        (*x.shape, x.stride(0)),
        _pool(pool.states, pool.null_slot),
        out,
    )


def kda_decode_unsupported_reason(head_dim: int, steps: int, **conv: Any) -> str | None:
    if head_dim != 128 or steps > 16:
        return f"D is {head_dim} and steps {steps}, and its kernel takes D = 128 and up to 16 steps"
    return causal_conv1d_unsupported_reason(**conv)


def _layer(step: DecodeStep, pool: StatePool) -> tuple[tuple, tuple]:
    """The inputs and the attributes that `kda_decode/op_host/decode_layer.h` reads."""
    gate, records = step.gate, step.records
    # CANN has no documented way to leave out an operand that is updated in place.
    pools = step.conv_pool, pool.states, step.norm_weight.new_empty(1) if records is None else records
    conv_memory, state_memory, record_memory = (
        [aclnn.memory(*each.addresses, each[0].dtype) for each in step.layers]
        if step.layers
        else map(Flat, pools)
    )
    inputs = (
        *map(dense, (step.conv_weight, step.norm_weight, gate.A_log, gate.dt_bias)),
        conv_memory,
        state_memory,
        dense(step.cu_seqlens),
        dense(pool.slots),
        record_memory,
        dense(step.accepted),
    )
    return inputs, (
        _pool(step.conv_pool, pool.null_slot),
        _pool(pool.states, pool.null_slot),
        () if records is None else _pool(records, pool.null_slot),
        gate.form,
        gate.lower_bound,
        step.epsilon,
    )


def kda_decode(step: DecodeStep, pool: StatePool, out: Tensor) -> None:
    tokens = [_matrix(x) for x in (step.qkv, step.gate.x[0], step.beta, step.output_gate)]
    inputs, attributes = _layer(step, pool)
    sizes, strides = (*out.shape[:2], step.steps), tuple(x.stride(0) for x in tokens)
    layers = offset_table(*step.layers) if step.layers else None
    aclnn.call(
        "KdaDecodeK3", out.device, *map(Flat, tokens), *inputs, layers, sizes, strides, *attributes, out
    )


def kda_sublayer_unsupported_reason(tokens: int, hidden: int, heads: int, **decode: Any) -> str | None:
    if tokens > 256 or heads > 128:
        return f"T is {tokens} and H is {heads}, and its kernel takes up to 256 tokens and 128 heads"
    if hidden % 32 or hidden > 8192:
        return f"C is {hidden}, and its kernel takes a multiple of 32 up to 8192"
    return kda_decode_unsupported_reason(**decode)


def kda_sublayer(x: Tensor, w: Projections, step: DecodeStep, pool: StatePool, y: Tensor) -> None:
    qkv, layout = (by_rows(w.qkv), TRANSPOSED_ND) if w.qkv_scales is None else with_layout(w.qkv)
    weights = qkv, *map(by_rows, (w.g, w.f_a, w.f_b, w.b, w.o))
    inputs, attributes = _layer(step, pool)
    sizes = len(x), len(w.b), step.steps, x.shape[1]
    aclnn.call(
        "KdaSublayerK3", y.device, dense(x), *weights, *inputs, dense(w.qkv_scales), sizes, layout == NZ,
        *attributes, y,
    )  # fmt: skip


def kda_gate_cumsum_unsupported_reason(k_dim: int) -> str | None:
    return None if k_dim == 128 else f"K is {k_dim}, and its kernel takes K = 128"


def kda_gate_cumsum(gate: Gate, cu_seqlens: Tensor | None, chunk_size: int, out: Tensor) -> None:
    x = _rows(gate.x)
    aclnn.call(
        "KdaGateCumsumK3",
        out.device,
        Flat(x),
        *map(dense, (gate.A_log, gate.dt_bias, cu_seqlens)),
        x.shape[:3],
        x.stride()[:3] + out.stride()[:3],
        gate.form,
        gate.lower_bound,
        chunk_size,
        Flat(out),
    )


def kda_layout_swap12(x: Tensor, out: Tensor) -> None:
    aclnn.call("KdaLayoutSwap12K3", out.device, x.contiguous(), out)
