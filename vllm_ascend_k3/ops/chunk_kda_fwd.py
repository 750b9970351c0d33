"""KDA chunk by chunk, for prefill."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch, library, policy
from vllm_ascend_k3.ops.operands import GateForm, KdaNeeds, StatePool, Tokens

_CHUNK_SIZES = (64, 128)
# Above beta |k|^2 = 2 a token enlarges the state. The rest is room for a unit key's rounding to bfloat16.
_STRONGEST_WRITE = 2.02
# The kernels multiply scaled queries by decays down to e^-80, and smaller ones would underflow.
_SMALLEST_SCALE = 1e-12


def _body(
    run: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float,
    chunk_size: int,
    layout: str = "BSND",
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    safe_gate: bool | None = None,
    lower_bound: float | None = None,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    state_v_first: bool | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    null_slot: int = -1,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    device = q.device
    inputs = (q, k, v, g, beta)
    heads, v_dim, k_dim = checks.kda_inputs(("q", "k", "v", "g", "beta"), inputs, layout)
    _check_chunk_size(chunk_size)
    checks.finite("scale", scale)
    if 0 < abs(scale) < _SMALLEST_SCALE:
        raise checks.refuse("scale", scale, f"0 or a magnitude from {_SMALLEST_SCALE:g}")
    q, k, v, g, beta = (checks.as_bsnd(x, layout) for x in inputs)
    sequences = checks.sequence_count(cu_seqlens, q.shape[0], device)
    if lower_bound is not None and safe_gate is None:
        raise checks.refuse("lower_bound", lower_bound, "None without use_gate_in_kernel and safe_gate")
    decay = checks.gate(g, A_log, dt_bias, use_gate_in_kernel, bool(safe_gate), lower_bound)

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
            raise checks.refuse(
                "state_v_first",
                None,
                "True or False with initial_state or output_final_state. Pass True for [N, HV, V, K], which"
                " npu_recurrent_kda, npu_kda_decode and state_pool take. Pass False for [N, HV, K, V], which"
                " is vllm-ascend's default, and here only fits another npu_chunk_kda_fwd with False",
            )
        pool = _private_pool(initial_state, bool(state_v_first), (sequences, heads, v_dim, k_dim), device)
    else:
        checks.absent("with state_pool, which holds the states", initial_state=initial_state)
        checks.unused(
            "output_final_state", output_final_state, False, "with state_pool, which takes the states"
        )
        if state_v_first is False:
            raise checks.refuse(
                "state_v_first", False, "True or None with state_pool, whose states are [V, K]"
            )
        if state_indices is None:
            raise checks.refuse("state_indices", None, f"{sequences} slots with state_pool")
        checks.state_pool("state_pool", state_pool, device, heads, v_dim, k_dim)
        pool = checks.prefill_pool(state_pool, sequences, state_indices, *per_sequence, null_slot)

    out = v.new_empty(v.shape[1:] if len(layout) == 3 else v.shape)
    if run and out.numel():
        tokens = Tokens(
            q, k, v, decay, beta, scale, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, 1.0, cu_seqlens
        )
        if q.dtype == torch.bfloat16 and policy.ranking("chunk_kda_fwd", device.type).backends[0] != "torch":
            _mark_growth_with_nan(tokens)
        needs = KdaNeeds(q.dtype, k_dim, v_dim, pool.checkpoints is not None)
        dispatch.launch("chunk_kda_fwd", device, needs, tokens, pool, has_initial_state, out.view(v.shape))
    if not output_final_state:
        return out, out.new_empty(0, dtype=torch.float32)
    return out, pool.states if state_v_first else pool.states.mT.contiguous()


def _mark_growth_with_nan(tokens: Tokens) -> None:
    """A token that enlarges the state enlarges the errors of the kernels' 16-bit products too, without bound.

    Only the device can tell, so such a token gets a NaN. The fused activations rule it out, and skip this.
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
        raise checks.refuse("chunk_size", chunk_size, "64 or 128")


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
    chunk_indices: Sequence[int] | Tensor, cu_seqlens: Sequence[int] | Tensor | None, chunk_size: int
) -> None:
    """The kernels enumerate the chunks themselves, so a list that asks for other chunks is an error."""
    _check_chunk_size(chunk_size)
    if cu_seqlens is None or isinstance(cu_seqlens, Tensor) or isinstance(chunk_indices, Tensor):
        accepted = "None, unless it and cu_seqlens are lists. The kernels find the chunks themselves"
        raise checks.refuse("chunk_indices", "a value", accepted)
    pairs = [
        index
        for sequence, (start, end) in enumerate(pairwise(cu_seqlens))
        for chunk in range(-((start - end) // chunk_size))
        for index in (sequence, chunk)
    ]
    if list(chunk_indices) != pairs:
        raise checks.refuse("chunk_indices", list(chunk_indices), "every (sequence, chunk) pair in order")


_operator = library.define(
    "npu_chunk_kda_fwd(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, float scale, int chunk_size,"
    ' str layout="BSND", Tensor? initial_state=None, bool output_final_state=False, Tensor? cu_seqlens=None,'
    " bool? safe_gate=None, float? lower_bound=None, bool use_gate_in_kernel=False, Tensor? A_log=None,"
    " Tensor? dt_bias=None, bool? state_v_first=None, bool use_qk_l2norm_in_kernel=False,"
    " bool use_beta_sigmoid_in_kernel=False, Tensor(a!)? state_pool=None, Tensor? state_indices=None,"
    " Tensor? has_initial_state=None, int null_slot=-1, Tensor? checkpoint_offsets=None,"
    " Tensor? checkpoint_indices=None) -> (Tensor, Tensor)",
    _body,
)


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
) -> tuple[Tensor, Tensor | None]:
    """Returns the output, token-major in every layout, and the float32 final states if asked for.

    States come either from `initial_state`, which is left unchanged, or from the slots `state_indices` of
    `state_pool`, [slots, HV, V, K], which is updated in place. There a sequence whose `has_initial_state`
    is false starts from zeros, and one whose slot is negative, outside the pool or `null_slot` gives zeros.
    If `checkpoint_offsets[n]` is the length of sequence n or a positive multiple of 64 below it, the state
    after that many tokens also goes to slot `checkpoint_indices[n]`.

    `initial_state` and `output_final_state` require `state_v_first`: True for [N, HV, V, K], as in a pool and
    in the decode operators, or False for [N, HV, K, V].

    In bfloat16, a log decay above 0 or a `beta * |k|^2` outside [0, 2] gives NaN for the rest of that head's
    sequence, unless the `torch` backend is chosen.
    """
    if disable_recompute or return_intermediate_states:
        name = "disable_recompute" if disable_recompute else "return_intermediate_states"
        raise checks.refuse(name, True, "False: this operator keeps no intermediates for training")
    offsets = checks.offsets_on_device(cu_seqlens, "q", q, layout)
    if chunk_indices is not None:
        _check_chunk_indices(chunk_indices, cu_seqlens, chunk_size)
    out, final_state = _operator(
        q, k, v, g, beta, scale, chunk_size, layout, initial_state, bool(output_final_state), offsets,
        safe_gate, lower_bound, bool(use_gate_in_kernel), A_log, dt_bias, state_v_first,
        use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, state_pool, state_indices, has_initial_state,
        null_slot, checkpoint_offsets, checkpoint_indices,
    )  # fmt: skip
    return out, final_state if output_final_state else None
