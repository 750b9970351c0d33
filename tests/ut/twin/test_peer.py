"""Kernels that run on real A3 devices, and that we did not write, give right values in the twin."""

import contextlib
import json
import re
import struct
from pathlib import Path

import pytest
import torch

from tests.support.ops.kda_case import Case, K, assert_close, int32, log_decay, offsets
from vllm_ascend_k3 import twin
from vllm_ascend_k3.bench.cases.ascendc import CASES
from vllm_ascend_k3.bench.cases.work import Tensors
from vllm_ascend_k3.bench.ops import ascend_peers as timed_peer
from vllm_ascend_k3.cli import main
from vllm_ascend_k3.twin import peer


def reports_on(operator_type, *tensors, **attributes):
    """Each report as its kind, and the innermost line of each access."""
    try:
        peer.operator(operator_type)(*tensors, **attributes)
    except twin.TwinError as error:
        return {(text.split(":")[0], *map(int, re.findall(r" at \S+:(\d+)", text))) for text in error.reports}
    return set()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2, 70, 3, 128), (1, 5, 4, 3)])
def test_layout_swap(dtype, shape):
    x = torch.randn(shape).to(dtype)
    y = x.new_empty(x.transpose(1, 2).shape)
    assert not reports_on("KdaLayoutSwap12", [x, None], [y])
    assert torch.equal(y, x.transpose(1, 2))


@pytest.mark.parametrize(("form", "lengths"), [("bounded", [70, 3]), ("given", [80])])
def test_gate_cumsum(form, lengths):
    case = Case.random(sum(lengths), 2, form)
    out, raw = torch.empty(case.g.shape), form == "bounded"
    inputs = (
        [case.g, case.A_log, case.dt_bias, offsets(lengths).long()] if raw else [case.g, None, None, None]
    )
    options = dict(chunk_size=64, use_gate_in_kernel=raw, safe_gate=raw, lower_bound=-5, layout="TND")
    assert not reports_on("KdaGateCumsum", inputs, [out], **options)
    # Its sums are logarithms to base 2.
    g = log_decay(case.g, case.A_log, case.dt_bias, form) / torch.tensor(2.0).log()
    want = torch.cat([chunk.cumsum(0) for each in g.split(lengths) for chunk in each.split(64)])
    torch.testing.assert_close(out.double(), want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("form", "heads"), [("bounded", 8), ("softplus", 3), ("given", 32)])
def test_recurrent_kda(form, heads):
    lengths, slots = [3, 1], int32([[4, 0, 2], [1, 3, 3]])
    case = Case.random(4, heads, form)
    pool = case.states(5)
    before, out, options = pool.clone(), torch.empty_like(case.v), case.options
    gate = [options.pop("A_log"), options.pop("dt_bias")]
    inputs = [
        *case.inputs,
        pool,
        offsets(lengths),
        slots,
        *(gate if form != "given" else [None] * 2),
        int32([2, 1]),
    ]
    reports = reports_on(
        "RecurrentKda", inputs, [out, pool, pool], layout="TND", scale=K**-0.5, state_v_first=True, **options
    )
    for tokens, first, last in ((slice(0, 3), 0, 2), (slice(3, 4), 1, 1)):
        want, state = case[tokens].definition(before[first])
        assert_close(out[tokens], want)
        assert_close(pool[last], state)
    # docs/source/twin.md explains both.
    assert reports == {("missing barrier on pipe V", 636, 712), ("missing barrier on pipe V", 706, 583)}


def test_the_benchmark_gives_the_peer_the_work_that_ours_gets(monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_K3_BACKEND", "torch")
    (case,) = (case for case in CASES if (case.op, case.name) == ("recurrent_kda", "b1_h6_t8"))
    work = case.work(Tensors("cpu", filled=True))
    pool = work.arguments["initial_state"].clone()
    out = timed_peer.recurrent_kda(**work.arguments | {"initial_state": pool})
    assert_close(out, work.function(**work.arguments).double())
    assert_close(pool, work.arguments["initial_state"].double())


def test_bench_ops_lists_the_peer_beside_ours(capsys):
    main(["bench", "ops", "--peer", "--soc", "a3", "--op", "recurrent_kda", "--case", "b1_h6_t1", "--json"])
    ours, theirs = json.loads(capsys.readouterr().out)
    assert (ours["backend"], theirs["backend"], theirs["kind"]) == ("ascendc", "vllm-ascend", "modelled")
    assert theirs["time_us"] > theirs["limit_us"] == ours["limit_us"]


@pytest.fixture(scope="module")
def catlass():
    include = peer.sources(peer.KDA_VERSION) / "third_party/catlass/include"
    defines = peer.catlass_defines(include, "block_mmad_pingpong")
    return twin.Kernels(Path(__file__).parent / "catlass/matmul.cpp", include=[include], defines=defines)


@pytest.mark.parametrize(("kernel", "dtype"), [("by_rows", torch.float16), ("by_columns", torch.bfloat16)])
@pytest.mark.parametrize(("m", "n", "k"), [(192, 208, 320), (70, 100, 150)])
def test_catlass_matmul(catlass, kernel, dtype, m, n, k):
    # Small integers, so that every sum is exact until it is rounded once.
    a, b = torch.randint(-8, 8, (m, k)).to(dtype), torch.randint(-8, 8, (k, n)).to(dtype)
    stored = [x if kernel == "by_rows" else x.T.contiguous() for x in (a, b)]
    c = torch.empty(m, n, dtype=dtype)
    inputs, tiling = dict(zip("ab", stored, strict=True)), struct.pack("3I", m, n, k)
    # It rounds m up to whole fractals. docs/source/twin.md explains why that is reported.
    padded = pytest.raises(twin.TwinError, match=r"uninitialised: L0A\+\d+ holds no defined value")
    with padded if kernel == "by_rows" and m % 16 else contextlib.nullcontext() as caught:
        catlass.launch(kernel, inputs, {"c": c}, blocks=2, tiling=tiling)
    assert caught is None or len(caught.value.reports) == 1
    assert torch.equal(c, (a.double() @ b.double()).to(dtype))
