"""A change of any argument of any operator changes what the call returns or writes, or is refused."""

import inspect
from types import NoneType
from typing import get_args

import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.ops import argument_cases
from tests.support.ops.backends import select
from vllm_ascend_k3 import ops
from vllm_ascend_k3.ops import ascendc, policy

OPERATORS = [name for name in ops.__all__ if name.startswith("npu_")]


def always(call):
    return True


# The calls in which an argument may have no effect.
EXCEPTIONS = {
    # Every chunk size gives the same recurrence, and vllm-ascend's signature requires one.
    ("npu_chunk_kda_fwd", "chunk_size"): always,
    # There is no state to lay out. A caller whose state is optional passes the same value either way.
    ("npu_chunk_kda_fwd", "state_v_first"): lambda call: (
        call["state_pool"] is None and call["initial_state"] is None and not call["output_final_state"]
    ),
    # Its default is True, so with a given log decay neither value can be refused.
    ("npu_recurrent_kda", "safe_gate"): lambda call: not call["use_gate_in_kernel"],
    # It only orders the calls of a compiled graph.
    ("npu_kda_layout_swap12", "dependency"): always,
    # It only says how to share out the work.
    ("npu_mla_decode", "cu_seqlens_k"): always,
    # They are written and never read.
    ("npu_mla_prolog_v3", "kv_cache"): always,
    ("npu_mla_prolog_v3", "kr_cache"): always,
    ("npu_kda_decode", "record_pool"): lambda call: call["num_accepted_tokens"] is None,
}


def newest_chip(operator):
    return max(ascendc.socs_of(operator.removeprefix("npu_")), default="")


def other_values(value, listed):
    if isinstance(value, bool):
        yield not value
    elif isinstance(value, float) and not listed:
        yield value / 2
    elif isinstance(value, Tensor) and value.is_floating_point():
        yield value * (0.2 + 0.6 * torch.rand_like(value))
        return
    yield from (x for x in listed if x is not value and (isinstance(x, Tensor | list) or x != value))


def effects(function, call):
    """What a call returns and what it writes, bit for bit. None if it is refused."""
    copy = tree_map_only(Tensor, torch.clone, call)
    try:
        returned = function(**copy)
    except ValueError:
        returned = ValueError
    pairs = zip(tree_leaves(call), tree_leaves(copy), strict=True)
    tensors = [(old, new) for old, new in pairs if isinstance(new, Tensor)]
    written = [new.where(new != old, 0) for old, new in tensors if not new.equal(old)]
    if returned is ValueError:
        assert not written
        return None
    results = [x for x in (*tree_leaves(returned), *written) if x is not None]
    return [(x.dtype, x.shape, x.flatten().view(torch.uint8).numpy().tobytes()) for x in results]


def neighbours(call, parameters):
    """With one flag turned over or one tensor left out, which is when another argument may lose its use."""
    for name, value in call.items():
        if isinstance(value, bool):
            yield call | {name: not value}
        elif isinstance(value, Tensor) and NoneType in get_args(parameters[name].annotation):
            yield call | {name: None}


@pytest.mark.parametrize(
    ("operator", "name"),
    [
        pytest.param(operator, name, marks=[pytest.mark.long] if name == "triton" else [])
        for operator in OPERATORS
        for name in ("torch", f"ascendc-{newest_chip(operator)}", "triton")
        if name.partition("-")[0] in policy.backends_of(operator.removeprefix("npu_"))
    ],
)
def test_each_argument_counts_or_is_refused(monkeypatch, seeded, operator, name):
    select(monkeypatch, name)
    function = getattr(ops, operator)
    parameters = inspect.signature(function).parameters
    calls, listed = getattr(argument_cases, operator)()
    calls = [{key: x.default for key, x in parameters.items()} | call for call in calls]
    assert all(effects(function, call) for call in calls)
    if name == "torch":  # The checks are the same for every backend, and this is the quick one.
        calls += [neighbour for call in calls for neighbour in neighbours(call, parameters)]

    tried, ignored = set(), set()
    for call in calls:
        if (before := effects(function, call)) is None:
            continue
        for key in parameters:
            for value in other_values(call[key], listed.get(key, [])):
                tried.add(key)
                excused = (operator, key) in EXCEPTIONS and EXCEPTIONS[operator, key](call)
                if not excused and effects(function, call | {key: value}) == before:
                    ignored.add(key)
    assert tried == set(parameters)
    assert not ignored
