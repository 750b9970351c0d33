"""The two KDA recurrences: their limits and their launches."""

from typing import Any

import torch
from torch import Tensor

from vllm_ascend_k3.ops import dispatch
from vllm_ascend_k3.ops.kda.operands import StatePool, Tokens
from vllm_ascend_k3.ops.kda.triton.prepare import prepare
from vllm_ascend_k3.ops.kda.triton.recur import recur
from vllm_ascend_k3.ops.kda.triton.scan import FEWEST_SEGMENTS, scan, summarise
from vllm_ascend_k3.ops.norm.operators import Norm
from vllm_ascend_k3.ops.triton.launch import dense, padded, run, strided
from vllm_ascend_k3.ops.triton.settings import Settings, settings_for

# Chunks of 32 tokens: the longest whose halves a bounded gate cannot decay out of bfloat16's range.
_LEVELS = 5
_CHUNK = 1 << _LEVELS
# In a shorter sequence, a lone program on a multiprocessor would mostly wait for its state.
_LONG = 256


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


def _batch(tokens: Tokens) -> tuple[Tensor, int, int]:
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


chunk_kda_fwd_unsupported_reason = recurrent_kda_unsupported_reason


def chunk_kda_fwd(tokens: Tokens, pool: StatePool, has_initial_state: Tensor | None, out: Tensor) -> None:
    _, heads, v_dim, k_dim = pool.states.shape
    _, sequences, length = batch = _batch(tokens)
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
        dense(has_initial_state), *batch,
    )  # fmt: skip
    shape = dict(HEADS=heads, K=k_dim, OFFSETS=padded(sequences), WARPGROUP=settings.warpgroup)
    tiles = dict(V=v_dim, CHUNK=_CHUNK, **shape, **tuning)
    run(
        prepare, (chunks * heads,), out.device, *_inputs(tokens), *workspace, *batch, order,
        LEVELS=_LEVELS, **shape, **_activations(tokens), **settings.prepare,
    )  # fmt: skip
    if spans:
        run(summarise, ((v_dim + k_dim) // rows, heads, spans - 1), out.device, *carried, **tiles)
    checkpoints = map(dense, pool.checkpoints or (None, None))
    o = out if tokens.norm is None else torch.empty_like(out)
    run(scan, ((spans + sequences) * each,), out.device, *carried, order, *checkpoints, o, **tiles)
    if norm := tokens.norm:
        # The state has changed by now. As an operator of its own, only the norm can fall back and run again.
        operands = o, None, Norm(norm.weight, norm.epsilon), norm.gate, False, None, out
        dispatch.launch("rms_norm", out.device, {"width": v_dim}, *operands)
