"""What only the triton backend does: when it is chosen, and graphs and large sizes on a GPU."""

import logging
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support.ops.decode_case import Layer, Request
from tests.support.ops.kda_case import (
    Case,
    K,
    assert_close,
    assert_sequences,
    int32,
    offsets,
    relative_error,
    to_gpu,
)
from tests.support.ops.triton_backend import ON_GPU
from vllm_ascend_k3 import ops
from vllm_ascend_k3.ops import dispatch
from vllm_ascend_k3.ops.errors import NotLaunchedError
from vllm_ascend_k3.ops.triton import launch, settings

on_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
both = pytest.mark.parametrize("operator", ["chunk", "recurrent"])


@pytest.fixture(autouse=True)
def no_backend_named(monkeypatch):
    monkeypatch.delenv("VLLM_ASCEND_K3_BACKEND", raising=False)


@pytest.mark.parametrize(("device", "want"), [("cuda", "triton"), ("cpu", "torch")])
def test_it_comes_before_torch_except_on_the_cpu(monkeypatch, device, want):
    monkeypatch.setattr("vllm_ascend_k3.ops.ascendc.twin.is_built", lambda soc: False)
    assert (
        dispatch.choose("chunk_kda_fwd", device, dict(dtype=torch.bfloat16, k_dim=K, v_dim=K)).backend == want
    )


def test_other_dtypes_go_to_torch():
    choice = dispatch.choose("chunk_kda_fwd", "cuda", dict(dtype=torch.float16, k_dim=K, v_dim=K))
    assert choice.backend == "torch"
    assert "triton cannot serve this: q, k and v are torch.float16" in choice.fallback


def test_an_operator_that_it_lacks_passes_it_over_in_silence(monkeypatch, caplog):
    monkeypatch.setenv("VLLM_ASCEND_K3_BACKEND", "triton")
    monkeypatch.setattr("vllm_ascend_k3.ops.ascendc.twin.is_built", lambda soc: False)
    x = torch.randn(1, 3, 2, K, device="cuda" if ON_GPU else "cpu")
    with caplog.at_level(logging.WARNING):
        assert torch.equal(ops.npu_kda_layout_swap12(x), x.transpose(1, 2))
    assert "triton" not in caplog.text


def test_the_cpu_without_the_interpreter_is_refused():
    program = "from vllm_ascend_k3.ops import dispatch; dispatch.choose('chunk_kda_fwd', 'cpu', None)"
    settings = os.environ | {"VLLM_ASCEND_K3_BACKEND": "triton", "TRITON_INTERPRET": "0"}
    result = subprocess.run([sys.executable, "-c", program], env=settings, capture_output=True, text=True)
    assert "start the process with TRITON_INTERPRET=1" in result.stderr


class TooLarge:
    def __init__(self, name):
        self.__name__ = name

    def __getitem__(self, grid):
        raise triton.OutOfResources(300_000, 200_000, "shared memory")


@pytest.mark.skipif(ON_GPU, reason="the tensors are on the CPU")
def test_a_kernel_that_does_not_compile_leaves_the_call_to_torch(monkeypatch, caplog):
    monkeypatch.setenv("VLLM_ASCEND_K3_PRIORITY", "triton,torch")
    monkeypatch.setattr("vllm_ascend_k3.ops.dispatch._not_launched", {})
    monkeypatch.setattr("vllm_ascend_k3.ops.kda.triton.recurrences.scan", TooLarge("scan"))
    case = Case.random(70, 1)
    before = case.states(1)
    pool = before.clone()
    # The two kernels before it have run by then.
    out = case.through_pool("chunk", pool, offsets([70]), int32([0]))
    assert_sequences(case, before, [0, 70], [0], out, pool)
    assert "its kernel scan does not compile: out of resource: shared memory" in caplog.text


@pytest.mark.skipif(ON_GPU, reason="the tensors are on the CPU")
def test_a_fused_prefill_that_does_not_compile_is_found_before_a_state_changes(monkeypatch, caplog):
    monkeypatch.setenv("VLLM_ASCEND_K3_PRIORITY", "triton,torch")
    monkeypatch.setattr("vllm_ascend_k3.ops.dispatch._not_launched", {})
    monkeypatch.setattr(settings, "INTERPRETER", replace(settings.INTERPRETER, hopper=True))
    monkeypatch.setattr("vllm_ascend_k3.ops.kda.triton.fused.fused", TooLarge("fused"))
    # Both ways are launched for this shape, and the plan would leave these lengths to `scan`.
    case, bounds = Case.random(500, 1), [0, 497, 498, 499, 500]
    before = case.states(4)
    pool = before.clone()
    out = case.through_pool("chunk", pool, int32(bounds), int32(range(4)))
    assert_sequences(case, before, bounds, range(4), out, pool)
    assert "its kernel fused does not compile" in caplog.text


def test_a_crash_of_the_compiler_counts_as_not_launched_and_one_of_the_launch_does_not():
    def crash(*arguments):
        raise RuntimeError("crashed")

    class Kernel:
        __name__ = "scan"

        def __init__(self, start):
            self.start = start

        def __getitem__(self, grid):
            return self.start

    with pytest.MonkeyPatch.context() as patch, pytest.raises(NotLaunchedError, match="not compile: crashed"):
        patch.setattr(sys.modules[triton.compile.__module__], "make_backend", crash)
        launch.run(Kernel(triton.compile), (1,), torch.device("cpu"), None, GPUTarget("cuda", 90, 32))
    with pytest.raises(RuntimeError, match=r"^crashed$") as caught:
        launch.run(Kernel(crash), (1,), torch.device("cpu"))
    assert not isinstance(caught.value, NotLaunchedError)


@pytest.mark.skipif(ON_GPU, reason="the tensors are on the CPU")
def test_only_the_calls_that_need_too_many_programs_go_to_torch(monkeypatch, caplog):
    monkeypatch.setenv("VLLM_ASCEND_K3_PRIORITY", "triton,torch")
    monkeypatch.setattr(settings, "INTERPRETER", replace(settings.NPU, most_programs=4))

    def backend_of(bounds):
        case, slots, counts = Case.random(bounds[-1], 1), range(len(bounds) - 1), Counter(ops.launch_counts())
        before = case.states(3)
        pool = before.clone()
        out = case.through_pool("chunk", pool, int32(bounds), int32(slots))
        assert_sequences(case, before, bounds, slots, out, pool)
        [(_, backend)] = Counter(ops.launch_counts()) - counts
        return backend

    # Three sequences fit `prepare`, which has run by the time that `scan` is refused.
    assert [backend_of(x) for x in ([0, 1, 2, 3], [0, 5], [0, 2, 4, 6])] == ["torch", "triton", "torch"]
    assert caplog.text.count("its kernel scan would need more than 4 programs") == 1
    monkeypatch.setenv("VLLM_ASCEND_K3_BACKEND", "triton")
    with pytest.raises(ValueError, match="more than 4 programs"):
        backend_of([0, 1, 2, 3])


@on_gpu
@pytest.mark.parametrize(
    ("operator", "length", "replays"),
    [
        ("chunk", 300, [[1500, 7, 333], [], [1] * 8, [300] * 8]),
        ("recurrent", 2, [[1, 2, 1], [], [2] * 8]),
    ],
)
def test_a_graph_replays_on_fresh_inputs_with_fewer_live_rows(operator, length, replays):
    held = to_gpu(Case.random(8 * length, 2))
    pool, cu_seqlens, slots = held.states(9).cuda(), offsets([length] * 8).cuda(), int32(range(8)).cuda()
    held.through_pool(operator, pool, cu_seqlens, slots)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = held.through_pool(operator, pool, cu_seqlens, slots)

    for seed, lengths in enumerate(replays, 1):
        case, live = Case.random(8 * length, 2, seed=seed), len(lengths)
        before, bounds, chosen = case.states(9), offsets(lengths).tolist(), torch.randperm(9)[:live].tolist()
        for x in case.inputs:
            x[bounds[-1] :] = torch.nan
        for name in ("q", "k", "v", "g", "beta", "A_log", "dt_bias"):
            getattr(held, name).copy_(getattr(case, name))
        cu_seqlens.copy_(int32([*bounds, -7, 0, bounds[-1] + 1, 3, 2**31 - 1, 5, 0, 1][:9]))
        slots.copy_(int32([*chosen, -1, 9, -1, 2**31 - 1, -5, -1, -1, -1][:8]))
        pool.copy_(before)
        out.fill_(torch.nan)
        graph.replay()
        assert_sequences(case, before, bounds, chosen, out, pool)


@on_gpu
@pytest.mark.parametrize(
    ("operator", "lengths", "shape"),
    [
        ("chunk", [5000, 0, 3, 700], dict(heads=2)),
        ("chunk", [4100], dict(heads=4, key_heads=2, v_dim=256, form="softplus")),
        ("chunk", [n * 7 % 45 for n in range(150)], dict(heads=2)),
        ("recurrent", [n % 3 for n in range(600)], dict(heads=2)),
    ],
)
def test_long_sequences_and_large_batches(operator, lengths, shape):
    case = Case.random(sum(lengths) + 11, **shape)
    before, bounds, slots = case.states(len(lengths)), offsets(lengths), torch.randperm(len(lengths))
    pool = before.cuda()
    out = to_gpu(case).through_pool(operator, pool, bounds.cuda(), slots.cuda())
    assert_sequences(case, before, bounds.tolist(), slots.tolist(), out, pool)


@on_gpu
def test_inputs_output_and_workspace_past_two_to_the_31_elements():
    heads, tokens, live = 96, 2**31 // (96 * K) + 200, 70
    case = Case.random(live, heads)
    held = to_gpu(case)
    for name in ("q", "k", "v", "g", "beta"):
        tail = getattr(held, name)
        setattr(held, name, tail.new_empty(tokens, *tail.shape[1:]))
        getattr(held, name)[-live:] = tail
    before = case.states(1)
    for operator in ("chunk", "recurrent"):
        pool = before.cuda()
        out = held.through_pool(operator, pool, int32([tokens - live, tokens]).cuda(), int32([0]).cuda())
        assert_sequences(case, before, [0, live], [0], out[-live:], pool)
        assert not out[:-live].any()


@on_gpu
@pytest.mark.parametrize(
    ("steps", "taps", "dtype", "lower_bound"), [(5, 2, torch.float32, -2.0), (16, 8, torch.float16, -5.0)]
)
def test_a_graph_of_replay_steps_agrees_with_torch(seeded, monkeypatch, steps, taps, dtype, lower_bound):
    layer, rows = Layer(3, 41, steps, replay=True), 40
    layer.conv_weight = 0.5 * torch.randn(taps, 3 * layer.width)
    layer.conv_states = torch.randn(rows + 1, taps - 2 + steps, 3 * layer.width).to(dtype)
    given = layer.arguments(layer.project(rows * steps).to(dtype), [0] * rows, range(rows))
    given = [*given, torch.zeros(rows, dtype=torch.int32), layer.records]
    held = [x.cuda() for x in given]

    def decode(*arguments):
        options = dict(num_accepted_tokens=arguments[-2], record_pool=arguments[-1], lower_bound=lower_bound)
        return ops.npu_kda_decode(*arguments[:-2], **options)

    decode(*held)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = decode(*held)
    monkeypatch.setenv("VLLM_ASCEND_K3_BACKEND", "torch")
    for live in (40, 33, 2):
        lengths = torch.randint(steps + 1, (rows,))
        given[10].copy_(offsets(lengths.tolist()))
        given[11][live:] = -1
        for index in (10, 11, 12):
            held[index].copy_(given[index])
        out.fill_(torch.nan)
        graph.replay()
        assert_close(out.cpu(), decode(*given).double())
        assert torch.equal(held[8].cpu(), given[8])
        assert relative_error(held[9].cpu(), given[9].double()) < 1e-4
        given[12].copy_(torch.rand(rows) * (lengths + 1))


@on_gpu
def test_records_whose_parts_lie_two_to_the_30_elements_apart():
    layer, held = Layer(1, 1, 2, replay=True), torch.empty(2**32 + 2 * K, device="cuda")
    # In the middle of the buffer, so that an offset which wraps stays inside it.
    records = held.as_strided(layer.records.shape, (2 * K, 2 * K, 2**30, K, 1), 2**31).zero_()
    held[: 2 * K] = 0
    projected = layer.project(2)
    arguments = [x.cuda() for x in layer.arguments(projected, [2], [0])]
    assert_close(
        ops.npu_kda_decode(*arguments, record_pool=records).cpu(), Request(layer, 0).step(projected, 2)
    )
    assert records.all() and not held[: 2 * K].any()
