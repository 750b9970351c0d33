"""Where prefix caching moves the KDA state.

A request's state lives in the block-table column of its newest token. When a step enters a new column the
state is copied there, and the old block stays in the cache. Drafts can carry a request past a block's end
within one step; the state at that end is then saved once the step has shown which of them count.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from torch import Tensor

from vllm_ascend_k3.ops.state_copy.operators import StateMoves, StatePools


@dataclass(frozen=True)
class StateCopy:
    """The lists have an entry for each KDA layer.

    `requests` are the step's rows of the block tables, with -1 for one that a pipeline stage leaves out. All
    other tensors have an entry for each row.
    """

    conv_pools: Sequence[Tensor]
    state_pools: Sequence[Tensor]
    block_tables: Sequence[Tensor]
    block_size: int
    null_slot: int

    def enter_columns(self, requests: Tensor, old: Tensor, new: Tensor, accepted: Tensor) -> None:
        """Before a step: bring the accepted state along where the column changes, and reset that count."""
        self.copy(requests, old, new, accepted - 1, in_place=False)
        accepted.masked_fill_(old != new, 1)

    def save_block_ends(self, requests: Tensor, columns: Tensor, accepted: Tensor, computed: Tensor) -> None:
        """After a step that kept `accepted` tokens, for `computed` in all: save a block's last state.

        A state that moves within its own column is then the first one there, so its count becomes 1.
        """
        self._pools.copy(
            StateMoves(requests, columns, computed, accepted, True, self.null_slot, self.block_size)
        )

    def copy(
        self, requests: Tensor, sources: Tensor, targets: Tensor, drafts: Tensor, in_place: bool
    ) -> None:
        """`npu_state_copy`, without its look at each layer."""
        self._pools.copy(StateMoves(requests, sources, targets, drafts, in_place, self.null_slot))

    def with_table(self, table: Tensor) -> Self:
        """For layers that share one block table, which is another tensor in each step."""
        other = replace(self, block_tables=[table] * len(self.block_tables))
        vars(other)["_pools"] = self._pools.with_table(table)
        return other

    @cached_property
    def _pools(self) -> StatePools:
        return StatePools(self.conv_pools, self.state_pools, self.block_tables)
