"""The argument checks that KDA's operators share."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from vllm_ascend_k3.ops.checks import (
    FLOAT32,
    FLOATS,
    INDICES,
    SMALLEST,
    STATE_DTYPES,
    absent,
    invalid,
    no_overlap,
    tensor,
    unused,
    writable_rows,
)
from vllm_ascend_k3.ops.kda.operands import STEEPEST_BOUND, Gate, GateForm, StatePool

LAYOUT_AXES = {"BSND": "BTH", "BNSD": "BHT", "TND": "TH", "NTD": "HT"}


def layout_of(name: str, x: Tensor, layout: str) -> None:
    if layout not in LAYOUT_AXES:
        raise invalid("layout", repr(layout), "one of " + ", ".join(LAYOUT_AXES))
    axes = [*LAYOUT_AXES[layout], "D"]
    if x.dim() != len(axes) or x.shape[-1] == 0 or x.shape[axes.index("H")] == 0:
        raise invalid(
            name, f"shape {list(x.shape)}", f"[{', '.join(axes)}] with H, D > 0 for layout {layout}"
        )


def as_bsnd(x: Tensor, layout: str) -> Tensor:
    """A view of `x` whose first axes are batch, token and head."""
    if len(layout) == 3:
        x = x.unsqueeze(0)
    return x.transpose(1, 2) if layout in ("BNSD", "NTD") else x


def token_inputs(names: Sequence[str], inputs: Sequence[Tensor], layout: str) -> tuple[int, int, int]:
    """Checks q, k, v, gate and beta against each other. Returns HV, V and K."""
    q, k, v, g, beta = inputs
    layout_of(names[0], q, layout)
    layout_of(names[2], v, layout)
    device = q.device
    axis = LAYOUT_AXES[layout].index("H")
    heads, value_heads = q.shape[axis], v.shape[axis]
    if value_heads % heads:
        raise invalid(names[2], f"{value_heads} heads", f"a multiple of the {heads} heads of {names[0]}")
    rows = (*q.shape[:axis], value_heads, *q.shape[axis + 1 : -1])
    tensor(names[0], q, FLOATS, device)
    tensor(names[1], k, (q.dtype,), device, q.shape)
    tensor(names[2], v, (q.dtype,), device, (*rows, v.shape[-1]))
    tensor(names[3], g, FLOATS, device, (*rows, q.shape[-1]))
    tensor(names[4], beta, FLOATS, device, rows)
    return value_heads, v.shape[-1], q.shape[-1]


def gate(
    x: Tensor, A_log: Tensor | None, dt_bias: Tensor | None, raw: bool, bounded: bool, bound: float | None
) -> Gate:
    """The gate of `x`, which is [B, T, HV, K]. The last three are the operators' three options for it."""
    # vllm-ascend passes the default bound with every gate.
    lower_bound = STEEPEST_BOUND if bound is None else bound
    if not bounded:
        unused("lower_bound", lower_bound, STEEPEST_BOUND, "without use_gate_in_kernel and safe_gate")
    if not raw:
        reason = "without use_gate_in_kernel=True, since the gate is then the log decay itself"
        absent(reason, A_log=A_log, dt_bias=dt_bias)
        unused("safe_gate", bounded, False, reason)
        return Gate(x, GateForm.GIVEN, None, None, 0.0)
    heads, width = x.shape[2:]
    if A_log is None:
        raise invalid("A_log", None, f"a float32 tensor of shape [{heads}] with use_gate_in_kernel=True")
    tensor("A_log", A_log, FLOAT32, x.device, (heads,))
    if dt_bias is not None:
        tensor("dt_bias", dt_bias, FLOAT32, x.device, (heads * width,), (heads, width))
    if not bounded:
        return Gate(x, GateForm.SOFTPLUS, A_log, dt_bias, 0.0)
    if not STEEPEST_BOUND <= lower_bound < 0:
        raise invalid("lower_bound", lower_bound, f"a value in [{STEEPEST_BOUND}, 0) with safe_gate=True")
    return Gate(x, GateForm.BOUNDED, A_log, dt_bias, lower_bound)


def norm(weight: Tensor, epsilon: float, device: torch.device, width: int) -> None:
    tensor("norm_weight", weight, FLOAT32, device, (width,))
    if not SMALLEST <= epsilon < 1:
        raise invalid("epsilon", epsilon, "a value between 0 and 1, in float32's range")


def state_pool(name: str, pool: Tensor, device: torch.device, heads: int, v_dim: int, k_dim: int) -> None:
    tensor(name, pool, STATE_DTYPES, device)
    if pool.dim() != 4 or pool.shape[0] == 0 or pool.shape[1:] != (heads, v_dim, k_dim):
        raise invalid(name, f"shape {list(pool.shape)}", f"[slots, {heads}, {v_dim}, {k_dim}] with slots > 0")
    writable_rows(name, pool)


def convolution(names: Sequence[str], x: Tensor, weight: Tensor, pool: Tensor, steps: int) -> dict:
    """`x` [T, C], `weight` [W, C] and a pool with room for `steps` uncertain tokens. Returns their spec."""
    tensor(names[0], x, FLOATS, x.device)
    if x.dim() != 2 or x.shape[1] == 0:
        raise invalid(names[0], f"shape {list(x.shape)}", "[T, C] with C > 0")
    channels = x.shape[1]
    tensor(names[1], weight, FLOAT32, x.device)
    if weight.dim() != 2 or weight.shape[0] < 2 or weight.shape[1] != channels:
        raise invalid(names[1], f"shape {list(weight.shape)}", f"[W, {channels}] with W > 1")
    rows = weight.shape[0] - 2 + steps
    tensor("conv_pool", pool, FLOATS, x.device)
    if pool.dim() != 3 or pool.shape[0] == 0 or pool.shape[1] < rows or pool.shape[2] != channels:
        raise invalid("conv_pool", f"shape {list(pool.shape)}", f"[slots, {rows} or more, {channels}]")
    no_overlap("conv_pool", pool)
    return convolution_spec(x, weight, pool)


def convolution_spec(x: Tensor, weight: Tensor, pool: Tensor) -> dict:
    (taps, channels), channels_last = weight.shape, pool.stride(2) == 1
    return {
        "dtypes": (x.dtype, pool.dtype),
        "taps": taps,
        "channels": channels,
        "channels_last": channels_last,
    }


def prefill_pool(
    states: Tensor,
    sequences: int,
    state_indices: Tensor,
    has_initial_state: Tensor | None,
    checkpoint_offsets: Tensor | None,
    checkpoint_indices: Tensor | None,
    null_slot: int,
) -> StatePool:
    device, shape = states.device, (sequences,)
    tensor("state_indices", state_indices, INDICES, device, shape)
    if has_initial_state is not None:
        tensor("has_initial_state", has_initial_state, (torch.bool,), device, shape)
    if checkpoint_offsets is None and checkpoint_indices is None:
        return StatePool(states, state_indices, null_slot)
    if checkpoint_offsets is None or checkpoint_indices is None:
        raise invalid("checkpoint_offsets and checkpoint_indices", "only one", "both or neither")
    tensor("checkpoint_offsets", checkpoint_offsets, INDICES, device, shape)
    tensor("checkpoint_indices", checkpoint_indices, INDICES, device, shape)
    return StatePool(states, state_indices, null_slot, (checkpoint_offsets, checkpoint_indices))


def sequence_count(cu_seqlens: Tensor | None, batch: int, device: torch.device) -> int:
    if cu_seqlens is None:
        return batch
    tensor("cu_seqlens", cu_seqlens, INDICES, device)
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] < 2:
        raise invalid("cu_seqlens", f"shape {list(cu_seqlens.shape)}", "[N + 1] for N > 0 sequences")
    if batch != 1:
        raise invalid("cu_seqlens", f"inputs with a batch of {batch}", "packed inputs with a batch of 1")
    return cu_seqlens.shape[0] - 1


def offsets_on_device(
    cu_seqlens: Sequence[int] | Tensor | None, name: str, x: Tensor, layout: str
) -> Tensor | None:
    """A list's values are at hand, so they are checked; a tensor's are only read on the device."""
    if cu_seqlens is None or isinstance(cu_seqlens, Tensor):
        return cu_seqlens
    layout_of(name, x, layout)
    tokens = x.shape[LAYOUT_AXES[layout].index("T")]
    offsets = list(cu_seqlens)
    if (
        len(offsets) < 2
        or (offsets[0], offsets[-1]) != (0, tokens)
        or any(end < start or end != int(end) for start, end in pairwise(offsets))
    ):
        raise invalid("cu_seqlens", offsets, f"integers that run from 0 to {tokens} and never fall")
    return torch.tensor(offsets, dtype=torch.int32, device=x.device)
