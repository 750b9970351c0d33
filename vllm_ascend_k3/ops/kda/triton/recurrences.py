"""The two KDA recurrences: their limits and their launches."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_k3.ops import dispatch
from vllm_ascend_k3.ops.kda.operands import GateForm, StatePool, Tokens
from vllm_ascend_k3.ops.kda.triton import plan
from vllm_ascend_k3.ops.kda.triton.prepare import prepare
from vllm_ascend_k3.ops.kda.triton.recur import recur
from vllm_ascend_k3.ops.kda.triton.scan import FEWEST_SEGMENTS, scan, summarise
from vllm_ascend_k3.ops.norm.operators import Norm
from vllm_ascend_k3.ops.triton.launch import dense, describable, padded, run, strided
from vllm_ascend_k3.ops.triton.settings import Settings, settings_for

# Chunks of 32 tokens: the longest whose halves a bounded gate cannot decay out of bfloat16's range.
_LEVELS = 5
_CHUNK = 1 << _LEVELS
# In a shorter sequence, a lone program on a multiprocessor would mostly wait for its state.
_LONG = 256
# The fused kernel may risk a sequence that is so many chunks too long, rather than pay for idle launches.
_SLACK = 8

_Batch = tuple[Tensor, int, int]


def pool_arguments(pool: StatePool) -> tuple[Any, ...]:
    return pool.states, *pool.states.stride()[:3], pool.states.shape[0], pool.null_slot


def _strided(x: Tensor) -> tuple[Any, ...]:
    """`x`, [B, T, H, *], as one run of tokens, and its token and head strides."""
    return strided(x.flatten(0, 1), 2)


def _inputs(tokens: Tokens) -> tuple[Any, ...]:
    gate = tokens.gate
    return (
        *_strided(tokens.q), *_strided(tokens.k), *_strided(gate.x), *_strided(tokens.beta),
        dense(gate.A_log), dense(gate.dt_bias), gate.lower_bound, tokens.scale, tokens.beta_scale,
    )  # fmt: skip


def _activations(tokens: Tokens) -> dict[str, int]:
    group = tokens.v.shape[2] // tokens.q.shape[2]
    return dict(
        GATE=tokens.gate.form.value, L2_NORM=tokens.l2_norm, BETA_SIGMOID=tokens.beta_sigmoid, GROUP=group
    )


def _batch(tokens: Tokens) -> _Batch:
    """The offsets, and the numbers of sequences and of tokens."""
    rows, length = tokens.q.shape[:2]
    offsets = tokens.cu_seqlens
    if offsets is None:
        offsets = torch.arange(0, rows * length + 1, length, dtype=torch.int32, device=tokens.q.device)
    return offsets.contiguous(), offsets.shape[0] - 1, rows * length


def recurrent_kda_unsupported_reason(dtype: torch.dtype, k_dim: int, v_dim: int, **_: bool) -> str | None:
    if dtype != torch.bfloat16:
        return f"q, k and v are {dtype}, and its kernels take torch.bfloat16"
    if k_dim != 128 or v_dim not in (128, 256):
        return f"K is {k_dim} and V is {v_dim}, and its kernels take K = 128 and V = 128 or 256"
    return None


def recurrent_kda(tokens: Tokens, pool: StatePool, accepted: Tensor | None, out: Tensor) -> None:
    slots = pool.slots
    assert slots is not None
    _, heads, v_dim, k_dim = pool.states.shape
    _, sequences, _ = batch = _batch(tokens)
    tuning = settings_for(out.device).recur
    run(
        recur, (sequences * heads * v_dim // tuning["ROWS"],), out.device,
        *_inputs(tokens), *_strided(tokens.v), out, *pool_arguments(pool),
        slots, slots.stride(0), slots.stride(-1), slots.shape[-1], dense(accepted), *batch,
        HEADS=heads, K=k_dim, V=v_dim, OFFSETS=padded(sequences), SLOT_PER_TOKEN=slots.dim() == 1,
        **_activations(tokens), **tuning,
    )  # fmt: skip


def _spans(settings: Settings, programs: int, sequences: int, length: int) -> int:
    """Into how many spans `scan` divides `length` tokens, if each takes so many programs. 0 cuts nothing."""
    # The search for a long sequence costs some microseconds, and seldom finds one among many.
    room = settings.processors // programs if sequences <= 32 else 0
    if sequences <= 4:
        # Two programs on a multiprocessor are each a third slower, which only the first segments make up for.
        room = max(room, min(2 * room, 4))
    spans = min(room, length // _CHUNK // settings.segment_chunks, settings.most_segments)
    return spans if spans >= FEWEST_SEGMENTS.value else 0


def _schedule(settings: Settings, rows: int, sequences: int, length: int) -> tuple[int, dict[str, Any]]:
    """The spans and the tiles of `scan`, for so many rows in the states of all heads."""
    programs = rows // settings.scan["ROWS"]
    if programs > settings.processors and length >= _LONG * sequences:
        return 0, settings.wide_scan
    spans = _spans(settings, programs, sequences, length)
    crowded = max(spans, sequences) * programs > settings.processors
    return spans, settings.crowded_scan if crowded else settings.scan


def _can_fuse(settings: Settings, tokens: Tokens) -> bool:
    gate = tokens.gate
    served = gate.form is GateForm.BOUNDED and gate.A_log is not None and gate.dt_bias is not None
    tiles = (
        x.dtype == torch.bfloat16 and (x.shape[3], x.stride(3)) == (128, 1) and describable(x)
        for x in (tokens.q, tokens.k, gate.x, tokens.v)
    )
    return settings.hopper and served and all(tiles)


def _shares(settings: Settings, heads: int) -> tuple[int, int]:
    """How many shares `plan` makes, and how many tasks a sequence has."""
    in_step = math.gcd(settings.processors, heads, 12)
    return settings.processors // in_step, heads // in_step


def _fuses(settings: Settings, heads: int, sequences: int, length: int) -> tuple[bool, bool]:
    """Whether `plan` would take the batch if its sequences were equally long, and if one had all tokens."""
    shares, tasks = _shares(settings, heads)
    chunks = -(-length // _CHUNK)
    batch = chunks * tasks, sequences * tasks, shares
    if_even = plan.fuses.fn(chunks // sequences, *batch)
    return if_even, if_even and plan.fuses.fn(chunks - _SLACK, *batch)


def _plan_fused(
    tokens: Tokens, pool: StatePool, resumes: Tensor | None, batch: _Batch, out: Tensor, taken: Tensor | None
) -> Callable[[int], None]:
    """Launches `plan`, and returns what launches so many programs of `fused`."""
    from vllm_ascend_k3.ops.kda.triton.fused import chunks_of, fused

    slots, heads, v_dim, k_dim = pool.states.shape
    gate, sequences, settings = tokens.gate, batch[1], settings_for(out.device)
    shares, tasks = _shares(settings, heads)
    entries = out.new_empty(sequences, plan.ENTRY.value, dtype=torch.int32)
    cuts = out.new_empty(shares + 1, plan.CUT.value, dtype=torch.int32)
    handed = out.new_empty(settings.processors, v_dim, k_dim, dtype=torch.float32)
    run(
        plan.plan, (shares + 1 + sequences * plan.ZEROERS.value,), out.device,
        entries, cuts, taken, shares, slots, pool.null_slot, dense(pool.slots), dense(resumes),
        *map(dense, pool.checkpoints or (None, None)), *batch, out,
        HEADS=heads, TASKS=tasks, V=v_dim, OFFSETS=padded(sequences), CHUNK=_CHUNK, num_warps=1,
    )  # fmt: skip
    arguments = (
        *(chunks_of(x.flatten(0, 1)) for x in (tokens.q, tokens.k, gate.x, tokens.v)), *_strided(tokens.beta),
        dense(gate.A_log), dense(gate.dt_bias), gate.lower_bound, tokens.scale, tokens.beta_scale,
        pool.states, *pool.states.stride()[:3], entries, cuts, handed, out,
    )  # fmt: skip
    constants = dict(HEADS=heads, TASKS=tasks, **_activations(tokens), num_warps=8, maxnreg=128)
    return lambda programs: run(fused, (programs,), out.device, *arguments, **constants)


def _in_passes(
    tokens: Tokens, pool: StatePool, resumes: Tensor | None, batch: _Batch, out: Tensor, taken: Tensor | None
) -> None:
    """`prepare`, `summarise` and `scan`. They do nothing if the plan sets `taken`."""
    _, heads, v_dim, k_dim = pool.states.shape
    _, sequences, length = batch
    settings = settings_for(out.device)
    spans, tuning = _schedule(settings, heads * v_dim, sequences, length)
    rows = tuning["ROWS"]
    each = heads * v_dim // rows  # the programs of a sequence or a segment

    chunks = length // _CHUNK + sequences
    workspace = (
        out.new_empty(heads, chunks, 4, k_dim, _CHUNK),  # -K, Q, and Z in two parts
        out.new_empty(heads, chunks, _CHUNK, _CHUNK),  # P
        out.new_empty(heads, chunks, k_dim, dtype=torch.float32),  # the decay over the chunk
        chunks,
    )
    order = out.new_empty(sequences, 3, dtype=torch.int32)  # each sequence's number, start and end
    sums = out.new_empty(heads, spans, v_dim, k_dim, dtype=torch.float32) if spans else None
    maps = out.new_empty(heads, spans, 2, k_dim, k_dim) if spans else None
    carried = (
        *workspace, sums, maps, spans, *_strided(tokens.v), *pool_arguments(pool), dense(pool.slots),
        dense(resumes), *batch, taken,
    )  # fmt: skip
    shape = dict(HEADS=heads, K=k_dim, OFFSETS=padded(sequences), WARPGROUP=settings.warpgroup)
    tiles = dict(V=v_dim, CHUNK=_CHUNK, **shape, **tuning)
    run(
        prepare, (chunks * heads,), out.device, *_inputs(tokens), *workspace, *batch, order, taken,
        LEVELS=_LEVELS, **shape, **_activations(tokens), **settings.prepare,
    )  # fmt: skip
    if spans:
        run(summarise, ((v_dim + k_dim) // rows, heads, spans - 1), out.device, *carried, **tiles)
    checkpoints = map(dense, pool.checkpoints or (None, None))
    run(scan, ((spans + sequences) * each,), out.device, *carried, order, *checkpoints, out, **tiles)


def chunk_kda_fwd_unsupported_reason(conv: bool = False, **others: Any) -> str | None:
    return "its kernels do not fuse the convolution" if conv else recurrent_kda_unsupported_reason(**others)


def chunk_kda_fwd(tokens: Tokens, pool: StatePool, has_initial_state: Tensor | None, out: Tensor) -> None:
    _, heads, v_dim, _ = pool.states.shape
    _, sequences, length = batch = _batch(tokens)
    settings = settings_for(out.device)
    o = out if tokens.norm is None else torch.empty_like(out)
    call = tokens, pool, has_initial_state, batch, o
    can_fuse = _can_fuse(settings, tokens)
    if_even, if_uneven = _fuses(settings, heads, sequences, length) if can_fuse else (False, False)
    if if_uneven:
        _plan_fused(*call, None)(settings.processors)
    elif if_even:
        # Only the device knows the lengths, so both ways are launched, and the plan lets one of them work.
        taken = out.new_empty((), dtype=torch.bool)
        launch = _plan_fused(*call, taken)
        launch(0)  # A kernel that does not compile must say so before `scan` changes a state.
        _in_passes(*call, taken)
        launch(settings.processors)
    else:
        _in_passes(*call, None)
    if norm := tokens.norm:
        # The state has changed by now. As an operator of its own, only the norm can fall back and run again.
        operands = o, None, Norm(norm.weight, norm.epsilon), norm.gate, False, None, out
        dispatch.launch("rms_norm", out.device, {"width": v_dim}, *operands)
