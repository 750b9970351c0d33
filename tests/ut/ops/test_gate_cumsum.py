import math
from itertools import pairwise

import pytest
import torch

from tests.support.ops.kda_case import Case, log_decay, offsets
from vllm_ascend_k3 import ops


def definition(case, chunk_size):
    log2_decay = log_decay(case.g, case.A_log, case.dt_bias, case.form) / math.log(2)
    return torch.cat([chunk.cumsum(0) for chunk in log2_decay.split(chunk_size)])


def cumsum(case, g, chunk_size, **options):
    gate = {name: case.options[name] for name in ("A_log", "dt_bias", "use_gate_in_kernel", "safe_gate")}
    return ops.npu_kda_gate_cumsum(g, chunk_size, **gate, **options)


def assert_exact(got, want):
    assert got.dtype == torch.float32 and got.is_contiguous()
    torch.testing.assert_close(got.double(), want, rtol=1e-5, atol=0)


@pytest.mark.parametrize("form", ["bounded", "softplus", "given"])
@pytest.mark.parametrize("chunk_size", [32, 64, 128])
def test_ragged_sequences(backend, form, chunk_size):
    lengths = [1, 0, 15, 33, 64, 65, 300]
    case = Case.random(sum(lengths) + 2, 6, form)
    cu_seqlens = offsets(lengths)
    out = cumsum(case, case.g, chunk_size, cu_seqlens=cu_seqlens, layout="TND")
    for start, end in pairwise(cu_seqlens):
        assert_exact(out[start:end], definition(case[start:end], chunk_size))
    assert not out[-2:].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_layouts(backend, dtype):
    case = Case.random(140, 3, dtype=dtype)
    want = torch.stack([definition(case[:70], 64), definition(case[70:], 64)])
    g = case.g.unflatten(0, (2, 70))
    assert_exact(cumsum(case, g, 64), want)
    assert_exact(cumsum(case, g.transpose(1, 2).contiguous(), 64, layout="BNSD"), want.transpose(1, 2))
    assert_exact(cumsum(case, g[0], 64), want[0])
    by_head = cumsum(case, case.g.transpose(0, 1), 64, layout="NTD", cu_seqlens=[0, 70, 140])
    assert_exact(by_head, want.flatten(0, 1).transpose(0, 1))


def test_a_slow_softplus_keeps_its_digits(backend):
    case = Case.random(1, 1, "softplus", dtype=torch.float32)
    case.g = torch.linspace(-40, 40, 128).view(1, 1, 128)
    assert_exact(cumsum(case, case.g, 64), definition(case, 64))


def test_without_a_bias(backend):
    case = Case.random(40, 2)
    case.dt_bias.zero_()
    out = ops.npu_kda_gate_cumsum(case.g, 32, A_log=case.A_log, use_gate_in_kernel=True, safe_gate=True)
    assert_exact(out, definition(case, 32))
