"""A worker with a fault in its second KDA layer."""

import os
from dataclasses import replace

import torch

from vllm_ascend_k3.layers.kda import CHUNK_SIZE, KdaCore
from vllm_ascend_k3.layers.state_copy import StateCopy
from vllm_ascend_k3.platforms.host.worker import HostWorker

FAULT_VARIABLE = "K3_FAULT"
_prefill, _decode, _copy = KdaCore._prefill, KdaCore._decode, StateCopy.copy
_last_state = []


def transposed_state(core, inputs, prefills, null_slot, out):
    _prefill(core, inputs, prefills, null_slot, out)
    slots = prefills.slots.long()
    core.state_pool[slots] = core.state_pool[slots].mT
    return out


def inherited_state(core, inputs, prefills, null_slot, out):
    if _last_state:
        fresh = prefills.slots[~prefills.has_initial_state].long()
        core.state_pool[fresh], core.conv_pool[fresh] = _last_state[0], 0
        prefills = replace(prefills, has_initial_state=torch.ones_like(prefills.has_initial_state))
    _prefill(core, inputs, prefills, null_slot, out)
    _last_state[:] = [core.state_pool[prefills.slots[-1]].clone()]
    return out


def chunk_ends_lost(core, inputs, prefills, null_slot, out):
    _prefill(core, inputs, prefills, null_slot, out)
    out[CHUNK_SIZE - 1 :: CHUNK_SIZE] = 0
    return out


def state_not_stored(core, inputs, decodes, null_slot, out):
    slots = decodes.slots.long()
    before = core.state_pool[slots]
    _decode(core, inputs, decodes, null_slot, out)
    core.state_pool[slots] = before
    return out


def neighbours_state(core, inputs, decodes, null_slot, out):
    if len(decodes.slots) >= 8:
        core.state_pool[decodes.slots[7]] = core.state_pool[decodes.slots[6]].clone()
    return _decode(core, inputs, decodes, null_slot, out)


_PREFILL_FAULTS = {fault.__name__: fault for fault in (transposed_state, inherited_state, chunk_ends_lost)}
_DECODE_FAULTS = {fault.__name__: fault for fault in (state_not_stored, neighbours_state)}


class FaultyWorker(HostWorker):
    def load_model(self, **options):
        super().load_model(**options)
        weight = [x for name, x in self.get_model().named_parameters() if name.endswith("A_log")][1]

        def in_one_layer(fault, sound):
            return lambda core, *arguments: (fault if core.A_log is weight else sound)(core, *arguments)

        def copy_without_one_layer(mover, *arguments, **options):
            lists = {name: getattr(mover, name) for name in ("conv_pools", "state_pools", "block_tables")}
            _copy(
                replace(mover, **{name: [x[0], *x[2:]] for name, x in lists.items()}), *arguments, **options
            )

        name = os.environ[FAULT_VARIABLE]
        if name == "state_not_copied":
            StateCopy.copy = copy_without_one_layer
        elif name in _PREFILL_FAULTS:
            KdaCore._prefill = in_one_layer(_PREFILL_FAULTS[name], _prefill)
        else:
            KdaCore._decode = in_one_layer(_DECODE_FAULTS[name], _decode)
