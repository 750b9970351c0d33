"""`selftest` on the twin, and the settings that it advises."""

import json

import pytest

from vllm_ascend_k3 import cli
from vllm_ascend_k3.bench import selftest
from vllm_ascend_k3.bench.verdict import TOLERANCE, Row, overrides
from vllm_ascend_k3.deploy.isolated import Isolated, IsolatedError
from vllm_ascend_k3.ops import policy
from vllm_ascend_k3.ops.backends import ascendc


@pytest.fixture
def in_this_process(monkeypatch):
    def call(self, function, *arguments):
        try:
            return function(*arguments)
        except Exception as error:
            raise IsolatedError(str(error)) from error

    monkeypatch.setattr(Isolated, "call", call)
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    for variable in policy.VARIABLES:
        monkeypatch.delenv(variable, raising=False)


def test_every_operator_has_a_case(in_this_process, monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_K3_SOC", "a5")
    assert sorted(selftest.survey()["operators"]) == policy.operators()


def test_selftest_checks_models_and_reports(tmp_path, capsys):
    report = tmp_path / "report.json"
    assert cli.main(["selftest", "--op", "recurrent_kda", "moe_route", "--report", str(report)]) == 0
    (row,) = json.loads(report.read_text())["rows"]
    assert (row["op"], row["backend"], row["measured_us"]) == ("recurrent_kda", "ascendc", None)
    assert 0 < row["error"] < TOLERANCE and row["modelled_us"] > 0
    printed = capsys.readouterr().out
    assert "nothing is measured" in printed and "nothing to check: moe_route" in printed


@pytest.mark.parametrize(
    "fault", [lambda states: states[5].neg_(), lambda states: states[5].fill_(float("nan"))]
)
def test_a_kernel_that_spoils_one_state_fails(in_this_process, tmp_path, capsys, monkeypatch, fault):
    def spoiled(tokens, pool, *others):
        policy.backend_module("torch").recurrent_kda(tokens, pool, *others)
        fault(pool.states)

    monkeypatch.setattr(ascendc, "recurrent_kda", spoiled)
    report = tmp_path / "report.json"
    assert cli.main(["selftest", "--op", "recurrent_kda", "--report", str(report)]) == 1
    assert json.loads(report.read_text())["settings"] == {"VLLM_ASCEND_K3_DENY": "recurrent_kda=ascendc"}
    assert "failed: recurrent_kda on ascendc" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--op", "kda"], "--op: got kda, expected"), (["--report", "absent/report.json"], "cannot write")],
)
def test_bad_arguments_write_nothing(in_this_process, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["selftest", *arguments]) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_the_settings_pick_the_faster_and_are_accepted(monkeypatch):
    def timed(op, stock, **times):
        return [Row(op, "case", backend, 0, measured_us=us, stock_us=stock) for backend, us in times.items()]

    settings = overrides(
        timed("kda_decode", 40, ascendc=30, triton=20, torch=1)
        + timed("chunk_kda_fwd", 900, ascendc=500, triton=490)
        + timed("causal_conv1d", 70, ascendc=80)
        + timed("mla_prolog_v3", 30, ascendc=35)
        + timed("attn_residual", 200, triton=100)
    )
    assert settings == {
        "VLLM_ASCEND_K3_PRIORITY": "kda_decode=triton",
        "VLLM_ASCEND_K3_LAYERS": "kda,state_copy,attn_residual",
    }
    monkeypatch.setenv("VLLM_ASCEND_K3_PRIORITY", settings["VLLM_ASCEND_K3_PRIORITY"])
    assert policy.ranking("kda_decode", "npu").backends[0] == "triton"
