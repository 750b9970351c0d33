"""A bad argument is refused by name, before any state changes."""

import logging
import re

import pytest
import torch

from tests.support.ops.kda_case import Case, K, assert_close, int32, offsets
from vllm_ascend_k3 import ops
from vllm_ascend_k3.ops import dispatch

CASE = Case.random(4, 2)
Q = CASE.q


def arguments(operator):
    pool = CASE.states(3)
    if operator == "recurrent":
        names = ("query", "key", "value", "gate", "beta")
        rest = dict(initial_state=pool, ssm_state_indices=int32([0, 0, 1, 1]))
    else:
        names = ("q", "k", "v", "g", "beta")
        rest = dict(scale=0.1, chunk_size=64, layout="TND", state_pool=pool, state_indices=int32([0, 1]))
    return pool, dict(
        zip(names, CASE.inputs, strict=True), cu_seqlens=offsets([2, 2]), **rest, **CASE.options
    )


SHARED = [
    (dict(beta=CASE.beta[..., None]), "beta: got shape [4, 2, 1], expected [4, 2]"),
    (dict(A_log=torch.zeros(128)), "A_log: got shape [128], expected [2]"),
    (dict(A_log=CASE.A_log.bfloat16()), "A_log: got dtype torch.bfloat16, expected torch.float32"),
    (dict(A_log=None), "A_log: got None, expected a float32 tensor"),
    (dict(dt_bias=torch.zeros(K)), "dt_bias: got shape [128], expected [256] or [2, 128]"),
    (dict(lower_bound=-6.0), "lower_bound: got -6.0, expected a value in [-5.0, 0)"),
    (dict(lower_bound=float("nan")), "lower_bound: got nan"),
    (dict(scale=float("inf")), "scale: got inf, expected a finite number"),
    (
        dict(cu_seqlens=torch.tensor([0.0, 4.0])),
        "cu_seqlens: got dtype torch.float32, expected torch.int32 or",
    ),
    (dict(cu_seqlens=int32([0])), "cu_seqlens: got shape [1], expected [N + 1]"),
    (dict(cu_seqlens=offsets([2, 2]).to("meta")), "cu_seqlens: got a tensor on meta, expected one on cpu"),
    (dict(scale=1e39), "scale: got 1e+39, expected a finite number in float32's range"),
    (dict(use_gate_in_kernel=False), "A_log: got a tensor, expected None without use_gate_in_kernel"),
    (dict(use_gate_in_kernel=False, A_log=None), "dt_bias: got a tensor, expected None without use_gate_in"),
    (dict(safe_gate=False, lower_bound=-1.0), "lower_bound: got -1.0, expected -5.0 without use_gate_in"),
    (dict(state_v_first=False), "state_v_first: got False, expected True"),
]
RECURRENT = [
    (dict(query=Q[0]), "query: got shape [2, 128], expected [T, H, D]"),
    (dict(key=Q.float()), "key: got dtype torch.float32, expected torch.bfloat16"),
    (dict(value=Q[:, :1].expand(4, 3, K)), "value: got 3 heads, expected a multiple of the 2 heads of query"),
    (dict(gate=Q[:3]), "gate: got shape [3, 2, 128], expected [4, 2, 128]"),
    (
        dict(initial_state=torch.zeros(3, 2, 64, K)),
        "initial_state: got shape [3, 2, 64, 128], expected [slots, 2, 128",
    ),
    (dict(initial_state=CASE.states(3).half()), "initial_state: got dtype torch.float16"),
    (dict(initial_state=CASE.states(3).mT), "expected a last stride of 1"),
    (
        dict(initial_state=CASE.states(1).expand(3, -1, -1, -1)),
        "expected strides under which no entries overlap",
    ),
    (
        dict(ssm_state_indices=int32([0, 1])),
        "ssm_state_indices: got shape [2], expected [4], a slot per token, or [2,",
    ),
    (dict(num_accepted_tokens=int32([1])), "num_accepted_tokens: got shape [1], expected [2]"),
    (
        dict(use_beta_sigmoid_in_kernel=False, allow_neg_eigval=True),
        "allow_neg_eigval: got True, expected False without use_beta_sigmoid_in_kernel",
    ),
]
NO_POOL = dict(state_pool=None, state_indices=None)
CHUNK = [
    (dict(NO_POOL, output_final_state=True), "Pass True for [N, HV, V, K], which npu_recurrent_kda"),
    (dict(NO_POOL, initial_state=CASE.states(2)), "state_v_first: got None, expected True or False"),
    (dict(scale=1e-30), "scale: got 1e-30, expected 0 or a magnitude from 1e-12"),
    (dict(NO_POOL, null_slot=0), "null_slot: got 0, expected -1 without state_pool"),
    (dict(use_gate_in_kernel=False, A_log=None, dt_bias=None), "safe_gate: got True, expected False without"),
    (dict(safe_gate=None), "lower_bound: got -5.0, expected None without use_gate_in_kernel and safe_gate"),
    (dict(chunk_indices=[0, 0, 1, 0]), "chunk_indices: got a value, expected None, unless it and cu_seqlens"),
    (dict(layout="tnd"), "layout: got 'tnd', expected one of BSND, BNSD, TND, NTD"),
    (dict(layout="BSND"), "q: got shape [4, 2, 128], expected [B, T, H, D]"),
    (dict(q=Q.int()), "q: got dtype torch.int32"),
    (dict(chunk_size=48), "chunk_size: got 48, expected 64 or 128"),
    (dict(cu_seqlens=[0, 3, 2]), "cu_seqlens: got [0, 3, 2], expected integers that run from 0 to 4"),
    (dict(cu_seqlens=[0, 2, 4], chunk_indices=[0, 0]), "chunk_indices: got [0, 0]"),
    (dict(disable_recompute=True), "disable_recompute: got True, expected False"),
    (dict(return_intermediate_states=True), "return_intermediate_states: got True, expected False"),
    (dict(initial_state=CASE.states(2)), "initial_state: got a tensor, expected None with state_pool"),
    (dict(output_final_state=True), "output_final_state: got True, expected False with state_pool"),
    (dict(state_indices=None), "state_indices: got None, expected 2 slots"),
    (dict(state_pool=None), "state_indices: got a tensor, expected None without state_pool"),
    (
        dict(NO_POOL, initial_state=CASE.states(1), state_v_first=True),
        "initial_state: got shape [1, 2,",
    ),
    (dict(has_initial_state=int32([1, 1])), "has_initial_state: got dtype torch.int32, expected torch.bool"),
]


@pytest.mark.parametrize(
    ("operator", "change", "message"),
    [("recurrent", *row) for row in SHARED + RECURRENT] + [("chunk", *row) for row in SHARED + CHUNK],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value[:9],
)
def test_kda_arguments(operator, change, message):
    pool, valid = arguments(operator)
    before = pool.clone()
    with pytest.raises(ValueError, match=re.escape(message)):
        (ops.npu_recurrent_kda if operator == "recurrent" else ops.npu_chunk_kda_fwd)(**valid | change)
    assert torch.equal(pool, before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.npu_kda_gate_cumsum(Q, 16), "chunk_size: got 16, expected 32, 64 or 128"),
        (
            lambda: ops.npu_kda_gate_cumsum(Q, 64, safe_gate=True),
            "safe_gate: got True, expected False without",
        ),
        (lambda: ops.npu_kda_gate_cumsum(Q.view(2, 2, 2, K), 64, cu_seqlens=[0, 2]), "with a batch of 2"),
        (lambda: ops.npu_kda_layout_swap12(Q[0]), "x: got shape [2, 128], expected three axes or more"),
        (
            lambda: ops.npu_kda_layout_swap12(Q, dependency=Q),
            "dependency: got shape [4, 2, 128], expected [2, 4, 128]",
        ),
    ],
)
def test_other_arguments(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call()


@pytest.mark.parametrize(
    ("variable", "value", "dtype", "message"),
    [
        ("BACKEND", "cuda", torch.bfloat16, "VLLM_ASCEND_K3_BACKEND: got 'cuda', expected one of ascendc"),
        ("SOC", "a4", torch.bfloat16, "VLLM_ASCEND_K3_SOC: got 'a4', expected one of a3, a5"),
        ("BACKEND", "ascendc", torch.float32, "ascendc cannot serve this: q, k and v are torch.float32"),
    ],
)
def test_a_setting_that_cannot_hold(monkeypatch, variable, value, dtype, message):
    monkeypatch.setenv(f"VLLM_ASCEND_K3_{variable}", value)
    with pytest.raises(ValueError, match=re.escape(message)):
        dispatch.choose("chunk_kda_fwd", "cpu", dict(dtype=dtype, k_dim=K, v_dim=K))
    with pytest.raises(ValueError, match=re.escape(message)):
        Case.random(4, 2, dtype=dtype).chunked()


def test_inputs_that_no_kernel_takes_go_to_torch_with_one_warning(monkeypatch, caplog):
    monkeypatch.delenv("VLLM_ASCEND_K3_BACKEND", raising=False)
    case, before = Case.random(4, 2, v_dim=48), ops.launch_counts().get(("chunk_kda_fwd", "torch"), 0)
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            assert_close(case.chunked()[0], case.definition()[0])
    assert ops.launch_counts()["chunk_kda_fwd", "torch"] == before + 2
    assert caplog.text.count("V is 48") == 1
