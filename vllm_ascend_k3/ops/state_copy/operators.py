"""Moves of requests' conv and recurrent states between cache blocks, for all layers at once."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch
from vllm_ascend_k3.ops.layer_tensors import LayerTensors, alike, kda_pools
from vllm_ascend_k3.ops.library import has_values, operator

_TABLE_AXES = ("requests", "columns")


@dataclass(frozen=True)
class StateMoves:
    """Which columns of its block tables each request's states move between. See `npu_state_copy`.

    With a `block_size`, these are the moves that save a block's last state after a step. `targets` then holds
    each request's computed tokens, and `drafts` the tokens that the step has kept, as contiguous int32. That
    count becomes 1 where the state moves within its own column.
    """

    requests: Tensor
    sources: Tensor
    targets: Tensor
    drafts: Tensor
    in_place: bool
    null_slot: int
    block_size: int = 0


_Copy = Callable[[LayerTensors, LayerTensors, LayerTensors, StateMoves], None]


def by_columns(state_copy: _Copy) -> _Copy:
    """For a backend that takes no `block_size`. The AscendC kernel spares the host these launches."""

    @functools.wraps(state_copy)
    def with_block_size(
        conv: LayerTensors, states: LayerTensors, tables: LayerTensors, moves: StateMoves
    ) -> None:
        if not moves.block_size:
            state_copy(conv, states, tables, moves)
            return
        computed, accepted = moves.targets, moves.drafts
        ends = computed // moves.block_size - 1
        drafts = accepted - 1 - computed % moves.block_size  # Negative unless the step reached the end.
        state_copy(conv, states, tables, replace(moves, targets=ends, drafts=drafts, block_size=0))
        took_part = (torch.arange(len(accepted), device=accepted.device)[:, None] == moves.requests).any(1)
        accepted.masked_fill_(took_part & (drafts >= 0) & (ends >= 0) & (moves.sources == ends), 1)

    return with_block_size


class StatePools:
    """The three lists of `npu_state_copy`. Looking at each layer takes most of a call's time on the host, so
    a server keeps this object, and calls `copy` in each step."""

    def __init__(
        self, conv_pools: Sequence[Tensor], state_pools: Sequence[Tensor], block_tables: Sequence[Tensor]
    ) -> None:
        self._pools = kda_pools(conv_pools, state_pools)
        layers, device = len(conv_pools), conv_pools[0].device
        self._tables = alike("block_tables", block_tables, layers, (torch.int32,), device, _TABLE_AXES)
        conv, state = conv_pools[0], state_pools[0]
        if len(conv) != len(state):
            raise checks.invalid("conv_pools", f"{len(conv)} slots", f"the {len(state)} of state_pools")
        checks.no_overlap("conv_pools", conv)
        checks.no_overlap("state_pools", state)
        if not state[0].is_contiguous():
            raise checks.invalid("state_pools", f"strides {list(state.stride())}", "each slot dense")
        self._device = device
        self._spec = {"rows": conv.shape[1], "channels_last": conv.stride(2) == 1}

    def with_table(self, table: Tensor) -> Self:
        """The same pools, without another look at them, and one block table for all."""
        alike("block_tables", [table], 1, (torch.int32,), self._device, _TABLE_AXES)
        other = copy.copy(self)
        other._tables = LayerTensors([table] * len(self._tables))
        return other

    def copy(self, moves: StateMoves) -> None:
        device, by_request = self._device, self._tables[0].shape[:1]
        checks.tensor("requests", moves.requests, checks.INDICES, device, (moves.requests.numel(),))
        checks.tensor("source_columns", moves.sources, checks.INDICES, device, by_request)
        checks.tensor("target_columns", moves.targets, checks.INDICES, device, by_request)
        checks.tensor("accepted_drafts", moves.drafts, checks.INDICES, device, by_request)
        if moves.block_size and (moves.drafts.dtype != torch.int32 or not moves.drafts.is_contiguous()):
            raise checks.invalid("the accepted tokens", "another kind of tensor", "contiguous int32")
        if has_values(moves.requests):
            dispatch.launch("state_copy", device, self._spec, *self._pools, self._tables, moves)


@operator(backends=("ascendc", "triton"), mutates=("conv_pools", "state_pools"))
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
        requests: int32 or int64 [N], the rows of the tables that take part, each at most once.
        source_columns: int32 or int64 [R].
        target_columns: int32 or int64 [R].
        accepted_drafts: int32 or int64 [R].
        in_place: Whether a request whose two columns are equal is moved too, within its slot.
        null_slot: A request that has this among its three slots is left alone.
    """
    moves = StateMoves(requests, source_columns, target_columns, accepted_drafts, in_place, null_slot)
    StatePools(conv_pools, state_pools, block_tables).copy(moves)
