"""KDA token by token, for decoding and for verifying drafts."""

from collections.abc import Sequence

from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch
from vllm_ascend_k3.ops.kda import checks as kda_checks
from vllm_ascend_k3.ops.kda.operands import StatePool, Tokens
from vllm_ascend_k3.ops.library import has_values, operator


@operator(backends=("ascendc", "triton"), mutates=("initial_state",))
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
    scale: float = 128**-0.5,
    use_qk_l2norm_in_kernel: bool = True,
    use_gate_in_kernel: bool = True,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = True,
    lower_bound: float = -5.0,
    null_slot: int = -1,
    state_v_first: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """KDA's recurrence token by token, for decoding and for verifying drafts.

    A sequence starts from the slot of its last accepted token, and the state after each token goes to that
    token's slot. The first five tensors may have a batch axis in front, which the offsets run through.

    Args:
        query: bfloat16, float16 or float32 [T, H, K].
        key: [T, H, K], in the dtype of `query`.
        value: [T, HV, V], in the dtype of `query`. HV is a multiple of H.
        gate: bfloat16, float16 or float32 [T, HV, K]: the log decay, or with `use_gate_in_kernel` its input.
        beta: bfloat16, float16 or float32 [T, HV].
        initial_state: float32 or bfloat16 [slots, HV, V, K], the pool of states. Updated in place.
        cu_seqlens: int32 or int64 [N + 1], where each sequence starts.
        ssm_state_indices: int32 or int64 [T] or [N, steps], each token's slot. One that is negative, outside
            the pool or `null_slot` is never touched, and a sequence that starts from it gives zeros.
        A_log: float32 [HV], the log of each head's rate. Required with `use_gate_in_kernel`, else None.
        dt_bias: float32 [HV * K] or [HV, K], added to the gate. Only with `use_gate_in_kernel`.
        num_accepted_tokens: int32 or int64 [N], how many tokens of the call before were kept. None means 1.
        scale: The factor on the queries.
        use_qk_l2norm_in_kernel: Whether `query` and `key` are L2-normalised first.
        use_gate_in_kernel: Whether the log decay is computed from `gate`, `A_log` and `dt_bias`.
        use_beta_sigmoid_in_kernel: Whether `beta` goes through a sigmoid first.
        allow_neg_eigval: Whether that sigmoid is doubled.
        safe_gate: With `use_gate_in_kernel`, True selects the bounded gate, and False softplus.
        lower_bound: The bounded gate's lowest log decay, in [-5, 0).
        null_slot: A slot that is never read or written.
        state_v_first: Must be true. A state from `npu_chunk_kda_fwd` takes the same value there.
        out: A contiguous buffer for the output, in its shape and dtype. It may overlap no other argument.

    Returns:
        The output, in the shape and dtype of `value`.
    """
    device = query.device
    inputs = (query, key, value, gate, beta)
    layout = "BSND" if query.dim() == 4 else "TND"
    heads, v_dim, k_dim = kda_checks.token_inputs(("query", "key", "value", "gate", "beta"), inputs, layout)
    if not state_v_first:
        accepted = "True: this pool holds [V, K] states, which npu_chunk_kda_fwd gives with True too"
        raise checks.invalid("state_v_first", False, accepted)
    kda_checks.state_pool("initial_state", initial_state, device, heads, v_dim, k_dim)
    checks.finite("scale", scale)
    sequences = kda_checks.sequence_count(cu_seqlens, 1, device)
    q, k, v, g, beta = _one_row(inputs, layout)
    _check_slots(ssm_state_indices, q, sequences)
    if num_accepted_tokens is not None:
        checks.tensor("num_accepted_tokens", num_accepted_tokens, checks.INDICES, device, (sequences,))
    # safe_gate is True by default, so that alone does not ask for a gate.
    decay = kda_checks.gate(
        g, A_log, dt_bias, use_gate_in_kernel, safe_gate and use_gate_in_kernel, lower_bound
    )
    if not use_beta_sigmoid_in_kernel:
        reason = "without use_beta_sigmoid_in_kernel=True, whose sigmoid it doubles"
        checks.unused("allow_neg_eigval", allow_neg_eigval, False, reason)

    out = checks.output(out, value, value.shape)
    if has_values(out):
        beta_scale = 2.0 if allow_neg_eigval else 1.0
        tokens = Tokens(
            q, k, v, decay, beta, scale, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, beta_scale,
            cu_seqlens,
        )  # fmt: skip
        pool = StatePool(initial_state, ssm_state_indices, null_slot)
        spec = {"dtype": q.dtype, "k_dim": k_dim, "v_dim": v_dim}
        dispatch.launch("recurrent_kda", device, spec, tokens, pool, num_accepted_tokens, out.view(v.shape))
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
        raise checks.invalid("ssm_state_indices", f"shape {list(slots.shape)}", accepted)
