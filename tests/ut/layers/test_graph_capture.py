"""A traced step, like a captured graph, keeps every Python value and reads only its tensors anew."""

from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support.kda_projections import DIM, HEADS, projections
from tests.support.ops.kda_case import int32
from vllm_ascend_k3.layers.kda import KdaCore
from vllm_ascend_k3.layers.kda_step import Decodes, KdaStep
from vllm_ascend_k3.layers.state_copy import StateCopy
from vllm_ascend_k3.spec_decode.replay import commit_across_blocks, record_pools

ROWS, LIVE = 8, 3


def core_for(steps, replay, device="cpu"):
    slots = 1 + ROWS * steps
    with torch.device(device):
        weights = (
            torch.randn(4, 3 * HEADS * DIM),
            torch.randn(DIM),
            1e-5,
            torch.zeros(HEADS),
            torch.randn(HEADS * DIM),
        )
        pools = torch.randn(slots, 2 + steps, 3 * HEADS * DIM).bfloat16(), torch.randn(slots, HEADS, DIM, DIM)
        return KdaCore(*weights, -5.0, *pools, torch.zeros(ROWS, HEADS, 3, steps, DIM) if replay else None)


@pytest.mark.parametrize(("steps", "replay"), [(1, False), (3, False), (3, True)])
def test_a_capture_of_eight_rows_replays_three_with_garbage_behind_them(steps, replay):
    core = core_for(steps, replay)
    slots = torch.randperm(ROWS * steps).int().view(ROWS, steps) + 1
    slots = torch.stack([slots[:, 0], torch.arange(ROWS).int()], dim=1) if replay else slots
    offsets, accepted = steps * torch.arange(ROWS + 1).int(), int32([0 if replay else 1] * ROWS)

    def step(core, inputs, *decodes):
        return core(*inputs, KdaStep(Decodes(*decodes)))

    graph = make_fx(lambda *args: step(core, *args))(
        list(projections(ROWS * steps, torch.bfloat16)), offsets, slots, accepted
    )
    eager = replace(
        core, **{name: x.clone() for name, x in vars(core).items() if "pool" in name and x is not None}
    )

    inputs, tokens = list(projections(ROWS * steps, torch.bfloat16)), LIVE * steps - (steps > 1)
    for x in inputs:
        x[tokens:] = torch.nan
    offsets, slots = offsets.clamp(max=tokens), slots.flip(0)  # The dead rows keep stale, valid slots.
    accepted = int32([0] * ROWS if replay else [steps, 1, steps, 99, -7, 1, 1, 1])
    out = graph(inputs, offsets, slots, accepted)
    live = [x[:tokens] for x in inputs], offsets[: LIVE + 1], slots[:LIVE], accepted[:LIVE]
    assert torch.equal(out[:tokens], step(eager, *live)) and not out[tokens:].any()
    assert torch.equal(core.state_pool, eager.state_pool) and torch.equal(core.conv_pool, eager.conv_pool)


def test_moving_and_committing_states_reads_no_value_back():
    """Meta tensors have no values, so a read or a data-dependent shape would raise."""
    core = core_for(3, replay=True, device="meta")
    with torch.device("meta"):
        table, requests = torch.zeros(ROWS, 4).int(), torch.zeros(LIVE).long()
        columns, accepted, computed = torch.zeros(3, ROWS).int()
    mover = StateCopy([core.conv_pool], [core.state_pool], [table], 128, 0)
    mover.enter_columns(requests, columns.clone(), columns, accepted)
    mover.save_block_ends(requests, columns, accepted, computed)
    commit_across_blocks(
        [(record_pools([core]), table)], mover, requests, requests.int(), columns, accepted, computed
    )
    assert columns.is_meta and columns.shape == (ROWS,)
