"""Moves of requests' conv and recurrent states between cache blocks, for all layers at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch
from vllm_ascend_k3.ops.library import has_values, operator


@dataclass(frozen=True)
class StateMoves:
    """Which columns of its block tables each request's states move between. See `npu_state_copy`."""

    requests: Tensor
    sources: Tensor
    targets: Tensor
    drafts: Tensor
    in_place: bool
    null_slot: int


@operator(backends=("triton",), mutates=("conv_pools", "state_pools"))
def npu_state_copy(
    conv_pools: Sequence[Tensor],
    state_pools: Sequence[Tensor],
    block_tables: Sequence[Tensor],
    requests: Tensor,
    source_columns: Tensor,
    target_columns: Tensor,
    accepted_drafts: Tensor,
    *,
    in_place: bool = True,
    null_slot: int = -1,
) -> None:
    """Copies each request's states, as they were after its accepted drafts, to another column of its table.

    With `slots` the request's row of the table and `n` its accepted drafts, each layer does::

        state_pool[slots[target]] = state_pool[slots[source + n]]
        conv_pool[slots[target], : rows - n] = conv_pool[slots[source], n:]

    A request whose row, columns, count or slots are out of range is left alone. The tensors of a list differ
    only in their addresses.

    Args:
        conv_pools: For each layer, bfloat16, float16 or float32 [slots, rows, C]. Updated in place.
        state_pools: For each layer, float32 or bfloat16 [slots, H, V, K]. Updated in place.
        block_tables: For each layer, int32 [R, columns].
        requests: int32 or int64 [N], the rows of the tables that take part.
        source_columns: int32 or int64 [R].
        target_columns: int32 or int64 [R].
        accepted_drafts: int32 or int64 [R].
        in_place: Whether a request whose two columns are equal is moved too, within its slot.
        null_slot: A request that has this among its three slots is left alone.
    """
    device, layers = requests.device, len(conv_pools)
    _alike("conv_pools", conv_pools, layers, checks.FLOATS, device, ("slots", "rows", "C"))
    _alike("state_pools", state_pools, layers, checks.STATE_DTYPES, device, ("slots", "H", "V", "K"))
    _alike("block_tables", block_tables, layers, (torch.int32,), device, ("requests", "columns"))
    conv_pool, state_pool, table = conv_pools[0], state_pools[0], block_tables[0]
    if len(conv_pool) != len(state_pool):
        raise checks.invalid("conv_pools", f"{len(conv_pool)} slots", f"the {len(state_pool)} of state_pools")
    checks.no_overlap("conv_pools", conv_pool)
    checks.no_overlap("state_pools", state_pool)
    if not state_pool[0].is_contiguous():
        raise checks.invalid("state_pools", f"strides {list(state_pool.stride())}", "each slot dense")
    checks.tensor("requests", requests, checks.INDICES, device, (requests.numel(),))
    checks.tensor("source_columns", source_columns, checks.INDICES, device, (len(table),))
    checks.tensor("target_columns", target_columns, checks.INDICES, device, (len(table),))
    checks.tensor("accepted_drafts", accepted_drafts, checks.INDICES, device, (len(table),))
    if has_values(requests):
        moves = StateMoves(requests, source_columns, target_columns, accepted_drafts, in_place, null_slot)
        dispatch.launch("state_copy", device, None, conv_pools, state_pools, block_tables, moves)


def _alike(
    name: str,
    tensors: Sequence[Tensor],
    layers: int,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    axes: tuple[str, ...],
) -> None:
    """One tensor for each layer, which differ only in their addresses."""
    if not 0 < len(tensors) == layers:
        raise checks.invalid(name, f"{len(tensors)} tensors", "one for each layer, and at least one")
    first = tensors[0]
    checks.tensor(name, first, dtypes, device)
    if first.dim() != len(axes) or not first.numel():
        raise checks.invalid(name, f"shape {list(first.shape)}", f"[{', '.join(axes)}], none of them 0")
    layouts = [(x.shape, x.stride(), x.dtype, x.device) for x in tensors]
    if odd := [layer for layer, layout in enumerate(layouts) if layout != layouts[0]]:
        raise checks.invalid(f"{name}[{odd[0]}]", layouts[odd[0]], f"the layout of the first, {layouts[0]}")
