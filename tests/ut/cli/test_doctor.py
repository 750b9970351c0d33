"""`doctor`, and the process in which it touches a device."""

import json
import os
import time

import pytest

from vllm_ascend_k3 import build_info, cli
from vllm_ascend_k3.isolated import Isolated, IsolatedError
from vllm_ascend_k3.ops import policy


def test_a_hang_a_crash_and_an_error_each_cost_only_their_call():
    with Isolated(timeout=60) as apart:
        first = apart.call(os.getpid)
        assert first == apart.call(os.getpid) != os.getpid()
        apart.timeout = 0.1
        with pytest.raises(IsolatedError, match=r"no answer in 0\.1 s"):
            apart.call(time.sleep, 60)
        apart.timeout = 60
        with pytest.raises(IsolatedError, match="ended with SIGKILL"):
            apart.call(os.kill, apart.call(os.getpid), 9)
        with pytest.raises(IsolatedError, match="ValueError: invalid literal"):
            apart.call(int, "x")
        assert apart.call(os.getpid) != first


def test_doctor_names_each_operators_backend(in_this_process, monkeypatch, capsys):
    monkeypatch.setattr("vllm_ascend_k3.diagnostics.doctor._mooncake", lambda on_ascend: [])
    assert cli.main(["doctor"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["ok", "kda_decode", "ascendc"] in lines and {line[1] for line in lines} >= set(policy.operators())

    monkeypatch.setenv("VLLM_ASCEND_K3_DENY", "cuda")
    assert cli.main(["doctor"]) == 1
    printed = capsys.readouterr()
    assert "VLLM_ASCEND_K3_DENY: got 'cuda'" in printed.out and "problems with operators" in printed.err


def test_require_npu_fails_on_a_cpu_and_the_report_says_why(in_this_process, monkeypatch, capsys):
    monkeypatch.setattr("vllm_ascend_k3.diagnostics.doctor._mooncake", lambda on_ascend: [])
    monkeypatch.setenv("VLLM_ASCEND_K3_SOC", "a5")
    monkeypatch.setenv("VLLM_API_KEY", "a secret")
    assert cli.main(["doctor", "--require", "npu", "--json"]) == 1
    printed = capsys.readouterr().out
    report = json.loads(printed)
    assert [finding["topic"] for finding in report["findings"] if finding["fix"]] == ["platform"]
    assert (report["version"], report["commit"]) == (1, build_info.commit())
    assert report["versions"]["vllm"] == "0.35.0" and report["environment"]["VLLM_ASCEND_K3_SOC"] == "a5"
    assert "a secret" not in printed
