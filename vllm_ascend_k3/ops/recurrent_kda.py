"""KDA token by token, for decoding and for verifying drafts."""

from collections.abc import Sequence

from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch, library
from vllm_ascend_k3.ops.operands import KdaNeeds, StatePool, Tokens

_SCALE = 128**-0.5


def _body(
    run: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gate: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    ssm_state_indices: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    num_accepted_tokens: Tensor | None = None,
    scale: float = _SCALE,
    use_qk_l2norm_in_kernel: bool = True,
    use_gate_in_kernel: bool = True,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = True,
    lower_bound: float = -5.0,
    null_slot: int = -1,
    state_v_first: bool = True,
) -> Tensor:
    device = query.device
    inputs = (query, key, value, gate, beta)
    layout = "BSND" if query.dim() == 4 else "TND"
    heads, v_dim, k_dim = checks.kda_inputs(("query", "key", "value", "gate", "beta"), inputs, layout)
    if not state_v_first:
        accepted = "True: this pool holds [V, K] states, which npu_chunk_kda_fwd gives with True too"
        raise checks.refuse("state_v_first", False, accepted)
    checks.state_pool("initial_state", initial_state, device, heads, v_dim, k_dim)
    checks.finite("scale", scale)
    sequences = checks.sequence_count(cu_seqlens, 1, device)
    q, k, v, g, beta = _one_row(inputs, layout)
    _check_slots(ssm_state_indices, q, sequences)
    if num_accepted_tokens is not None:
        checks.tensor("num_accepted_tokens", num_accepted_tokens, checks.INDICES, device, (sequences,))
    # safe_gate is True by default, so that alone does not ask for a gate.
    decay = checks.gate(g, A_log, dt_bias, use_gate_in_kernel, safe_gate and use_gate_in_kernel, lower_bound)
    if not use_beta_sigmoid_in_kernel:
        reason = "without use_beta_sigmoid_in_kernel=True, whose sigmoid it doubles"
        checks.unused("allow_neg_eigval", allow_neg_eigval, False, reason)

    out = value.new_empty(value.shape)
    if run and out.numel():
        beta_scale = 2.0 if allow_neg_eigval else 1.0
        tokens = Tokens(
            q, k, v, decay, beta, scale, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, beta_scale,
            cu_seqlens,
        )  # fmt: skip
        pool = StatePool(initial_state, ssm_state_indices, null_slot)
        needs = KdaNeeds(q.dtype, k_dim, v_dim)
        dispatch.launch("recurrent_kda", device, needs, tokens, pool, num_accepted_tokens, out.view(v.shape))
    return out


def _one_row(inputs: tuple[Tensor, ...], layout: str) -> Sequence[Tensor]:
    """The offsets run through all batch rows, as if they were one."""
    if layout == "TND":
        return [x.unsqueeze(0) for x in inputs]
    return inputs if inputs[0].shape[0] == 1 else [x.flatten(0, 1).unsqueeze(0) for x in inputs]


def _check_slots(slots: Tensor, q: Tensor, sequences: int) -> None:
    checks.tensor("ssm_state_indices", slots, checks.INDICES, q.device)
    per_token = slots.dim() == 1 and slots.shape[0] >= q.shape[1]
    per_sequence = slots.dim() == 2 and slots.shape[0] == sequences and slots.shape[1] > 0
    if not (per_token or per_sequence):
        accepted = f"[{q.shape[1]}], a slot per token, or [{sequences}, steps], a row per sequence"
        raise checks.refuse("ssm_state_indices", f"shape {list(slots.shape)}", accepted)


_operator = library.define(
    "npu_recurrent_kda(Tensor query, Tensor key, Tensor value, Tensor gate, Tensor beta,"
    " Tensor(a!) initial_state, Tensor cu_seqlens, Tensor ssm_state_indices, Tensor? A_log, Tensor? dt_bias,"
    f" Tensor? num_accepted_tokens=None, float scale={_SCALE}, bool use_qk_l2norm_in_kernel=True,"
    " bool use_gate_in_kernel=True, bool use_beta_sigmoid_in_kernel=False, bool allow_neg_eigval=False,"
    " bool safe_gate=True, float lower_bound=-5.0, int null_slot=-1, bool state_v_first=True) -> Tensor",
    _body,
)


def npu_recurrent_kda(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gate: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    ssm_state_indices: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    *,
    num_accepted_tokens: Tensor | None = None,
    scale: float = _SCALE,
    use_qk_l2norm_in_kernel: bool = True,
    use_gate_in_kernel: bool = True,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = True,
    lower_bound: float = -5.0,
    null_slot: int = -1,
    state_v_first: bool = True,
) -> Tensor:
    """Advances packed sequences through the pool `initial_state`, [slots, HV, V, K], in place.

    A sequence starts from the slot of its last accepted token (by default its first slot), and the state
    after each token goes to that token's slot. A slot that is negative, outside the pool or `null_slot` is
    never touched, and a sequence that starts from one gives zeros. Returns the output, shaped like `value`.

    A state from `npu_chunk_kda_fwd` needs `state_v_first=True` there. Here no other value is accepted.
    """
    return _operator(
        query, key, value, gate, beta, initial_state, cu_seqlens, ssm_state_indices, A_log, dt_bias,
        num_accepted_tokens, scale, use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel,
        allow_neg_eigval, safe_gate, lower_bound, null_slot, state_v_first,
    )  # fmt: skip
