"""The operators as torch's dispatcher and compiler see them."""

import inspect
import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.ops import argument_cases
from tests.support.ops.kda_case import Case, assert_close, int32, offsets
from vllm_ascend_k3 import ops
from vllm_ascend_k3.ops import policy

OPS = torch.ops.vllm_ascend_k3


def calls():
    case = Case.random(5, 2)
    cu_seqlens = offsets([2, 3])
    chunk, options = (*case.inputs, 0.1, 64, "TND"), dict(case.options, cu_seqlens=cu_seqlens)
    return {
        "recurrent": (
            OPS.npu_recurrent_kda,
            (*case.inputs, case.states(3), cu_seqlens, int32([0, 0, 2, 2, 2])),
            case.options,
        ),
        "chunk": (
            OPS.npu_chunk_kda_fwd,
            chunk,
            dict(options, initial_state=case.states(2), output_final_state=True, state_v_first=False),
        ),
        "chunk-pool": (
            OPS.npu_chunk_kda_fwd,
            chunk,
            dict(options, state_pool=case.states(3), state_indices=int32([2, 0])),
        ),
        "cumsum": (OPS.npu_kda_gate_cumsum, (case.g, 64), dict(cu_seqlens=cu_seqlens)),
        "swap": (OPS.npu_kda_layout_swap12, (case.g,), {}),
    }


@pytest.mark.parametrize("name", calls())
@pytest.mark.parametrize("backend", ["ascendc-a3", "torch"], indirect=True)
def test_opcheck(backend, name):
    assert set(torch.library.opcheck(*calls()[name]).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", [f"npu_{name}" for name in policy.operators()])
@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_torch_ops_takes_the_functions_arguments_by_name_or_position(backend, seeded, name):
    function, registered = getattr(ops, name), getattr(OPS, name)
    defaults = {key: x.default for key, x in inspect.signature(function).parameters.items()}
    arguments = defaults | getattr(argument_cases, name)()[0][0]

    def effects(call):
        copy = tree_map_only(torch.Tensor, torch.clone, arguments)
        return [x.float() for x in tree_leaves((call(copy), copy)) if torch.is_tensor(x) and x.numel()]

    want = effects(lambda a: function(**a))
    for call in (lambda a: registered(**a), lambda a: registered(*a.values())):
        torch.testing.assert_close(effects(call), want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_a_compiled_function_takes_a_list_of_offsets_and_gives_none_for_an_absent_result(backend):
    case = Case.random(5, 1)
    options = dict(case.options, cu_seqlens=[0, 2, 5])

    @torch.compile(backend="aot_eager", fullgraph=True)
    def prefill():
        return ops.npu_chunk_kda_fwd(*case.inputs, 128**-0.5, 64, "TND", **options)

    out, state = prefill()
    assert state is None
    assert_close(out[2:], case[2:].definition()[0])


def test_a_compiled_function_updates_a_strided_pool(backend):
    case = Case.random(3, 2)
    pool = case.states(4)[1::2]
    want, want_state = case.definition(pool[1])

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(pool, cu_seqlens, slots):
        return ops.npu_recurrent_kda(*case.inputs, pool, cu_seqlens, slots, **case.options)

    assert_close(step(pool, offsets([3]), int32([1, 1, 1])), want)
    assert_close(pool[1], want_state)


def test_the_operators_do_not_import_vllm():
    program = "import sys, vllm_ascend_k3.ops; sys.exit('vllm' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
