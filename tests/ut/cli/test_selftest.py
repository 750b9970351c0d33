"""`selftest` on the twin, and the settings that it advises."""

import json
import os
import shutil
from pathlib import Path

import pytest

from vllm_ascend_k3 import cli
from vllm_ascend_k3.diagnostics.selftest import steps
from vllm_ascend_k3.diagnostics.selftest.advice import TOLERANCE, Row, advise
from vllm_ascend_k3.ops import policy
from vllm_ascend_k3.ops.kda import ascendc
from vllm_ascend_k3.platforms.ascend import rules, support


def test_every_operator_has_a_case(in_this_process, monkeypatch):
    surveyed = set()
    for soc in ("a3", "a5"):  # Each has an operator that the other lacks.
        monkeypatch.setenv("VLLM_ASCEND_K3_SOC", soc)
        surveyed |= steps.survey()["operators"].keys()
    assert sorted(surveyed) == policy.operators()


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
        policy.backend_module("recurrent_kda", "torch").recurrent_kda(tokens, pool, *others)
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


def test_a_report_of_the_first_release_opens_whole(in_this_process, tmp_path):
    """`selftest` knows it as its own, and still writes each of its fields, for programs that read them."""
    report = shutil.copy(Path(__file__).parents[2] / "support/stored/selftest_v1.json", tmp_path)
    then = json.loads(Path(report).read_text())
    assert advise([Row(**row) for row in then["rows"]], then["device"])[0] == then["settings"]

    assert cli.main(["selftest", "--op", *(row["op"] for row in then["rows"]), "--report", report]) == 0
    now = json.loads(Path(report).read_text())
    assert now != then and now["version"] == then["version"]
    for old, new in [
        (then, now),
        (then["packages"], now["packages"]),
        *zip(then["rows"], now["rows"], strict=True),
    ]:
        assert old.keys() <= new.keys()
        assert all(type(new[key]) is type(value) for key, value in old.items() if value is not None)


def timed(op, stock, case="case", **times):
    """A backend without a time has failed."""
    return [
        Row(op, case, backend, failure="" if us else "wrong", measured_us=us, stock_us=stock)
        for backend, us in times.items()
    ]


def default_layers(**replaced):
    """On an NPU where ours take half of vllm-ascend's time."""
    rows = {
        op: timed(op, 100, **{backend: 50 + 25 * rank for rank, backend in enumerate(policy.backends_of(op))})
        for op in ("causal_conv1d", "chunk_kda_fwd", "kda_decode", "mla_prolog_v3", "state_copy")
    }
    return [row for its_rows in (rows | replaced).values() for row in its_rows]


@pytest.fixture
def first_backends(monkeypatch):
    """With the advice followed."""

    def follow(rows, *operators):
        settings, _ = advise(rows, "npu")
        for variable, value in settings.items():
            monkeypatch.setenv(variable, value)
        return [policy.ranking(operator, "npu").backends[0] for operator in operators]

    return follow


def lost_layers():
    assert not support.named_layers()  # A named layer could stop a server from starting.
    return set(support.DEFAULT_LAYERS) - set(support.wanted_layers())


def test_defaults_that_win_need_no_setting():
    settings, layers = advise(default_layers(), "npu")
    assert not settings and [(x.ours, x.compared) for x in layers.values()] == [(True, True)] * 3


def test_the_settings_pick_the_faster(first_backends):
    rows = default_layers(
        kda_decode=timed("kda_decode", 40, ascendc=30, triton=20, torch=1),
        chunk_kda_fwd=timed("chunk_kda_fwd", 900, ascendc=500, triton=490),
        mla_prolog_v3=timed("mla_prolog_v3", 30, ascendc=35),
        moe_route=timed("moe_route", 200, triton=100),
    )
    assert first_backends(rows, "kda_decode", "chunk_kda_fwd") == ["triton", "ascendc"]
    assert os.environ["VLLM_ASCEND_K3_LAYERS"] == "+router,-mla_prolog"
    assert lost_layers() == {"mla_prolog"} and "router" in support.wanted_layers()


@pytest.mark.parametrize(("stock_us", "is_kept"), [(None, False), (20, False), (900, True)])
def test_triton_replaces_a_failed_kernel_only_if_it_beats_stock(first_backends, stock_us, is_kept):
    rows = default_layers(kda_decode=timed("kda_decode", stock_us, ascendc=None, triton=300, torch=9000))
    assert first_backends(rows, "kda_decode", "mla_prolog_v3") == ["triton", "ascendc"]
    assert lost_layers() == (set() if is_kept else {"kda", "kda_sublayer"})


def test_a_failed_convolution_costs_the_kda_layer(first_backends):
    rows = default_layers(causal_conv1d=timed("causal_conv1d", 100, ascendc=None, triton=None, torch=900))
    assert first_backends(rows, "causal_conv1d") == ["torch"]
    assert lost_layers() == {"kda", "kda_sublayer"}


def test_every_layer_can_lose(first_backends):
    operators = "kda_decode", "mla_prolog_v3", "state_copy"
    slow = {op: timed(op, 10, **dict.fromkeys(policy.backends_of(op), 100)) for op in operators}
    first_backends(default_layers(**slow))
    assert lost_layers() == {"kda", "kda_sublayer", "mla_prolog", "state_copy"}


@pytest.mark.parametrize(("stock_us", "setting"), [(100, "+mla_prolog"), (50, None)])
def test_a_measurement_overrules_the_chips_default(monkeypatch, stock_us, setting):
    monkeypatch.setattr(rules, "_not_faster", lambda on: {"mla_prolog": {"it is slower": on.chip == "A5"}})
    rows = default_layers(mla_prolog_v3=timed("mla_prolog_v3", stock_us, ascendc=50))
    assert not advise(rows, "npu", "a3")[0]
    assert advise(rows, "npu", "a5")[0].get("VLLM_ASCEND_K3_LAYERS") == setting


def test_a_failed_replay_costs_nothing_on_an_npu():
    rows = default_layers() + timed("kda_decode", None, "b32_h6_t8_replay", ascendc=None)
    assert not advise(rows, "npu")[0]
    assert advise(rows, "cpu")[0] == {"VLLM_ASCEND_K3_DENY": "kda_decode=ascendc"}


def test_the_sublayer_goes_with_the_layer_that_it_needs():
    faster = [row for op in ("kda_sublayer", "attn_residual") for row in timed(op, 100, ascendc=10)]
    rows = default_layers(kda_decode=timed("kda_decode", 1, ascendc=300)) + faster
    settings, layers = advise(rows, "npu")
    assert not layers["kda"].ours and not layers["kda_sublayer"].ours
    assert settings == {"VLLM_ASCEND_K3_LAYERS": "-kda,-kda_sublayer"}
