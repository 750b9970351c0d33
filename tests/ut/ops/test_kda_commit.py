"""Replay's commit for several layers at once, against each layer's float64 definition."""

import pytest
import torch

from tests.support.ops.decode_case import Layer, Request
from tests.support.ops.kda_case import assert_close, int32
from vllm_ascend_k3 import ops
from vllm_ascend_k3.ops.kda.commit import RecordPools


def pools_of(layers):
    return RecordPools(*zip(*((x.conv_states, x.states, x.records) for x in layers), strict=True), taps=4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_launch_commits_every_layer(backend, dtype):
    layers = [Layer(2, 4, 3, replay=True, dtype=dtype) for _ in range(3)]
    slots, accepted, requests = [[3, 0], [0, 1], [1, 2], [2, 3]], [3, 2, 1, 0], []
    for index, layer in enumerate(layers):
        torch.manual_seed(index)  # Each layer starts from the same seed.
        layer.states.normal_(std=0.1)
        requests.append([Request(layer, slot) for slot, _ in slots])
        projected = layer.project(12)
        layer.decode(projected, [3] * 4, slots, null_slot=0)
        for row in (0, 2):  # The second row is padding, and the last has nothing to commit.
            requests[-1][row].step(projected[3 * row : 3 * row + 3], accepted[row])
    untouched = [layer.states[[0, 2]] for layer in layers]

    before = sum(ops.launch_counts().values())
    pools_of(layers).commit(int32(slots), int32(accepted), null_slot=0)
    assert sum(ops.launch_counts().values()) == before + 1
    for layer, of_layer, states in zip(layers, requests, untouched, strict=True):
        assert torch.equal(layer.states[[0, 2]], states)
        for row in (0, 2):
            assert_close(layer.states[slots[row][0]], of_layer[row].state)
            assert torch.equal(layer.conv_states[slots[row][0], :3], of_layer[row].conv_state)


def test_layers_of_different_shapes_are_refused():
    with pytest.raises(ValueError, match=r"conv_pools\[1\]: .* the layout of the first"):
        pools_of([Layer(1, slots, 2, replay=True) for slots in (2, 3)])
