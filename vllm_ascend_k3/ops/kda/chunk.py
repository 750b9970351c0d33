"""KDA chunk by chunk, for prefill."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch, policy
from vllm_ascend_k3.ops.kda import checks as kda_checks
from vllm_ascend_k3.ops.kda import chunk_conv
from vllm_ascend_k3.ops.kda.operands import GatedNorm, GateForm, StatePool, Tokens
from vllm_ascend_k3.ops.library import has_values, operator

_CHUNK_SIZES = (64, 128)
# Above beta |k|^2 = 2 a token enlarges the state. The rest is room for a unit key's rounding to bfloat16.
_STRONGEST_WRITE = 2.02
# The kernels multiply scaled queries by decays down to e^-80, and smaller ones would underflow.
_SMALLEST_SCALE = 1e-12


def _convert_lists(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float, chunk_size: int,
    layout: str = "BSND", *, cu_seqlens: Any = None, chunk_indices: Any = None, **_: Any,
) -> dict:  # fmt: skip
    if chunk_indices is None and (cu_seqlens is None or isinstance(cu_seqlens, Tensor)):
        return {}
    offsets = kda_checks.offsets_on_device(cu_seqlens, "q", q, layout)
    _check_chunk_indices(chunk_indices, cu_seqlens, chunk_size)
    return {"cu_seqlens": offsets, "chunk_indices": None}


@operator(backends=("ascendc", "triton"), mutates=("state_pool", "conv_pool"), convert=_convert_lists)
def npu_chunk_kda_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float,
    chunk_size: int,
    layout: str = "BSND",
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    cu_seqlens: Sequence[int] | Tensor | None = None,
    chunk_indices: Sequence[int] | None = None,
    safe_gate: bool | None = None,
    lower_bound: float | None = None,
    use_gate_in_kernel: bool | None = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    disable_recompute: bool | None = False,
    return_intermediate_states: bool | None = False,
    state_v_first: bool | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    null_slot: int = -1,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    output_gate: Tensor | None = None,
    norm_weight: Tensor | None = None,
    epsilon: float = 1e-5,
    conv_weight: Tensor | None = None,
    conv_pool: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """KDA's recurrence for prefill, a chunk of tokens at a time.

    Shapes are given for the layout BSND. States come either from `initial_state` or from `state_pool`.

    In bfloat16, a log decay above 0 or a `beta * |k|^2` outside [0, 2] gives NaN for the rest of that head's
    sequence, unless the `torch` backend is chosen.

    Args:
        q: bfloat16, float16 or float32 [B, T, H, K].
        k: [B, T, H, K], in the dtype of `q`.
        v: [B, T, HV, V], in the dtype of `q`. HV is a multiple of H.
        g: bfloat16, float16 or float32 [B, T, HV, K]: the log decay, or with `use_gate_in_kernel` its input.
        beta: bfloat16, float16 or float32 [B, T, HV].
        scale: The factor on the queries: 0, or at least 1e-12 in magnitude.
        chunk_size: 64 or 128. Both give the same result.
        layout: The axes of those five tensors: "BSND", "BNSD", "TND" or "NTD".
        initial_state: float32 or bfloat16 [N, HV, V, K] or [N, HV, K, V], as `state_v_first` says. It is left
            unchanged.
        output_final_state: Whether to return the final states.
        cu_seqlens: A list, or int32 or int64 [N + 1], where each sequence starts. B must then be 1. Without
            it, each batch row is a sequence. `torch.ops` takes only a tensor.
        chunk_indices: None, or beside a list of `cu_seqlens` the flat list of all (sequence, chunk) pairs.
        safe_gate: With `use_gate_in_kernel`, True selects the bounded gate, and otherwise it is softplus.
        lower_bound: The bounded gate's lowest log decay, in [-5, 0). None means -5.
        use_gate_in_kernel: Whether the log decay is computed from `g`, `A_log` and `dt_bias`.
        A_log: float32 [HV], the log of each head's rate. Required with `use_gate_in_kernel`, else None.
        dt_bias: float32 [HV * K] or [HV, K], added to the gate. Only with `use_gate_in_kernel`.
        disable_recompute: Must be false, since nothing is kept for training.
        return_intermediate_states: Must be false too.
        state_v_first: Required with `initial_state` or `output_final_state`. True means [N, HV, V, K], as in
            a pool and in the decode operators, and False means [N, HV, K, V].
        use_qk_l2norm_in_kernel: Whether `q` and `k` are L2-normalised first.
        use_beta_sigmoid_in_kernel: Whether `beta` goes through a sigmoid first.
        state_pool: float32 or bfloat16 [slots, HV, V, K]. Updated in place.
        state_indices: int32 or int64 [N], each sequence's slot. A sequence whose slot is negative, outside
            the pool or `null_slot` gives zeros.
        has_initial_state: bool [N]. Where it is false, the sequence starts from zeros. None means all true.
        null_slot: A slot of the pool that is never read or written.
        checkpoint_offsets: int32 or int64 [N]. Where it is the sequence's length, or a positive multiple of
            64 below it, the state after so many tokens is stored too.
        checkpoint_indices: int32 or int64 [N], the slots for those states.
        output_gate: In the shape and dtype of the output `o`, which then becomes
            `RMSNorm(o) * norm_weight * sigmoid(output_gate)`, as in `npu_kda_decode`.
        norm_weight: float32 [V]. Required with `output_gate`, else None.
        epsilon: That of the RMSNorm.
        conv_weight: float32 [W, 2 * H * K + HV * V]. `q`, `k` and `v` then pass through `npu_causal_conv1d`
            first, with their channels in that order. It needs `conv_pool`, `state_pool` and `cu_seqlens`.
        conv_pool: bfloat16, float16 or float32 [slots, W - 1 or more, 2 * H * K + HV * V], as in
            `npu_causal_conv1d`, with the slots of `state_pool`. Updated in place.
        out: A contiguous buffer for the output, in its shape and dtype. It may overlap no other argument.

    Returns:
        The output, [B, T, HV, V] or [T, HV, V] in the dtype of `v`, which is token-major in every layout.
        Then the float32 final states, or None. `torch.ops` gives an empty tensor for None.
    """
    if disable_recompute or return_intermediate_states:
        name = "disable_recompute" if disable_recompute else "return_intermediate_states"
        raise checks.invalid(name, True, "False: this operator keeps no intermediates for training")
    assert cu_seqlens is None or isinstance(cu_seqlens, Tensor)  # A list is converted by now.
    _check_chunk_indices(chunk_indices, cu_seqlens, chunk_size)
    device = q.device
    inputs = (q, k, v, g, beta)
    heads, v_dim, k_dim = kda_checks.token_inputs(("q", "k", "v", "g", "beta"), inputs, layout)
    _check_chunk_size(chunk_size)
    checks.finite("scale", scale)
    if 0 < abs(scale) < _SMALLEST_SCALE:
        raise checks.invalid("scale", scale, f"0 or a magnitude from {_SMALLEST_SCALE:g}")
    q, k, v, g, beta = (kda_checks.as_bsnd(x, layout) for x in inputs)
    sequences = kda_checks.sequence_count(cu_seqlens, q.shape[0], device)
    if lower_bound is not None and safe_gate is None:
        raise checks.invalid("lower_bound", lower_bound, "None without use_gate_in_kernel and safe_gate")
    decay = kda_checks.gate(g, A_log, dt_bias, bool(use_gate_in_kernel), bool(safe_gate), lower_bound)

    per_sequence = (has_initial_state, checkpoint_offsets, checkpoint_indices)
    if state_pool is None:
        checks.absent(
            "without state_pool",
            state_indices=state_indices,
            has_initial_state=has_initial_state,
            checkpoint_offsets=checkpoint_offsets,
            checkpoint_indices=checkpoint_indices,
        )
        checks.unused("null_slot", null_slot, -1, "without state_pool")
        # With K = V no shape shows a transposed state, and callers expect either default.
        if state_v_first is None and (initial_state is not None or output_final_state):
            raise checks.invalid(
                "state_v_first",
                None,
                "True or False with initial_state or output_final_state. Pass True for [N, HV, V, K], which"
                " npu_recurrent_kda, npu_kda_decode and state_pool take. Pass False for [N, HV, K, V], which"
                " is vllm-ascend's default, and here only fits another npu_chunk_kda_fwd with False",
            )
        pool = _private_pool(initial_state, bool(state_v_first), (sequences, heads, v_dim, k_dim), device)
    else:
        checks.absent("with state_pool, which holds the states", initial_state=initial_state)
        reason = "with state_pool, which takes the states"
        checks.unused("output_final_state", bool(output_final_state), False, reason)
        if state_v_first is False:
            raise checks.invalid(
                "state_v_first", False, "True or None with state_pool, whose states are [V, K]"
            )
        if state_indices is None:
            raise checks.invalid("state_indices", None, f"{sequences} slots with state_pool")
        kda_checks.state_pool("state_pool", state_pool, device, heads, v_dim, k_dim)
        pool = kda_checks.prefill_pool(state_pool, sequences, state_indices, *per_sequence, null_slot)

    out = checks.output(out, v, v.shape[1:] if len(layout) == 3 else v.shape)
    norm = _gated_norm(output_gate, norm_weight, epsilon, out)
    conv = chunk_conv.checked(conv_weight, conv_pool, (q, k, v), state_pool, cu_seqlens)
    if has_values(out):
        tokens = Tokens(
            q, k, v, decay, beta, scale, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, 1.0, cu_seqlens,
            norm,
        )  # fmt: skip
        # With checkpoints Triton compiles another kernel, which may fail where the plain one does not.
        spec = {"dtype": q.dtype, "k_dim": k_dim, "v_dim": v_dim, "checkpoints": pool.checkpoints is not None}
        spec["norm"] = norm is not None
        # The three fused activations together keep the state from growing.
        is_safe = use_gate_in_kernel and use_qk_l2norm_in_kernel and use_beta_sigmoid_in_kernel
        if conv:
            tokens = chunk_conv.prepared(tokens, conv, pool, has_initial_state, spec, may_fuse=bool(is_safe))
        if tokens.conv:
            spec["conv"] = True
        may_go_wrong = not is_safe and q.dtype == torch.bfloat16
        if may_go_wrong and policy.ranking("chunk_kda_fwd", device.type).backends[0] != "torch":
            _mark_growth_with_nan(tokens)
        dispatch.launch("chunk_kda_fwd", device, spec, tokens, pool, has_initial_state, out.view(v.shape))
    if not output_final_state:
        return out, None
    return out, pool.states if state_v_first else pool.states.mT.contiguous()


def _gated_norm(gate: Tensor | None, weight: Tensor | None, epsilon: float, out: Tensor) -> GatedNorm | None:
    if gate is None:
        checks.absent("without output_gate", norm_weight=weight)
        checks.unused("epsilon", epsilon, 1e-5, "without output_gate, which turns the norm on")
        return None
    checks.tensor("output_gate", gate, (out.dtype,), out.device, out.shape)
    if weight is None:
        raise checks.invalid("norm_weight", None, f"float32 [{out.shape[-1]}] with output_gate")
    kda_checks.norm(weight, epsilon, out.device, out.shape[-1])
    return GatedNorm(gate if gate.dim() == 4 else gate[None], weight, epsilon)


def _mark_growth_with_nan(tokens: Tokens) -> None:
    """A token that enlarges the state enlarges the errors of the kernels' 16-bit products too, without bound.

    Only the device can tell, so such a token gets a NaN.
    """
    gate = tokens.gate
    if gate.form == GateForm.GIVEN:
        gate.x = gate.x.masked_fill(gate.x > 0, torch.nan)
    if tokens.l2_norm and tokens.beta_sigmoid:
        return
    write = tokens.beta.sigmoid() if tokens.beta_sigmoid else tokens.beta
    if not tokens.l2_norm:
        lengths = torch.linalg.vector_norm(tokens.k, dim=-1, keepdim=True, dtype=torch.float32)
        write = (write.unflatten(2, (lengths.shape[2], -1)) * lengths.square()).flatten(2)
    tokens.beta = tokens.beta.masked_fill(write != write.clamp(0, _STRONGEST_WRITE), torch.nan)


def _check_chunk_size(chunk_size: int) -> None:
    if chunk_size not in _CHUNK_SIZES:
        raise checks.invalid("chunk_size", chunk_size, "64 or 128")


def _private_pool(
    initial_state: Tensor | None, v_first: bool, shape: tuple[int, int, int, int], device: torch.device
) -> StatePool:
    """Backends know only pools, so a caller's separate states become a pool with a slot per sequence."""
    states = torch.empty(shape, dtype=torch.float32, device=device)
    if initial_state is None:
        return StatePool(states.zero_(), None)
    as_given = states if v_first else states.mT
    checks.tensor("initial_state", initial_state, checks.STATE_DTYPES, device, as_given.shape)
    as_given.copy_(initial_state)
    return StatePool(states, None)


def _check_chunk_indices(
    chunk_indices: Sequence[int] | Tensor | None, cu_seqlens: Sequence[int] | Tensor | None, chunk_size: int
) -> None:
    """The kernels enumerate the chunks themselves, so a list that asks for other chunks is an error."""
    if chunk_indices is None:
        return
    _check_chunk_size(chunk_size)
    if cu_seqlens is None or isinstance(cu_seqlens, Tensor) or isinstance(chunk_indices, Tensor):
        accepted = "None, unless it and cu_seqlens are lists. The kernels find the chunks themselves"
        raise checks.invalid("chunk_indices", "a value", accepted)
    pairs = [
        index
        for sequence, (start, end) in enumerate(pairwise(cu_seqlens))
        for chunk in range(-((start - end) // chunk_size))
        for index in (sequence, chunk)
    ]
    if list(chunk_indices) != pairs:
        raise checks.invalid("chunk_indices", list(chunk_indices), "every (sequence, chunk) pair in order")
