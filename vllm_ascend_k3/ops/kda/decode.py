"""A KDA layer's decode step, from its projections to its gated norm."""

from typing import Any

from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch
from vllm_ascend_k3.ops.kda import checks as kda_checks
from vllm_ascend_k3.ops.kda.operands import DecodeStep, StatePool
from vllm_ascend_k3.ops.library import has_values, operator


@operator(backends=("ascendc", "triton"), mutates=("conv_pool", "state_pool", "record_pool"))
def npu_kda_decode(
    qkv: Tensor,
    gate: Tensor,
    beta: Tensor,
    output_gate: Tensor,
    conv_weight: Tensor,
    norm_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    conv_pool: Tensor,
    state_pool: Tensor,
    cu_seqlens: Tensor,
    state_indices: Tensor,
    *,
    num_accepted_tokens: Tensor | None = None,
    record_pool: Tensor | None = None,
    lower_bound: float | None = -5.0,
    epsilon: float = 1e-5,
    null_slot: int = -1,
    out: Tensor | None = None,
) -> Tensor:
    """One decode step of a KDA layer: convolution, SiLU, gate, recurrence and gated RMSNorm.

    A sequence has up to `steps` tokens, which is 1 without drafts.

    Args:
        qkv: bfloat16, float16 or float32 [T, 3 * H * D], before the convolution.
        gate: [T, H, D] in the dtype of `qkv`, the input of the log decay.
        beta: [T, H] in the dtype of `qkv`, before its sigmoid.
        output_gate: [T, H, D] in the dtype of `qkv`, before its sigmoid.
        conv_weight: float32 [W, 3 * H * D], with the oldest tap first.
        norm_weight: float32 [D].
        A_log: float32 [H], the log of each head's rate.
        dt_bias: float32 [H * D] or [H, D], added to the gate.
        conv_pool: bfloat16, float16 or float32 [slots, W - 2 + steps or more, 3 * H * D]. Updated in place.
        state_pool: float32 or bfloat16 [slots, H, D, D], as [V, K]. Updated in place.
        cu_seqlens: int32 or int64 [N + 1], where each sequence starts.
        state_indices: int32 or int64. [N] gives each sequence one slot, and [N, steps] one for each token.
            With `record_pool` it is [N], or [N, 2] with the slot of `record_pool` in the second column.
        num_accepted_tokens: int32 or int64 [N], how many tokens of the call before were kept. It is 0 where a
            slot has no records.
        record_pool: float32 [slots, H, 3, steps, D], for the replay form. The tokens leave records here, and
            the next call folds the accepted ones into the sequence's one state. Updated in place.
        lower_bound: The bounded gate's lowest log decay, in [-5, 0). None selects the softplus gate.
        epsilon: That of the RMSNorm.
        null_slot: A slot that is never read or written.
        out: A contiguous buffer for the result, in its shape and dtype. It may overlap no other argument.

    Returns:
        [T, H, D], in the dtype of `qkv`.
    """
    step, pool, spec = checked_step(
        qkv, gate, beta, output_gate, conv_weight, norm_weight, A_log, dt_bias, conv_pool, state_pool,
        cu_seqlens, state_indices, num_accepted_tokens, record_pool, lower_bound, epsilon, null_slot,
    )  # fmt: skip
    out = checks.output(out, gate, gate.shape)
    if has_values(out):
        dispatch.launch("kda_decode", gate.device, spec, step, pool, out)
    return out


def checked_step(
    qkv: Tensor, gate: Tensor, beta: Tensor, output_gate: Tensor, conv_weight: Tensor, norm_weight: Tensor,
    A_log: Tensor, dt_bias: Tensor, conv_pool: Tensor, state_pool: Tensor, cu_seqlens: Tensor,
    state_indices: Tensor, num_accepted_tokens: Tensor | None, record_pool: Tensor | None,
    lower_bound: float | None, epsilon: float, null_slot: int,
) -> tuple[DecodeStep, StatePool, dict[str, Any]]:  # fmt: skip
    """The arguments of `npu_kda_decode` as its backends take them, and the spec for their limits."""
    device, dtype = gate.device, (gate.dtype,)
    kda_checks.layout_of("gate", gate, "TND")
    tokens, heads, dim = gate.shape
    checks.tensor("gate", gate, checks.FLOATS, device)
    checks.tensor("qkv", qkv, dtype, device, (tokens, 3 * heads * dim))
    checks.tensor("beta", beta, dtype, device, (tokens, heads))
    checks.tensor("output_gate", output_gate, dtype, device, gate.shape)
    kda_checks.norm(norm_weight, epsilon, device, dim)
    decay = kda_checks.gate(gate[None], A_log, dt_bias, True, lower_bound is not None, lower_bound)

    sequences = kda_checks.sequence_count(cu_seqlens, 1, device)
    kda_checks.state_pool("state_pool", state_pool, device, heads, dim, dim)
    steps = _steps(state_indices, record_pool, state_pool, sequences)
    conv = kda_checks.convolution(("qkv", "conv_weight"), qkv, conv_weight, conv_pool, steps)
    if len(conv_pool) != len(state_pool):
        raise checks.invalid("conv_pool", f"{len(conv_pool)} slots", f"the {len(state_pool)} of state_pool")
    if num_accepted_tokens is not None:
        checks.tensor("num_accepted_tokens", num_accepted_tokens, checks.INDICES, device, (sequences,))
    if record_pool is not None and tokens == 0:
        raise checks.invalid("qkv", "no rows", "one or more with record_pool, if only of padding")

    step = DecodeStep(
        qkv, decay, beta, output_gate, conv_weight, norm_weight, epsilon, cu_seqlens, num_accepted_tokens,
        steps, conv_pool, record_pool,
    )  # fmt: skip
    return step, StatePool(state_pool, state_indices, null_slot), {"head_dim": dim, "steps": steps, **conv}


def _steps(slots: Tensor, records: Tensor | None, states: Tensor, sequences: int) -> int:
    """The most tokens that a sequence has room for."""
    columns = 2 if records is not None else max(slots.shape[1], 1) if slots.dim() == 2 else 1
    checks.tensor("state_indices", slots, checks.INDICES, states.device, (sequences,), (sequences, columns))
    if records is None:
        return columns
    steps = max(records.shape[3], 1) if records.dim() == 5 else 1
    count = max(len(records), 1) if slots.dim() == 2 and records.dim() else len(states)
    heads, dim = states.shape[1:3]
    checks.tensor("record_pool", records, checks.FLOAT32, states.device, (count, heads, 3, steps, dim))
    if not records[0, 0, 0].is_contiguous():
        raise checks.invalid("record_pool", f"strides {list(records.stride())}", "its last two axes dense")
    checks.no_overlap("record_pool", records)
    return steps
