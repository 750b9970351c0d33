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
from vllm_ascend_k3.ops.kda.commit import RecordPools


def record_pools(cores: Sequence[KdaCore]) -> RecordPools:
    """Of the layers of one cache group, which one launch commits."""
    records = [core.record_pool for core in cores if core.record_pool is not None]
    pools = [core.conv_pool for core in cores], [core.state_pool for core in cores]
    return RecordPools(*pools, records, taps=len(cores[0].conv_weight))


def commit_across_blocks(
    groups: Sequence[tuple[RecordPools, Tensor]],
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
    `groups` has each cache group's pools and block table.
    """
    first = (computed - accepted) // mover.block_size
    mover.copy(requests, columns, first, torch.zeros_like(first), in_place=False)

    beyond = (computed - (first + 1) * mover.block_size).clamp_(min=0)
    # All first columns come before all next ones, which seldom have work. So the cores get equal shares.
    counts = torch.stack([accepted - beyond, accepted * (beyond > 0)])[:, requests].flatten()
    both, records = torch.stack([first, columns])[:, requests], record_slots.repeat(2)
    for pools, table in groups:
        pools.commit(torch.stack([table[requests, both].flatten(), records], dim=1), counts, mover.null_slot)
    columns[requests] = ((computed - 1) // mover.block_size)[requests]
