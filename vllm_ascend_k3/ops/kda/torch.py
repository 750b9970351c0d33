"""The KDA operators in plain PyTorch, in float32. They read offsets and slots back to the host."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, count, pairwise, repeat

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_ascend_k3.ops.int8 import dynamic_int8_matmul
from vllm_ascend_k3.ops.kda.chunk_conv import convolved
from vllm_ascend_k3.ops.kda.commit import layer_by_layer
from vllm_ascend_k3.ops.kda.operands import (
    L2_NORM_EPSILON,
    DecodeStep,
    Gate,
    GateForm,
    Projections,
    StatePool,
    Tokens,
)
from vllm_ascend_k3.ops.norm.operators import Norm
from vllm_ascend_k3.ops.norm.torch import inverse_root, normalised

# Pairwise decays cost the square of the chunk, so it is shorter than on the cube.
_CHUNK = 32
# A decay below e^-100 is zero in float32, and a steeper one would cost the running sum its digits.
_STEEPEST_LOG_DECAY = -100.0


def sequences_of(x: Tensor, cu_seqlens: Tensor | None) -> Iterator[tuple[int, int, int]]:
    """Each sequence's batch row, start and end. As in the kernels, offsets never fall or pass the end."""
    batch, length = x.shape[:2]
    if cu_seqlens is None:
        return ((row, 0, length) for row in range(batch))
    offsets = accumulate(cu_seqlens.clamp(0, length).tolist(), max)
    return ((0, start, end) for start, end in pairwise(offsets))


def prefills(
    x: Tensor, cu_seqlens: Tensor | None, pool: StatePool, has_initial_state: Tensor | None
) -> Iterator[tuple[int, int, int, int, bool, int, int]]:
    """That for each live sequence, its slot, whether it resumes, and its checkpoint's offset and slot."""
    slots = count() if pool.slots is None else pool.slots.tolist()
    resumes = repeat(True) if has_initial_state is None else has_initial_state.tolist()
    offsets, copies = (
        (repeat(0), repeat(-1)) if pool.checkpoints is None else map(Tensor.tolist, pool.checkpoints)
    )
    for (row, start, end), slot, *rest in zip(
        sequences_of(x, cu_seqlens), slots, resumes, offsets, copies, strict=False
    ):
        if start < end and pool.holds(slot):
            yield row, start, end, slot, bool(rest[0]), rest[1], rest[2]


def log_decay(gate: Gate) -> Tensor:
    x = gate.x.float()
    if gate.A_log is None:
        return x
    if gate.dt_bias is not None:
        x = x + gate.dt_bias.reshape(x.shape[2:])
    rate = gate.A_log.exp()[:, None]
    if gate.form == GateForm.BOUNDED:
        return gate.lower_bound * torch.sigmoid(rate * x)
    return -rate * F.softplus(x)


def l2_norm(x: Tensor) -> Tensor:
    return x * inverse_root(x.square().sum(-1, keepdim=True) + L2_NORM_EPSILON)


def _activate(tokens: Tokens) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """q, k, v, the log decay and beta of the recurrence, each [B, T, HV, *]."""
    qk = torch.stack((tokens.q, tokens.k)).float()
    if tokens.l2_norm:
        qk = l2_norm(qk)
    if (group := tokens.v.shape[2] // tokens.q.shape[2]) > 1:
        qk = qk.repeat_interleave(group, dim=3)
    beta = tokens.beta.float()[..., None]
    if tokens.beta_sigmoid:
        beta = tokens.beta_scale * beta.sigmoid()
    return qk[0] * tokens.scale, qk[1], tokens.v.float(), log_decay(tokens.gate), beta


def delta_rule(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """One token, [HV, *], on a state [HV, V, K]. Returns the new state, the update u and the output."""
    state = state * decay[:, None]
    u = beta * (v - (state @ k[..., None])[..., 0])
    state.addcmul_(u[..., None], k[:, None])
    return state, u, (state @ q[..., None])[..., 0]


def recurrent_kda(tokens: Tokens, pool: StatePool, accepted: Tensor | None, out: Tensor) -> None:
    assert pool.slots is not None
    q, k, v, g, beta = (x[0] for x in _activate(tokens))
    decay = g.exp()
    table = pool.slots.tolist()
    counts = None if accepted is None else accepted.tolist()
    out.zero_()
    for sequence, (_, start, end) in enumerate(sequences_of(out, tokens.cu_seqlens)):
        slots = table[start:end] if pool.slots.dim() == 1 else table[sequence]
        last = 0 if counts is None else counts[sequence] - 1
        if not (0 <= last < len(slots) and pool.holds(slots[last])):
            continue
        state = pool.states[slots[last]].float()
        for step, t in enumerate(range(start, end)):
            state, _, out[0, t] = delta_rule(state, q[t], k[t], v[t], decay[t], beta[t])
            if step < len(slots) and pool.holds(slots[step]):
                pool.states[slots[step]] = state


def _chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """One chunk, [HV, C, *], from a state [HV, K, V]. Returns its output and the state after it.

    With more than one token, no log decay may be positive.
    """
    total = g.clamp(min=_STEEPEST_LOG_DECAY).cumsum(1)
    # Entry [i, j] is key j, decayed until token i. Only j <= i is used.
    keys = (total[:, :, None] - total[:, None]).clamp_(max=0).exp_().mul_(k[:, None])
    qk, kk = (keys @ torch.stack((q, k), -1)).unbind(-1)
    decay = total.exp()
    error = v - (k * decay) @ state
    u = torch.linalg.solve_triangular(beta * kk.tril(-1), beta * error, upper=False, unitriangular=True)
    return (q * decay) @ state + qk.tril() @ u, decay[:, -1, :, None] * state + keys[:, -1].mT @ u


def chunk_kda_fwd(tokens: Tokens, pool: StatePool, has_initial_state: Tensor | None, out: Tensor) -> None:
    if tokens.conv:  # AscendC was to fuse it, and did not get as far as its launch.
        tokens = convolved(tokens, tokens.conv, pool, has_initial_state)
    inputs = [x.transpose(1, 2) for x in _activate(tokens)]
    out.zero_()
    for row, start, end, slot, resumes, offset, copy in prefills(
        out, tokens.cu_seqlens, pool, has_initial_state
    ):
        state = pool.states[slot].mT.float()
        if not resumes:
            state = torch.zeros_like(state)
        # Where the state grows, a chunk's terms are far larger than their sum. So it goes token by token.
        grows = tokens.gate.form == GateForm.GIVEN and (tokens.gate.x[row, start:end] > 0).any()
        size = 1 if grows else _CHUNK
        for first in range(start, end, size):
            chunk = slice(first, min(first + size, end))
            o, state = _chunk(state, *(x[row, :, chunk] for x in inputs))
            o = o.transpose(0, 1)
            if norm := tokens.norm:
                o = normalised(o, Norm(norm.weight, norm.epsilon)) * norm.gate[row, chunk].float().sigmoid()
            out[row, chunk] = o
            if chunk.stop - start == offset and (offset % 64 == 0 or chunk.stop == end) and pool.holds(copy):
                pool.states[copy] = state.mT
        pool.states[slot] = state.mT


def kda_gate_cumsum(gate: Gate, cu_seqlens: Tensor | None, chunk_size: int, out: Tensor) -> None:
    log2_decay = log_decay(gate) / math.log(2)
    out.zero_()
    for row, start, end in sequences_of(out, cu_seqlens):
        for first in range(start, end, chunk_size):
            chunk = slice(first, min(first + chunk_size, end))
            out[row, chunk] = log2_decay[row, chunk].cumsum(0)


def convolve(inputs: Tensor, weight: Tensor) -> Tensor:
    """SiLU of the convolution of `inputs`, [W - 1 + T, C], which starts with the conv state."""
    tokens = len(inputs) - len(weight) + 1
    y = inputs[:tokens] * weight[0]
    for tap in range(1, len(weight)):
        y.addcmul_(inputs[tap : tap + tokens], weight[tap])
    return F.silu(y)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    cu_seqlens: Tensor,
    pool: StatePool,
    has_initial_state: Tensor | None,
    out: Tensor,
) -> None:
    reach = len(weight) - 1
    conv_pool = pool.states[:, :reach]
    out.zero_()
    for _, start, end, slot, resumes, offset, copy in prefills(x[None], cu_seqlens, pool, has_initial_state):
        conv_state = conv_pool[slot] if resumes else torch.zeros_like(conv_pool[slot])
        inputs = torch.cat([conv_state.float(), x[start:end].float()])
        out[start:end] = convolve(inputs, weight)
        conv_pool[slot] = inputs[-reach:]
        if 0 < offset <= end - start and pool.holds(copy):
            conv_pool[copy] = inputs[offset : offset + reach]


@layer_by_layer
def kda_decode(step: DecodeStep, pool: StatePool, out: Tensor) -> None:
    assert pool.slots is not None
    records, reach, dim = step.records, len(step.conv_weight) - 1, out.shape[-1]
    least = 1 if records is None else 0
    table = pool.slots.reshape(len(pool.slots), -1).tolist()
    counts = [least] * len(table) if step.accepted is None else step.accepted.tolist()
    decay, beta = log_decay(step.gate)[0].exp(), step.beta.float().sigmoid()[..., None]
    gates = step.norm_weight * step.output_gate.float().sigmoid()
    out.zero_()
    for (_, start, end), slots, accepted in zip(
        sequences_of(out[None], step.cu_seqlens), table, counts, strict=True
    ):
        if not least <= accepted <= step.steps or end - start > step.steps:
            continue
        home, last = slots[0], max(accepted - 1, 0)
        source = slots[last] if records is None else home
        folded = 0 if records is None else accepted
        if not (pool.holds(home) and pool.holds(source) and (start < end or folded)):
            continue
        if records is not None and not 0 <= slots[-1] < len(records):
            continue

        inputs = torch.cat([step.conv_pool[home, last : last + reach].float(), step.qkv[start:end].float()])
        kept = inputs[min(end - start, 1) :]
        step.conv_pool[home, : len(kept)] = kept
        state = pool.states[source].float()
        if records is not None and folded:
            for key, update, factor in records[slots[-1], :, :, :folded].permute(2, 1, 0, 3):
                state = torch.addcmul(state * factor[:, None], update[..., None], key[:, None])
            pool.states[home] = state

        tokens = convolve(inputs, step.conv_weight).unflatten(1, (3, -1, dim))
        for index, (t, token) in enumerate(zip(range(start, end), tokens, strict=True)):
            q, k = l2_norm(token[:2])
            state, u, o = delta_rule(state, q * dim**-0.5, k, token[2], decay[t], beta[t])
            out[t] = normalised(o, Norm(None, step.epsilon)) * gates[t]
            if records is not None:
                records[slots[-1], :, :, index] = torch.stack((k, u, decay[t]), dim=1)
            elif pool.holds(slots[index]):
                pool.states[slots[index]] = state


def kda_sublayer(x: Tensor, w: Projections, step: DecodeStep, pool: StatePool, y: Tensor) -> None:
    def project(inputs: Tensor, weight: Tensor) -> Tensor:
        return (inputs.float() @ weight.float().T).to(x.dtype)

    if w.qkv_scales is None:
        qkv = project(x, w.qkv)
    else:
        qkv = dynamic_int8_matmul(x, w.qkv, w.qkv_scales).to(x.dtype)
    gate, output_gate = (
        each.view(step.output_gate.shape) for each in (project(project(x, w.f_a), w.f_b), project(x, w.g))
    )
    decay = replace(step.gate, x=gate[None])
    attended = torch.empty_like(output_gate)
    kda_decode(
        replace(step, qkv=qkv, gate=decay, beta=project(x, w.b), output_gate=output_gate), pool, attended
    )
    y.copy_(project(attended.flatten(1), w.o))


def kda_layout_swap12(x: Tensor, out: Tensor) -> None:
    out.copy_(x.transpose(1, 2))
