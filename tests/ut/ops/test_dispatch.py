"""Which backend runs, under each setting, and when another may take over."""

import logging
import os
import re
import subprocess
import sys

import pytest
import torch

from tests.support.ops.kda_case import Case, assert_close, int32, offsets
from vllm_ascend_k3 import envs, ops
from vllm_ascend_k3.ops import dispatch, policy
from vllm_ascend_k3.ops.errors import NotLaunchedError
from vllm_ascend_k3.ops.kda import ascendc

ALL = "ascendc triton torch"


@pytest.fixture
def configure(monkeypatch):
    monkeypatch.setattr(dispatch, "_not_launched", {})

    def set_only(**values):
        for name in ("BACKEND", "PRIORITY", "ALLOW", "DENY"):
            monkeypatch.setenv(f"VLLM_ASCEND_K3_{name}", values.get(name, ""))

    set_only()
    return set_only


@pytest.mark.parametrize(
    ("values", "device", "prefill", "swap"),
    [
        ({}, "npu", ALL, "ascendc torch"),
        ({}, "cuda", "triton torch", "torch"),
        ({}, "cpu", "ascendc torch", "ascendc torch"),
        ({}, "xpu", "torch", "torch"),
        (dict(BACKEND="triton"), "npu", "triton", "ascendc torch"),
        (dict(BACKEND=" npu_chunk_kda_fwd = triton , torch,"), "npu", "triton", "torch"),
        (dict(BACKEND="torch", DENY="torch"), "npu", "torch", "torch"),
        (dict(PRIORITY="torch,chunk_kda_fwd=triton"), "cpu", "triton torch ascendc", "torch ascendc"),
        (dict(ALLOW="torch,ascendc"), "npu", "ascendc torch", "ascendc torch"),
        (dict(ALLOW="torch,chunk_kda_fwd=triton"), "npu", "triton", "torch"),
        (dict(DENY="triton,chunk_kda_fwd=ascendc"), "npu", "torch", "ascendc torch"),
    ],
)
def test_the_order(configure, values, device, prefill, swap):
    configure(**values)
    assert policy.ranking("chunk_kda_fwd", device).backends == tuple(prefill.split())
    assert policy.ranking("kda_layout_swap12", device).backends == tuple(swap.split())


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (dict(DENY="cuda"), "VLLM_ASCEND_K3_DENY: got 'cuda', expected one of ascendc, triton, torch"),
        (dict(ALLOW="kda_decod=torch"), "VLLM_ASCEND_K3_ALLOW: got 'kda_decod', expected one of "),
        (dict(PRIORITY="kda_layout_swap12=triton"), "expected ascendc or torch"),
        (dict(BACKEND="torch,triton"), "got both torch and triton for all"),
        (dict(ALLOW="torch", DENY="torch"), "ALLOW leaves out ascendc; VLLM_ASCEND_K3_DENY has torch"),
        (
            dict(ALLOW="triton"),
            "triton is not in the default order on cpu: add it to VLLM_ASCEND_K3_PRIORITY",
        ),
        (dict(DENY="torch"), "ascendc cannot serve this: q, k and v are torch.float32"),
        (dict(BACKEND="chunk_kda_fwd=ascendc"), "BACKEND=chunk_kda_fwd=ascendc cannot serve this"),
    ],
)
def test_settings_that_cannot_hold(configure, values, message):
    configure(**values)
    with pytest.raises(ValueError, match=re.escape(message)):
        Case.random(4, 1, dtype=torch.float32).chunked()


def test_a_backend_that_gives_up_is_replaced_once_unless_named(configure, monkeypatch, caplog):
    tries = []

    def give_up(*operands):
        tries.append(operands)
        raise NotLaunchedError("its kernel does not compile")

    monkeypatch.setattr(ascendc, "chunk_kda_fwd", give_up)
    case = Case.random(4, 1)
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            assert_close(case.chunked()[0], case.definition()[0])
    assert len(tries) == caplog.text.count("does not compile") == 1
    configure(BACKEND="ascendc")
    with pytest.raises(ValueError, match="does not compile"):
        case.chunked()


def test_a_failed_launch_is_never_retried(configure, monkeypatch):
    kernel = ascendc.recurrent_kda

    def fail_afterwards(*operands):
        kernel(*operands)
        raise RuntimeError("the device was lost")

    monkeypatch.setattr(ascendc, "recurrent_kda", fail_afterwards)
    case, counts = Case.random(1, 1), ops.launch_counts()
    pool = case.states(1)
    _, once = case.definition(pool[0])
    with pytest.raises(RuntimeError, match="the device was lost"):
        case.recurrent(pool, offsets([1]), int32([0]))
    assert_close(pool[0], once)
    assert ops.launch_counts() == counts


def test_the_log_gives_each_choice_once_with_its_reason(configure):
    configure(DENY="ascendc")
    program = "import torch, vllm_ascend_k3.ops as ops\n"
    program += "for _ in range(2): ops.npu_kda_layout_swap12(torch.ones(1, 2, 3, 8))"
    settings = os.environ | {envs.LOG_DISPATCH: "1"}
    log = subprocess.run([sys.executable, "-c", program], env=settings, capture_output=True, text=True).stderr
    line = "kda_layout_swap12 on cpu: torch, by the default order on cpu; VLLM_ASCEND_K3_DENY has ascendc"
    assert log.splitlines().count(line) == 1
