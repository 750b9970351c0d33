"""Argument checks. Each error names the argument, what came and what is accepted."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from vllm_ascend_k3.ops.operands import STEEPEST_BOUND, ConvNeeds, Gate, GateForm, Norm, Situ, StatePool

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FLOAT32 = (torch.float32,)
STATE_DTYPES = (torch.float32, torch.bfloat16)
INDICES = (torch.int32, torch.int64)
LAYOUT_AXES = {"BSND": "BTH", "BNSD": "BHT", "TND": "TH", "NTD": "HT"}
# Every backend computes in float32, where a number outside these is infinite or has lost its digits.
LARGEST, SMALLEST = torch.finfo(torch.float32).max, torch.finfo(torch.float32).tiny
# SiTU divides by its bounds, and larger ones would make ordinary inputs underflow.
_LARGEST_SITU_BOUND = 1e12


def refuse(name: str, got: object, accepted: str) -> ValueError:
    return ValueError(f"{name}: got {got}, expected {accepted}")


def tensor(
    name: str,
    x: Tensor,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    *shapes: tuple[int, ...],
) -> None:
    """`x` has one of `dtypes`, lies on `device` and, if any are given, has one of `shapes`."""
    if x.dtype not in dtypes:
        raise refuse(name, f"dtype {x.dtype}", " or ".join(map(str, dtypes)))
    if x.device != device:
        raise refuse(name, f"a tensor on {x.device}", f"one on {device}, with the other inputs")
    if shapes and x.shape not in shapes:
        raise refuse(name, f"shape {list(x.shape)}", " or ".join(str(list(shape)) for shape in shapes))


def finite(name: str, value: float) -> None:
    if not abs(value) <= LARGEST:
        raise refuse(name, value, "a finite number in float32's range")


def absent(reason: str, **tensors: Tensor | None) -> None:
    for name, x in tensors.items():
        if x is not None:
            raise refuse(name, "a tensor", f"None {reason}")


def unused(name: str, value: object, default: object, reason: str) -> None:
    """An option that this call would ignore has its default."""
    if value != default:
        raise refuse(name, repr(value), f"{default!r} {reason}")


def float_rows(name: str, x: Tensor, axes: str) -> None:
    """`x` holds floats, along the `axes` that are named, and its rows are not empty."""
    tensor(name, x, FLOATS, x.device)
    if x.dim() == 0 or x.shape[-1] == 0 or ("..." not in axes and x.dim() != len(axes.split())):
        raise refuse(name, f"shape {list(x.shape)}", f"[{axes}] with {axes.split()[-1]} > 0")


def norm(names: Sequence[str], weight: Tensor | None, epsilon: float, x: Tensor) -> Norm:
    """An RMSNorm over the last axis of `x`."""
    if weight is not None:
        tensor(names[0], weight, FLOATS, x.device, x.shape[-1:])
    if not 0 <= epsilon <= LARGEST:
        raise refuse(names[1], epsilon, "a finite number in float32's range that is not negative")
    return Norm(weight, epsilon)


def situ(x: Tensor, beta: float, linear_beta: float, activate_left: bool) -> Situ:
    if x.dim() == 0 or x.shape[-1] == 0 or x.shape[-1] % 2:
        raise refuse("x", f"shape {list(x.shape)}", "a last axis of two halves, neither empty")
    finite("beta", beta)
    finite("linear_beta", linear_beta)
    if not 0 < beta <= _LARGEST_SITU_BOUND:
        raise refuse("beta", beta, f"a positive number up to {_LARGEST_SITU_BOUND:g}")
    if linear_beta > _LARGEST_SITU_BOUND:
        raise refuse("linear_beta", linear_beta, f"a number up to {_LARGEST_SITU_BOUND:g}, or 0 for no clip")
    return Situ(beta, max(linear_beta, 0.0), activate_left)


def layout_of(name: str, x: Tensor, layout: str) -> None:
    if layout not in LAYOUT_AXES:
        raise refuse("layout", repr(layout), "one of " + ", ".join(LAYOUT_AXES))
    axes = [*LAYOUT_AXES[layout], "D"]
    if x.dim() != len(axes) or x.shape[-1] == 0 or x.shape[axes.index("H")] == 0:
        raise refuse(name, f"shape {list(x.shape)}", f"[{', '.join(axes)}] with H, D > 0 for layout {layout}")


def as_bsnd(x: Tensor, layout: str) -> Tensor:
    """A view of `x` whose first axes are batch, token and head."""
    if len(layout) == 3:
        x = x.unsqueeze(0)
    return x.transpose(1, 2) if layout in ("BNSD", "NTD") else x


def kda_inputs(names: Sequence[str], inputs: Sequence[Tensor], layout: str) -> tuple[int, int, int]:
    """Checks q, k, v, gate and beta against each other. Returns HV, V and K."""
    q, k, v, g, beta = inputs
    layout_of(names[0], q, layout)
    layout_of(names[2], v, layout)
    device = q.device
    axis = LAYOUT_AXES[layout].index("H")
    heads, value_heads = q.shape[axis], v.shape[axis]
    if value_heads % heads:
        raise refuse(names[2], f"{value_heads} heads", f"a multiple of the {heads} heads of {names[0]}")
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
        raise refuse("A_log", None, f"a float32 tensor of shape [{heads}] with use_gate_in_kernel=True")
    tensor("A_log", A_log, FLOAT32, x.device, (heads,))
    if dt_bias is not None:
        tensor("dt_bias", dt_bias, FLOAT32, x.device, (heads * width,), (heads, width))
    if not bounded:
        return Gate(x, GateForm.SOFTPLUS, A_log, dt_bias, 0.0)
    if not STEEPEST_BOUND <= lower_bound < 0:
        raise refuse("lower_bound", lower_bound, f"a value in [{STEEPEST_BOUND}, 0) with safe_gate=True")
    return Gate(x, GateForm.BOUNDED, A_log, dt_bias, lower_bound)


def state_pool(name: str, pool: Tensor, device: torch.device, heads: int, v_dim: int, k_dim: int) -> None:
    tensor(name, pool, STATE_DTYPES, device)
    if pool.dim() != 4 or pool.shape[0] == 0 or pool.shape[1:] != (heads, v_dim, k_dim):
        raise refuse(name, f"shape {list(pool.shape)}", f"[slots, {heads}, {v_dim}, {k_dim}] with slots > 0")
    writable_rows(name, pool)


def writable_rows(name: str, pool: Tensor) -> None:
    """A kernel can update `pool` in place."""
    if pool.shape[-1] > 1 and pool.stride(-1) != 1:
        raise refuse(name, f"strides {list(pool.stride())}", "a last stride of 1")
    no_overlap(name, pool)


def no_overlap(name: str, pool: Tensor) -> None:
    """Entries that share memory would be updated by several cores at once."""
    reach = 1
    for stride, size in sorted(zip(pool.stride(), pool.shape, strict=True)):
        if size > 1 and stride < reach:
            raise refuse(name, f"strides {list(pool.stride())}", "strides under which no entries overlap")
        reach += (size - 1) * stride


def convolution(names: Sequence[str], x: Tensor, weight: Tensor, pool: Tensor, steps: int) -> ConvNeeds:
    """`x` [T, C], `weight` [W, C] and a pool with room for the history of `steps` uncertain tokens."""
    tensor(names[0], x, FLOATS, x.device)
    if x.dim() != 2 or x.shape[1] == 0:
        raise refuse(names[0], f"shape {list(x.shape)}", "[T, C] with C > 0")
    channels = x.shape[1]
    tensor(names[1], weight, FLOAT32, x.device)
    if weight.dim() != 2 or weight.shape[0] < 2 or weight.shape[1] != channels:
        raise refuse(names[1], f"shape {list(weight.shape)}", f"[W, {channels}] with W > 1")
    rows = weight.shape[0] - 2 + steps
    tensor("conv_pool", pool, FLOATS, x.device)
    if pool.dim() != 3 or pool.shape[0] == 0 or pool.shape[1] < rows or pool.shape[2] != channels:
        raise refuse("conv_pool", f"shape {list(pool.shape)}", f"[slots, {rows} or more, {channels}]")
    no_overlap("conv_pool", pool)
    return ConvNeeds((x.dtype, pool.dtype), weight.shape[0], channels, pool.stride(2) == 1)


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
        raise refuse("checkpoint_offsets and checkpoint_indices", "only one", "both or neither")
    tensor("checkpoint_offsets", checkpoint_offsets, INDICES, device, shape)
    tensor("checkpoint_indices", checkpoint_indices, INDICES, device, shape)
    return StatePool(states, state_indices, null_slot, (checkpoint_offsets, checkpoint_indices))


def sequence_count(cu_seqlens: Tensor | None, batch: int, device: torch.device) -> int:
    if cu_seqlens is None:
        return batch
    tensor("cu_seqlens", cu_seqlens, INDICES, device)
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] < 2:
        raise refuse("cu_seqlens", f"shape {list(cu_seqlens.shape)}", "[N + 1] for N > 0 sequences")
    if batch != 1:
        raise refuse("cu_seqlens", f"inputs with a batch of {batch}", "packed inputs with a batch of 1")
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
        raise refuse("cu_seqlens", offsets, f"integers that run from 0 to {tokens} and never fall")
    return torch.tensor(offsets, dtype=torch.int32, device=x.device)
