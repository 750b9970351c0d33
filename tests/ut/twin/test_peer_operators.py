"""vllm-ascend's chunk kernel, and the kernels of 0.35.0rc1 that K3 uses, against float64.

They are called as the benchmark calls them, but with all of the twin's checks.
docs/source/against-vllm-ascend.md explains each report.
"""

import json
import re
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.support.ops import situ_case
from tests.support.ops.kda_case import Case, K, assert_close, int32, offsets
from tests.support.ops.row_case import assert_rounded, normalised
from vllm_ascend_k3 import twin
from vllm_ascend_k3.bench.cases import ascendc, kda, situ, vllm_ascend
from vllm_ascend_k3.bench.ops import ascend_peers
from vllm_ascend_k3.bench.ops.timing import time_case
from vllm_ascend_k3.cli import main
from vllm_ascend_k3.twin import peer

pytestmark = [pytest.mark.slow, pytest.mark.long]
HIDDEN, EPSILON = 7168, 1e-5


@pytest.fixture
def reports(monkeypatch):
    """Collects each report as its kind, and the innermost line of each access."""
    found = set()

    def launch(operator_type, *tensors, **attributes):
        try:
            peer.operator(operator_type)(*tensors, **attributes)
        except twin.TwinError as error:
            for text in error.reports:
                found.add((text.split(":")[0], *map(int, re.findall(r" at \S+:(\d+)", text))))

    monkeypatch.setattr(ascend_peers, "launch", launch)
    torch.manual_seed(0)
    return found


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize(("lengths", "heads"), [([192], 2), ([150, 5, 64], 3)])
def test_chunk_kda(reports, lengths, heads):
    case = Case.random(sum(lengths), heads)
    pool, slots = case.states(4), int32([2, 0, 3][: len(lengths)])
    before, ends = pool.clone(), offsets(lengths)
    out = ascend_peers.chunk_kda_fwd(
        *case.inputs,
        state_pool=pool,
        state_indices=slots,
        cu_seqlens=ends,
        scale=K**-0.5,
        chunk_size=64,
        **case.options,
    )
    for slot, start, end in zip(slots, ends, ends[1:], strict=False):
        want, state = case[start:end].definition(before[slot])
        assert_close(out[start:end], want)
        assert_close(pool[slot], state)
    unwritten = {("uninitialised", 1473), ("uninitialised", 1474)}
    cleared = {("missing barrier on pipe MTE2", *lines) for lines in ((393, 1484), (393, 1544), (422, 1484))}
    assert reports == unwritten | (cleared if any(length % 64 for length in lengths) else set())


def test_the_chunk_kernel_needs_its_exemption_for_two_pipes(monkeypatch):
    monkeypatch.delitem(peer.EXEMPTIONS, "two TPipes")
    monkeypatch.setattr(peer, "operator", peer.operator.__wrapped__)
    (case,) = (case for case in ascendc.CASES if (case.op, case.name) == ("chunk_kda_fwd", "h6_t8192"))
    with pytest.raises(twin.TwinError, match="deadlock: the core has one already"):
        time_case(case, ascend_peers.SUBJECT)


def test_bench_ops_has_a_row_for_each_operator(capsys):
    cases = "h6_t8192", "w3072_t128", "*_t32*", "b2_*"
    ops = "chunk_kda_fwd", "dequant_situ_quant", *{case.op for case in vllm_ascend.CASES}
    main(["bench", "ops", "--peer", "--soc", "a3", "--json", "--op", *ops, "--case", *cases])
    rows = json.loads(capsys.readouterr().out)
    assert {row["op"] for row in rows if row["backend"] == "vllm-ascend"} == set(ops)
    assert all(row["time_us"] > row["limit_us"] for row in rows)


# The tiling shares a token among cores, or groups them, or gives each core its own.
@pytest.mark.parametrize(
    ("tokens", "blocks", "experts", "casts"),
    [
        (2, 4, False, []),
        (16, 8, False, []),
        (16, 4, True, []),
        (100, 1, False, [(321, 332)]),
        (100, 8, False, [(358, 369)]),
    ],
)
def test_attention_residual(reports, tokens, blocks, experts, casts):
    first, delta, routed, bank = *randn(3, tokens, HIDDEN), randn(tokens, 8, HIDDEN)
    weights = {"norm_weight": randn(HIDDEN), "proj_weight": randn(HIDDEN) / 64, "out_weight": randn(HIDDEN)}
    out, total = ascend_peers.attn_residual(
        first, delta, bank, blocks, routed if experts else None, epsilon=EPSILON, **weights
    )
    assert torch.equal(total, first + (delta + routed if experts else delta))
    entries = torch.cat([bank[:, :blocks], total[:, None]], 1).double()
    scores = normalised(entries, weights["norm_weight"], EPSILON) @ weights["proj_weight"].double()
    assert_close(
        out, normalised((scores.softmax(1)[..., None] * entries).sum(1), weights["out_weight"], EPSILON)
    )
    assert reports == {("uninitialised", 279), *(("missing barrier on pipe V", *lines) for lines in casts)}


@pytest.mark.parametrize("groups", [0, 2])
def test_dequant_situ_quant(reports, groups):
    rows, width = 60, 3072
    x = values = situ_case.activations(rows, width)
    scales = {}
    if groups:
        x, scales = situ_case.accumulators(rows, width, groups)
        each = {
            name: scales[name].double().repeat_interleave(rows // groups, 0)
            for name in ("weight_scale", "bias")
        }
        values = x * each["weight_scale"] * scales["activation_scale"][:, None] + each["bias"]
        scales["group_index"] = torch.full([groups], rows // groups)
    y, scale = ascend_peers.dequant_situ_quant(x, **scales, **situ.SITU)
    assert_quantised(y, scale, situ_case.situ(values, **situ.SITU))
    assert not reports


def assert_quantised(y, scale, want):
    """Within half a step, and what a rounding through float16 adds to that."""
    torch.testing.assert_close(scale.double(), want.abs().amax(-1) / 127, rtol=1e-3, atol=0)
    assert (y - want / scale[:, None]).abs().max() < 0.6


@pytest.mark.parametrize("tokens", [3, 200])
def test_rms_norm_dynamic_quant(reports, tokens):
    x, weight = randn(tokens, 3584), randn(3584)
    assert_quantised(*ascend_peers.rms_norm_dynamic_quant(x, weight, EPSILON), normalised(x, weight, EPSILON))
    assert reports == {("missing barrier on pipe V", 134, 136)}


def test_add_and_norm(reports):
    x, residual, weight = *randn(2, 100, HIDDEN), randn(HIDDEN)
    out, total = ascend_peers.rms_norm(x, weight, EPSILON, residual=residual)
    assert torch.equal(total, x + residual)
    assert_close(out, normalised(total, weight, EPSILON))
    assert reports == {("missing event S_MTE3", 240, 240)}


@pytest.mark.parametrize(("tokens", "heads"), [(32, 6), (200, 12)])
def test_gated_norm(reports, tokens, heads):
    x, gate, weight = randn(tokens, heads, K), randn(tokens, 4, heads, K)[:, 3], torch.randn(K)
    out, _ = ascend_peers.rms_norm(x, weight, EPSILON, gate)
    assert_rounded(out, normalised(x, weight, EPSILON) * gate.double().sigmoid())
    assert not reports


def test_packed_convolution(reports):
    ranks, tokens, channels, accepted = 16, 4, 3 * 96 * K, 2
    packed, pool, weight = (
        randn(ranks, tokens, 6 * (3 * K + 1)),
        randn(2, tokens + 2, channels),
        randn(4, channels),
    )
    x = packed[..., :-6].unflatten(-1, (3, -1)).permute(1, 2, 0, 3).flatten(1)
    window = torch.cat([pool[1, accepted - 1 : accepted + 2], x])
    qkv, beta = ascend_peers.packed_conv1d_update(
        packed, pool, weight, offsets([tokens]), int32([1]), int32([accepted])
    )
    assert_close(qkv, torch.nn.functional.silu((window.double().unfold(0, 4, 1) * weight.T).sum(-1)))
    assert torch.equal(beta[0], packed[..., -6:].transpose(0, 1).flatten(1))
    assert torch.equal(pool[1], window[1:])
    assert not reports


@pytest.mark.parametrize("op", sorted(ascend_peers.SUBJECT.dry))
def test_a_kernel_that_is_timed_without_values_takes_as_long_with_them(op):
    small = {
        "chunk_kda_fwd": partial(kda.prompts, 2, [150, 64]),
        "kda_gate_cumsum": partial(kda.kda_gate_cumsum, 2, 256),
    }
    case = next(case for case in vllm_ascend.CASES + ascendc.CASES if case.op == op)
    case = replace(case, work=small.get(op, case.work))
    dry, computed = (time_case(case, replace(ascend_peers.SUBJECT, dry=ops)) for ops in ({op}, set()))
    assert dry.time_us == computed.time_us
