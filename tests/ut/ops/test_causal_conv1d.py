from itertools import pairwise

import pytest
import torch

from tests.support.ops.conv_case import definition, inputs
from tests.support.ops.kda_case import int32, offsets
from vllm_ascend_k3 import ops


def assert_rounded(got, want):
    torch.testing.assert_close(got.double(), want, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("channels", [64, 384, 2304])
def test_ragged_sequences_with_conv_states_and_checkpoints(backend, channels):
    lengths = [1, 2, 3, 0, 32, 33, 5, 100, 1, 70]
    slots = [4, 2, 9, 10, 1, 7, 0, 3, 5, -1]
    resumes = [True, False, True, False, True, False, True, True, False, True]
    marks, copies = [1, 1, 4, 0, 32, 33, 2, 64, 1, 64], [11, 12, 13, 13, 14, 15, 13, 16, 0, 13]
    x, weight, pool = inputs(sum(lengths) + 2, channels, 17)
    pool[[2, 7, 5]] = torch.nan
    want_pool, cu_seqlens = pool.clone(), offsets(lengths)
    out = ops.npu_causal_conv1d(
        x, weight, pool, cu_seqlens, int32(slots), has_initial_state=torch.tensor(resumes), null_slot=0,
        checkpoint_offsets=int32(marks), checkpoint_indices=int32(copies),
    )  # fmt: skip

    want = torch.zeros_like(out, dtype=torch.float64)
    for (start, end), slot, resume, mark, copy in zip(
        pairwise(cu_seqlens), slots, resumes, marks, copies, strict=True
    ):
        if slot <= 0 or start == end:
            continue
        tape = torch.cat([want_pool[slot, :3] if resume else x.new_zeros(3, channels), x[start:end]])
        want[start:end] = definition(tape, weight)
        want_pool[slot, :3] = tape[-3:]
        if mark <= end - start and copy > 0:
            want_pool[copy, :3] = tape[mark : mark + 3]
    assert_rounded(out, want)
    torch.testing.assert_close(pool, want_pool, rtol=0, atol=0, equal_nan=True)


def test_nan_and_huge_values_stay_where_they_are(backend):
    x, weight, pool = inputs(9, 64, 3)
    x[3:6], x[0] = torch.nan, x[0] * 1e4
    wants = [definition(torch.cat([pool[n, :3], x[3 * n : 3 * n + 3]]), weight) for n in (0, 2)]
    out = ops.npu_causal_conv1d(x, weight, pool, offsets([3, 3, 3]), int32([0, 1, 2]))
    assert_rounded(out[:3], wants[0])
    assert_rounded(out[6:], wants[1])


@pytest.mark.parametrize("backend", ["triton", "torch"], indirect=True)
def test_conv_states_whose_channels_lie_apart(backend):
    x, weight, pool = inputs(70, 128, 2, taps=3, dtype=torch.float32)
    pool = pool.mT.contiguous().mT
    want = definition(torch.cat([pool[1, :2], x]), weight)
    assert_rounded(ops.npu_causal_conv1d(x, weight, pool, offsets([70]), int32([1])), want)
    assert torch.equal(pool[1, :2], x[-2:])


@pytest.mark.parametrize(("taps", "channels", "dtype"), [(3, 64, torch.bfloat16), (4, 10, torch.float32)])
def test_other_shapes_run_on_torch(monkeypatch, taps, channels, dtype):
    monkeypatch.delenv("VLLM_ASCEND_K3_BACKEND", raising=False)
    x, weight, pool = inputs(5, channels, 1, taps, dtype)
    want = definition(torch.cat([pool[0, : taps - 1], x]), weight)
    assert_rounded(ops.npu_causal_conv1d(x, weight, pool, offsets([5]), int32([0])), want)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(weight=torch.zeros(64, 4)), r"weight: got shape \[64, 4\], expected \[W, 64\]"),
        (dict(conv_pool=torch.zeros(2, 2, 64)), r"conv_pool: .* expected \[slots, 3 or more, 64\]"),
        (dict(checkpoint_offsets=int32([1])), "expected both or neither"),
    ],
)
def test_bad_arguments(change, message):
    x, weight, pool = inputs(5, 64, 2)
    valid = dict(x=x, weight=weight, conv_pool=pool, cu_seqlens=offsets([5]), state_indices=int32([0]))
    with pytest.raises(ValueError, match=message):
        ops.npu_causal_conv1d(**valid | change)


def test_opcheck(backend):
    x, weight, pool = inputs(5, 64, 2)
    arguments = (x.contiguous(), weight, pool.contiguous(), offsets([2, 3]), int32([1, 0]))
    assert set(torch.library.opcheck(torch.ops.vllm_ascend_k3.npu_causal_conv1d, arguments).values()) == {
        "SUCCESS"
    }
