"""Replay's commit: a decode without tokens, which folds the accepted records into the states."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch
from vllm_ascend_k3.ops.kda.decode import checked_step
from vllm_ascend_k3.ops.kda.operands import DecodeStep, StatePool
from vllm_ascend_k3.ops.layer_tensors import alike, kda_pools
from vllm_ascend_k3.ops.library import has_values

_ANY_EPSILON = 1e-5
_Decode = Callable[[DecodeStep, StatePool, Tensor], None]


class RecordPools:
    """The pools of layers that share their slots, for convolutions with so many `taps`.

    Looking at each layer takes most of a call's time on the host, so a server keeps this object.
    """

    def __init__(
        self,
        conv_pools: Sequence[Tensor],
        state_pools: Sequence[Tensor],
        record_pools: Sequence[Tensor],
        taps: int,
    ) -> None:
        pools = kda_pools(conv_pools, state_pools)
        layers, device = len(conv_pools), conv_pools[0].device
        axes = "slots", "H", "3", "steps", "D"
        self._layers = *pools, alike("record_pools", record_pools, layers, checks.FLOAT32, device, axes)
        # The decode wants a row of padding and weights, although it reads none of them.
        _, heads, _, dim = state_pools[0].shape
        qkv, gate = conv_pools[0].new_zeros(1, 3 * heads * dim), conv_pools[0].new_zeros(1, heads, dim)
        shapes = (taps, 3 * heads * dim), (dim,), (heads,), (heads * dim,)
        weights = [torch.zeros(shape, dtype=torch.float32, device=device) for shape in shapes]
        self._unread, self._out = [qkv, gate, gate[..., 0].clone(), gate, *weights], torch.empty_like(gate)

    def commit(self, slots: Tensor, accepted: Tensor, null_slot: int) -> None:
        """Folds each row's first `accepted` records into its state, in all layers.

        `slots` is [N, 2], with the slot of the state and that of the records.
        """
        conv_pool, state_pool, records = (pools[0] for pools in self._layers)
        qkv, gate, beta, output_gate, conv_weight, norm_weight, A_log, dt_bias = self._unread
        step, pool, spec = checked_step(
            qkv, gate, beta, output_gate, conv_weight, norm_weight, A_log, dt_bias, conv_pool, state_pool,
            slots.new_zeros(len(slots) + 1), slots, accepted, records, None, _ANY_EPSILON, null_slot,
        )  # fmt: skip
        if has_values(self._out):
            dispatch.launch(
                "kda_decode", gate.device, spec, replace(step, layers=self._layers), pool, self._out
            )


def layer_by_layer(kda_decode: _Decode) -> _Decode:
    """For a backend whose kernel takes the pools of one layer."""

    @functools.wraps(kda_decode)
    def with_layers(step: DecodeStep, pool: StatePool, out: Tensor) -> None:
        if step.layers is None:
            kda_decode(step, pool, out)
            return
        for conv_pool, states, records in zip(*step.layers, strict=True):
            kda_decode(
                replace(step, conv_pool=conv_pool, records=records, layers=None),
                replace(pool, states=states),
                out,
            )

    return with_layers
