"""A KDA layer's decode step, from its projections to its gated norm."""

from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch, library
from vllm_ascend_k3.ops.operands import DecodeNeeds, DecodeStep, StatePool


def _body(
    run: bool,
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
    num_accepted_tokens: Tensor | None = None,
    record_pool: Tensor | None = None,
    lower_bound: float | None = -5.0,
    epsilon: float = 1e-5,
    null_slot: int = -1,
) -> Tensor:
    device, dtype = gate.device, (gate.dtype,)
    checks.layout_of("gate", gate, "TND")
    tokens, heads, dim = gate.shape
    checks.tensor("gate", gate, checks.FLOATS, device)
    checks.tensor("qkv", qkv, dtype, device, (tokens, 3 * heads * dim))
    checks.tensor("beta", beta, dtype, device, (tokens, heads))
    checks.tensor("output_gate", output_gate, dtype, device, gate.shape)
    checks.tensor("norm_weight", norm_weight, checks.FLOAT32, device, (dim,))
    if not checks.SMALLEST <= epsilon < 1:
        raise checks.refuse("epsilon", epsilon, "a value between 0 and 1, in float32's range")
    decay = checks.gate(gate[None], A_log, dt_bias, True, lower_bound is not None, lower_bound)

    sequences = checks.sequence_count(cu_seqlens, 1, device)
    checks.state_pool("state_pool", state_pool, device, heads, dim, dim)
    steps = _steps(state_indices, record_pool, state_pool, sequences)
    conv = checks.convolution(("qkv", "conv_weight"), qkv, conv_weight, conv_pool, steps)
    if len(conv_pool) != len(state_pool):
        raise checks.refuse("conv_pool", f"{len(conv_pool)} slots", f"the {len(state_pool)} of state_pool")
    if num_accepted_tokens is not None:
        checks.tensor("num_accepted_tokens", num_accepted_tokens, checks.INDICES, device, (sequences,))
    if record_pool is not None and tokens == 0:
        raise checks.refuse("qkv", "no rows", "one or more with record_pool, if only of padding")

    out = gate.new_empty(gate.shape)
    if run and tokens:
        step = DecodeStep(
            qkv, decay, beta, output_gate, conv_weight, norm_weight, epsilon, cu_seqlens, num_accepted_tokens,
            steps, conv_pool, record_pool,
        )  # fmt: skip
        pool = StatePool(state_pool, state_indices, null_slot)
        dispatch.launch("kda_decode", device, DecodeNeeds(conv, dim, steps), step, pool, out)
    return out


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
        raise checks.refuse("record_pool", f"strides {list(records.stride())}", "its last two axes dense")
    checks.no_overlap("record_pool", records)
    return steps


_operator = library.define(
    "npu_kda_decode(Tensor qkv, Tensor gate, Tensor beta, Tensor output_gate, Tensor conv_weight,"
    " Tensor norm_weight, Tensor A_log, Tensor dt_bias, Tensor(a!) conv_pool, Tensor(b!) state_pool,"
    " Tensor cu_seqlens, Tensor state_indices, Tensor? num_accepted_tokens=None,"
    " Tensor(c!)? record_pool=None, float? lower_bound=-5.0, float epsilon=1e-05, int null_slot=-1)"
    " -> Tensor",
    _body,
)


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
) -> Tensor:
    """Convolution, SiLU, gate, recurrence and gated RMSNorm of raw projections. Returns [T, H, D].

    `state_indices` is [N] for plain decoding, or [N, steps] to keep a state per draft token. With
    `record_pool`, [slots, H, 3, steps, D], it is [N]: the tokens leave records there, and the next call folds
    the accepted ones into the slot's one state. As [N, 2], its second column is the slot in `record_pool`,
    which may then have any number. `num_accepted_tokens` counts those of the call before, and is 0 where a
    slot has no records. A `lower_bound` of None selects the softplus gate.
    """
    return _operator(
        qkv, gate, beta, output_gate, conv_weight, norm_weight, A_log, dt_bias, conv_pool, state_pool,
        cu_seqlens, state_indices, num_accepted_tokens, record_pool, lower_bound, epsilon, null_slot,
    )  # fmt: skip
