"""The fused decode step in plain PyTorch."""

import torch
from torch import Tensor

from vllm_ascend_k3.ops.backends.torch.conv import convolve
from vllm_ascend_k3.ops.backends.torch.kda import delta_rule, l2_norm, log_decay
from vllm_ascend_k3.ops.backends.torch.norm import normalised
from vllm_ascend_k3.ops.backends.torch.sequences import sequences_of
from vllm_ascend_k3.ops.operands import DecodeStep, Norm, StatePool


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

        tape = torch.cat([step.histories[home, last : last + reach].float(), step.qkv[start:end].float()])
        kept = tape[min(end - start, 1) :]
        step.histories[home, : len(kept)] = kept
        state = pool.states[source].float()
        if records is not None and folded:
            for key, update, factor in records[slots[-1], :, :, :folded].permute(2, 1, 0, 3):
                state = torch.addcmul(state * factor[:, None], update[..., None], key[:, None])
            pool.states[home] = state

        tokens = convolve(tape, step.conv_weight).unflatten(1, (3, -1, dim))
        for index, (t, token) in enumerate(zip(range(start, end), tokens, strict=True)):
            q, k = l2_norm(token[:2])
            state, u, o = delta_rule(state, q * dim**-0.5, k, token[2], decay[t], beta[t])
            out[t] = normalised(o, Norm(None, step.epsilon)) * gates[t]
            if records is not None:
                records[slots[-1], :, :, index] = torch.stack((k, u, decay[t]), dim=1)
            elif pool.holds(slots[index]):
                pool.states[slots[index]] = state
