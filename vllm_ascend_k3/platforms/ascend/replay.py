"""vllm-ascend's replay, which it calls RecoverSSM, on our decode and its records.

The n-th drafting request of a step keeps its records in the n-th slot, until the step's tokens are sampled.
"""

from collections.abc import Sequence
from copy import copy
from typing import Any, Self

import torch
from torch import Tensor
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from vllm_ascend_k3.layers.kda_step import KdaStep
from vllm_ascend_k3.layers.state_copy import StateCopy
from vllm_ascend_k3.platforms.ascend import kda_step, patches
from vllm_ascend_k3.spec_decode.replay import commit_across_blocks, record_pools


def install(layer: Any, max_num_seqs: int) -> None:
    """Our records take the place of vllm-ascend's, and as much memory."""
    shape = (max_num_seqs, layer.local_num_heads, 3, 1 + layer.num_spec, layer.head_dim)
    layer.recoverssm_records = None
    layer.record_pool = torch.empty(shape, dtype=torch.float32, device=layer.A_log.device)
    patches.replace_commit(Commit)


def translate(batch: Any, layer: Any) -> KdaStep:
    """For a step with drafts. The layers of a cache group share `batch`, so only the first works on it."""
    # A warm-up and the capture after it may share it too, so that layer always works anew.
    if vars(batch).setdefault("k3_first_layer", layer) is layer:
        batch.k3_replay_step = kda_step.translate(_as_without_replay(batch))
    step: KdaStep = batch.k3_replay_step
    return step


def _as_without_replay(batch: Any) -> Any:
    """Replay has a metadata builder of its own, which leaves out the rows of each kind."""
    batch = copy(batch)
    batch.spec_state_indices_tensor = _with_records(batch.spec_state_indices_tensor[:, 0])
    batch.num_accepted_tokens = torch.zeros_like(batch.num_accepted_tokens)  # The commit leaves no records.
    if batch.num_prefills:
        batch.gdn_num_reqs = batch.num_spec_decodes + batch.num_prefills
        drafting = batch.recoverssm_commit.request_indices.long()
        is_drafting = torch.zeros(batch.gdn_num_reqs, device=drafting.device).index_fill_(0, drafting, 1)
        batch.spec_sequence_indices = drafting
        batch.non_spec_sequence_indices = is_drafting.argsort(stable=True)[: batch.num_prefills]
    return batch


def _with_records(slots: Tensor) -> Tensor:
    return torch.stack([slots, torch.arange(len(slots), dtype=slots.dtype, device=slots.device)], dim=1)


def _pools_of(layers: Sequence[Any]) -> list[Tensor]:
    return [pool for layer in layers for pool in (*layer.kv_cache, layer.record_pool)]


class Commit:
    """In place of `KDARecoverSSMCommitContext`, for the layers of one cache group."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._bound = _pools_of(layers)
        self._cores = [layer.core(layer.record_pool) for layer in layers]
        self._pools = record_pools(self._cores)
        self._mover: StateCopy | None = None

    @classmethod
    def create(cls, layers: Sequence[Any], *, spec_query_len: int, max_num_reqs: int) -> Self:
        return cls(layers)

    def is_bound_to(self, layers: Sequence[Any]) -> bool:
        """vllm-ascend asks in each step, and makes a new one if the layers have got other pools."""
        return list(map(id, _pools_of(layers))) == list(map(id, self._bound))

    def commit(
        self,
        num_accepted_tokens: Tensor,
        state_indices: Tensor,
        query_start_loc: Tensor,
        request_indices: Tensor | None = None,
        block_table: Tensor | None = None,
        num_computed_tokens: Tensor | None = None,
        mamba_block_size: int | None = None,
    ) -> None:
        """`state_indices` and `query_start_loc` list the drafting rows, and the other tensors all rows."""
        rows = slice(len(state_indices)) if request_indices is None else request_indices
        lengths = query_start_loc.diff()
        accepted = num_accepted_tokens[rows].minimum(lengths)
        if block_table is None or num_computed_tokens is None or mamba_block_size is None:
            self._pools.commit(_with_records(state_indices), accepted, NULL_BLOCK_ID)
            return
        table, cores = block_table[rows], self._cores
        if self._mover is None:
            pools = [core.conv_pool for core in cores], [core.state_pool for core in cores]
            self._mover = StateCopy(*pools, [table] * len(cores), mamba_block_size, NULL_BLOCK_ID)
        mover = self._mover.with_table(table)
        before = num_computed_tokens[rows]
        requests = torch.arange(len(before), dtype=state_indices.dtype, device=before.device)
        columns = (before + lengths - 1) // mamba_block_size
        commit_across_blocks(
            [(self._pools, table)], mover, requests, requests, columns, accepted, before + accepted
        )
