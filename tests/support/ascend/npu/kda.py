"""Definitions in torch of fla_npu's operators, token by token, for the options that vllm-ascend's K3 uses."""

from itertools import pairwise

import torch
from torch.nn.functional import silu

from tests.support.ascend.npu.libraries import define


def _sequences(offsets, slots, null_slot=-1):
    for row, ((start, end), slot) in enumerate(zip(pairwise(map(int, offsets)), slots, strict=False)):
        if end > start and slot.flatten()[0] not in (null_slot, -1):
            yield row, slice(start, end), slot


def _convolve(conv_state, x, weight):
    signal = torch.cat([conv_state, x])
    return silu((signal.float().unfold(0, len(weight), 1) * weight.float().T).sum(-1)), signal


@define("fla_npu.ops.ascendc.causal_conv1d_fn")
def convolve_prompts(x, weight, bias, *, conv_states, query_start_loc, cache_indices, null_block_id, **more):
    out, kept = torch.zeros_like(x), len(weight) - 1
    for row, tokens, slot in _sequences(query_start_loc, cache_indices, null_block_id):
        conv_state = conv_states[slot, :kept]
        conv_state = conv_state if more["has_initial_state"][row] else torch.zeros_like(conv_state)
        out[tokens], signal = _convolve(conv_state, x[tokens], weight)
        conv_states[slot, :kept] = signal[-kept:]
    return out


@define("fla_npu.ops.ascendc.causal_conv1d_update")
def convolve_steps(
    x, states, weight, *, conv_state_indices, num_accepted_tokens, query_start_loc, out, **more
):
    for row, tokens, slot in _sequences(query_start_loc, conv_state_indices, more["null_block_id"]):
        first = 0 if num_accepted_tokens is None else int(num_accepted_tokens[row]) - 1
        out[tokens], signal = _convolve(states[slot, first : first + len(weight) - 1], x[tokens], weight)
        states[slot, : len(signal) - 1] = signal[1:]
    return out


def _steps(inputs, tokens, state, options):
    """Yields each token's output and state, [H, V, K]."""
    assert options["safe_gate"] and options["state_v_first"]
    q, k, v, gate, beta = (x[0, tokens].float() for x in inputs)
    if options["use_qk_l2norm_in_kernel"]:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    rate = options["A_log"].exp()[:, None]
    decay = (options["lower_bound"] * (rate * (gate + options["dt_bias"].view_as(gate[0]))).sigmoid()).exp()
    for t in range(len(q)):
        state = state * decay[t, :, None]
        update = beta[t, :, None] * (v[t] - (state @ k[t, :, :, None])[..., 0])
        state = state + update[..., None] * k[t, :, None]
        yield (state @ q[t, :, :, None])[..., 0] * q.shape[-1] ** -0.5, state


@define("fla_npu.ops.ascendc.recurrent_kda")
def recurrent(q, k, v, gate, beta, states, *, cu_seqlens, ssm_state_indices, num_accepted_tokens, **options):
    out = torch.zeros_like(v)
    for row, tokens, slots in _sequences(cu_seqlens, ssm_state_indices):
        slots, first = slots.flatten(), 0 if num_accepted_tokens is None else num_accepted_tokens[row] - 1
        for t, step in enumerate(_steps((q, k, v, gate, beta), tokens, states[slots[first]], options)):
            out[0, tokens.start + t], states[slots[t]] = step
    return out, None


@define("fla_npu.ops.ascendc.chunk_kda_fwd")
def chunked(q, k, v, gate, beta, scale, chunk_size, *, initial_state, cu_seqlens, **options):
    out, states = torch.zeros_like(v), initial_state.clone()
    for row, tokens, _ in _sequences(cu_seqlens, torch.arange(len(states))):
        for t, step in enumerate(_steps((q, k, v, gate, beta), tokens, initial_state[row], options)):
            out[0, tokens.start + t], states[row] = step
    return out, states
