"""Replay: one state a request, and records of the draft tokens in place of a state for each.

A step verifies drafts from the request's state and leaves it as it was. Once the tokens are sampled, the
accepted records are folded in. So between steps a cache block holds all of a request's state, as it does
without drafts, and prefix caching and transfers need not know about records.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_ascend_k3.layers.kda import KdaCore
from vllm_ascend_k3.layers.state_copy import StateCopy


def commit_across_blocks(
    cores: Sequence[KdaCore],
    mover: StateCopy,
    requests: Tensor,
    record_slots: Tensor,
    columns: Tensor,
    accepted: Tensor,
    computed: Tensor,
) -> None:
    """Commit under prefix caching, where the drafts may have reached into the next block.

    The state then lies in the next column. The first one gets the state at its block's end, or the final one
    if the accepted tokens stop short of that. `columns` is updated to where the final state is.
    """
    first = (computed - accepted) // mover.block_size
    mover.copy(requests, columns, first, torch.zeros_like(first), in_place=False)

    beyond = (computed - (first + 1) * mover.block_size).clamp_(min=0)
    counts = torch.stack([accepted - beyond, accepted * (beyond > 0)], dim=1)[requests].flatten()
    both = torch.stack([first, columns], dim=1)[requests]
    records = record_slots.repeat_interleave(2)
    tables = {id(table): table for table in mover.block_tables}  # The layers of a cache group share one.
    slots = {
        key: torch.stack([table[requests[:, None], both].flatten(), records], dim=1)
        for key, table in tables.items()
    }
    for core, table in zip(cores, mover.block_tables, strict=True):
        core.commit(slots[id(table)], counts, mover.null_slot)
    columns[requests] = ((computed - 1) // mover.block_size)[requests]
