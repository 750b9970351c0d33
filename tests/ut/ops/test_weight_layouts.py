"""A weight is read where it lies, in each form that vllm-ascend keeps."""

import pytest
import torch

from vllm_ascend_k3 import ops
from vllm_ascend_k3.ops.ascendc import weights

LINEAR = torch.randn(32, 64).bfloat16()
INT8 = torch.ones(64, 32, dtype=torch.int8)


@pytest.mark.parametrize(
    ("weight", "acl_format", "layout"),
    [
        (LINEAR.T, 2, weights.TRANSPOSED_ND),
        (LINEAR.T, 29, weights.TRANSPOSED_NZ),
        (INT8, 2, weights.ND),
        (INT8, 29, weights.NZ),
        (ops.pack_nz(INT8), 0, weights.NZ),
    ],
)
def test_nothing_is_copied(monkeypatch, weight, acl_format, layout):
    monkeypatch.setattr(weights, "_hidden_format", lambda x: acl_format)
    stored, found = weights.with_layout(weight)
    assert (found, stored.data_ptr()) == (layout, weight.data_ptr()) and stored.is_contiguous()


@pytest.mark.parametrize("weight", [INT8.T, LINEAR[:, :16]])
def test_other_views_become_rows(weight):
    stored, layout = weights.with_layout(weight)
    assert layout == weights.ND and stored.is_contiguous() and torch.equal(stored, weight)
