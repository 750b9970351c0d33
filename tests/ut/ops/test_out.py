"""`out=`: the same bits as without it, in the caller's buffer and nowhere else."""

import inspect

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.ops import argument_cases
from tests.support.ops.backends import select
from vllm_ascend_k3 import ops
from vllm_ascend_k3.ops import ascendc, policy

OPERATORS = [
    name for name in policy.operators() if "out" in inspect.signature(getattr(ops, f"npu_{name}")).parameters
]


def cloned(arguments):
    return tree_map_only(torch.Tensor, torch.clone, arguments)


def case_of(operator):
    """The function, a call whose first sequence is padding, its output, and the arguments that it leaves."""
    function, (calls, listed) = getattr(ops, f"npu_{operator}"), getattr(argument_cases, f"npu_{operator}")()
    arguments = calls[0] | ({"null_slot": 0} if "null_slot" in listed else {})
    after = cloned(arguments)
    return function, arguments, tree_leaves(function(**after))[0], after


def assert_equal(got, want):
    got, want = ([x for x in tree_leaves(tree) if torch.is_tensor(x)] for tree in (got, want))
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("operator", "name"),
    [
        pytest.param(operator, name, marks=[pytest.mark.long] if name == "triton" else [])
        for operator in OPERATORS
        for name in ("ascendc-a3", "ascendc-a5", "triton", "torch")
        if name.partition("-")[0] in policy.backends_of(operator)
        and name.partition("-")[2] in ("", *ascendc.socs_of(operator))
    ],
)
def test_the_output_goes_into_a_slice_of_a_buffer(monkeypatch, seeded, operator, name):
    select(monkeypatch, name)
    function, arguments, want, after = case_of(operator)
    guard = torch.full_like(want, torch.nan)
    buffer = torch.stack([guard] * 3)
    out = buffer[1]
    assert tree_leaves(function(**arguments, out=out))[0] is out
    assert_equal((buffer, arguments), (torch.stack([guard, want, guard]), after))


@pytest.mark.parametrize("operator", OPERATORS)
def test_a_wrong_buffer_is_refused_before_anything_changes(seeded, operator):
    function, arguments, want, _ = case_of(operator)
    name, first = next(item for item in arguments.items() if torch.is_tensor(item[1]))
    shared = first.new_zeros(first.numel() + want.nbytes)
    arguments[name] = shared[: first.numel()].view_as(first).copy_(first)
    behind = shared[first.numel() :].view(want.dtype)[: want.numel()].view_as(want)
    before = cloned(arguments)
    for out, message in [
        (want.double(), "dtype"),
        (want[None], "shape"),
        (want.to("meta"), "a tensor on meta"),
        (want.mT.contiguous().mT if want.shape[-2] > 1 else want.repeat(1, 2, 1)[:, :1], "strides"),
        (behind.as_strided(want.shape, want.stride(), behind.storage_offset() - 1), f".* overlaps {name}"),
    ]:
        with pytest.raises(ValueError, match=f"^out: got {message}"):
            function(**arguments, out=out)
    assert_equal(arguments, before)
    function(**arguments, out=behind)
    assert_equal(behind, want)


@pytest.mark.parametrize("operator", ["rms_norm", pytest.param("kda_decode", marks=pytest.mark.long)])
def test_opcheck(seeded, operator):
    _, arguments, want, _ = case_of(operator)
    registered = getattr(torch.ops.vllm_ascend_k3, f"npu_{operator}")
    results = torch.library.opcheck(registered, (), arguments | {"out": torch.zeros_like(want)})
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
@pytest.mark.parametrize("operator", ["kda_decode", pytest.param("chunk_kda_fwd", marks=pytest.mark.long)])
def test_a_compiled_function_fills_the_buffer_and_goes_on_from_it(seeded, operator, compiler):
    function, arguments, want, after = case_of(operator)
    buffer = torch.zeros_like(want)[None]

    @torch.compile(backend=compiler, fullgraph=True)
    def step(arguments, buffer):
        result = function(**arguments, out=buffer[0])
        return -(result[0] if isinstance(result, tuple) else result)

    assert_equal((step(arguments, buffer), buffer[0], arguments), (-want, want, after))
