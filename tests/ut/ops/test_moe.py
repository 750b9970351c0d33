"""Routing, grouping and combining against their definitions."""

import re

import pytest
import torch

from tests.support.ops.kda_case import int32
from tests.support.ops.row_case import assert_registered, assert_rounded, dtypes, normalised, view
from vllm_ascend_k3 import ops

pytestmark = pytest.mark.usefixtures("seeded")


@pytest.mark.parametrize(
    ("count", "top_k", "biased", "renormalize"),
    [(896, 16, True, True), (7, 7, False, True), (12, 3, True, False)],
)
def test_the_bias_steers_the_choice_and_not_the_weights(portable_backend, count, top_k, biased, renormalize):
    logits, bias = view(5, count, dtype=torch.float32), torch.randn(count) / 4 - 1 if biased else None
    weights, experts = ops.npu_moe_route(logits, bias, top_k, renormalize=renormalize, scale=2.5)
    scores = logits.double().sigmoid()
    want = (scores + bias if biased else scores).argsort(descending=True)[:, :top_k]
    assert torch.equal(experts, want.int())
    scores = scores.gather(1, want)
    assert_rounded(weights, 2.5 * scores / (scores.sum(1, keepdim=True) if renormalize else 1))


@pytest.mark.parametrize("best", [range(16), range(880, 896), range(3, 896, 64), range(3, 896, 56)], ids=str)
def test_the_best_may_be_neighbours_or_lie_apart(portable_backend, best):
    logits = torch.zeros(1, 896)
    logits[0, best] = torch.linspace(3, 1, len(best))
    assert ops.npu_moe_route(logits, None, len(best))[1].tolist() == [list(best)]


def test_ties_and_nan_still_give_distinct_experts(portable_backend):
    logits = torch.tensor([0, torch.nan, -torch.inf, 0])[:, None].repeat(1, 6)
    logits[3, :2] = torch.nan
    weights, experts = ops.npu_moe_route(logits, torch.zeros(6), 4)
    for row in experts.tolist():
        assert len(set(row) & set(range(6))) == 4
    assert set(experts[3].tolist()) == {2, 3, 4, 5}
    torch.testing.assert_close(weights[[0, 2, 3]], torch.tensor([0.25, 0, 0.25])[:, None].expand(3, 4))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(
    ("tokens", "top_k", "total", "first", "count"),
    [
        (0, 2, 4, 0, 4),
        (1, 16, 896, 0, 896),
        (32, 16, 896, 0, 896),
        (9, 3, 12, 4, 4),
        (171, 3, 4, 0, 3),
        (100, 16, 896, 300, 290),
    ],
)
def test_grouping_is_a_stable_sort(portable_backend, dtype, tokens, top_k, total, first, count):
    experts = torch.randint(-1, total, (top_k, tokens), dtype=dtype).T
    counts, sources, rows = ops.npu_moe_group(experts, count, first=first)
    groups = [e - first if 0 <= e - first < count else count for e in experts.flatten().tolist()]
    order = sorted(range(len(groups)), key=groups.__getitem__)
    assert counts.tolist() == [groups.count(group) for group in range(count)]
    assert sources.tolist() == [pair // top_k for pair in order]
    assert rows.flatten()[order].tolist() == [r if groups[p] < count else -1 for r, p in enumerate(order)]


@dtypes
@pytest.mark.parametrize(("top_k", "width", "normed"), [(16, 3584, True), (3, 50, False)])
def test_combining_skips_rows_that_are_elsewhere(portable_backend, dtype, top_k, width, normed):
    y, weights = view(4 * top_k + 2, width, dtype=dtype), torch.rand(4, top_k)
    y[0] = y[-1] = torch.nan
    y, rows = y[:-1], 1 + torch.randperm(4 * top_k).view(4, top_k)
    terms = y[rows].double() * weights[..., None]
    rows[1, 0], rows[2, 2], rows[3], weights[1, 0] = -1, len(y), -1, torch.nan
    terms[1, 0] = terms[2, 2] = terms[3] = 0
    gamma = view(width, dtype=dtype) if normed else None
    out = ops.npu_moe_combine(y, rows, weights, **({"norm_weight": gamma, "epsilon": 0.5} if normed else {}))
    assert_rounded(out, normalised(terms.sum(1), gamma, 0.5) if normed else terms.sum(1))
    assert not ops.npu_moe_combine(y[:0], rows, weights).any()


X, ROWS = torch.ones(2, 8), int32([[0], [1]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.npu_moe_route(X, None, 9), "top_k: got 9, expected 1 to the 8 experts"),
        (lambda: ops.npu_moe_route(X, X, 2), "bias: got shape [2, 8], expected [8]"),
        (lambda: ops.npu_moe_route(X[0], None, 2), "logits: got shape [8]"),
        (lambda: ops.npu_moe_group(X, 4), "experts: got dtype torch.float32"),
        (lambda: ops.npu_moe_group(ROWS, 0), "count: got 0"),
        (lambda: ops.npu_moe_group(ROWS, 8, first=2**32), "first: got 4294967296"),
        (lambda: ops.npu_moe_combine(X, ROWS, X), "weights: got shape [2, 8], expected [2, 1]"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call()


def test_opcheck():
    assert_registered("npu_moe_route", torch.randn(2, 8), X[0], 3)
    assert_registered("npu_moe_group", ROWS, 3)
    assert_registered("npu_moe_combine", X, ROWS, torch.rand(2, 1), X[0])
