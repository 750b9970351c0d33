"""The start-up trial, on the twin."""

import itertools
import json
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from vllm_ascend_k3 import build_info, envs
from vllm_ascend_k3.fixtures import MODEL
from vllm_ascend_k3.isolated import Isolated, IsolatedError
from vllm_ascend_k3.ops import ascendc, dispatch, policy
from vllm_ascend_k3.ops.errors import NotLaunchedError
from vllm_ascend_k3.ops.triton import settings
from vllm_ascend_k3.platforms.ascend import support
from vllm_ascend_k3.platforms.ascend.trial import device, ranks, run
from vllm_ascend_k3.platforms.ascend.trial.plan import Deployment, plan_for
from vllm_ascend_k3.platforms.ascend.trial.run import TrialResult

FAULTS = Path(__file__).parents[2] / "support" / "faults"
CONFIG, DRAFT = (
    json.loads((x / "config.json").read_text()) for x in (MODEL, MODEL.with_name("tiny-dspark-mla"))
)
PLAN = plan_for(support.LAYERS, Deployment(CONFIG, 2, DRAFT, 3, max_num_seqs=4, is_quantized=True))
PASSED = TrialResult("passed", "ascendc")


def only(*operators):
    return {operator: PLAN[operator] for operator in operators}


def kernel_of(operator, monkeypatch):
    backend = policy.backends_of(operator)[0]
    monkeypatch.setenv(envs.PRIORITY, f"{operator}={backend}")
    monkeypatch.setenv("VLLM_ASCEND_K3_SOC", max(ascendc.socs_of(operator), default="a5"))
    return backend


@pytest.mark.parametrize("operator", PLAN)
def test_a_kernel_passes_and_one_wrong_row_does_not(operator, monkeypatch):
    backend = kernel_of(operator, monkeypatch)
    with monkeypatch.context() as strict:
        strict.setattr(device, "TOLERANCE", device.TOLERANCE / 2)
        assert device.check_operator(operator, PLAN[operator], "cpu") == TrialResult("passed", backend)

    module = policy.backend_module(operator, backend)
    launch = getattr(module, operator)

    def spoiled(*operands):
        launch(*operands)
        result = operands[-2] if operator.endswith("_quant") else getattr(operands[-1], "query", operands[-1])
        result = operands[0][0] if operator == "state_copy" else result
        result[len(result) // 2].zero_()

    monkeypatch.setattr(module, operator, spoiled)
    assert "is off by" in device.check_operator(operator, PLAN[operator], "cpu").reason


def test_replay_tries_the_commit_too(monkeypatch):
    backend = kernel_of("kda_decode", monkeypatch)
    plan = plan_for(["kda"], Deployment(CONFIG, 4, DRAFT, 3, replay=True))
    assert "state_copy" in plan
    assert device.check_operator("kda_decode", plan["kda_decode"], "cpu") == TrialResult("passed", backend)

    module = policy.backend_module("kda_decode", backend)
    launch = module.kda_decode
    monkeypatch.setattr(
        module, "kda_decode", lambda step, *more: step.cu_seqlens.any() and launch(step, *more)
    )
    assert "is off by" in device.check_operator("kda_decode", plan["kda_decode"], "cpu").reason


def test_a_write_between_two_slots_is_seen(monkeypatch):
    module = policy.backend_module("causal_conv1d", kernel_of("causal_conv1d", monkeypatch))
    launch = module.causal_conv1d

    def stray(*operands):
        launch(*operands)
        pool = next(x.states for x in operands if hasattr(x, "states"))
        pool.as_strided([128], [1], 0).zero_()

    monkeypatch.setattr(module, "causal_conv1d", stray)
    assert "is off by" in device.check_operator("causal_conv1d", PLAN["causal_conv1d"], "cpu").reason


def test_a_triton_kernel_with_too_many_programs_is_unavailable(monkeypatch):
    kernel_of("mla_decode", monkeypatch)
    monkeypatch.setattr(settings, "INTERPRETER", replace(settings.NPU, most_programs=0))
    before = dispatch.launch_counts()
    assert "more than 0 programs" in device.check_operator("mla_decode", PLAN["mla_decode"], "cpu").reason
    assert dispatch.launch_counts() == before


def test_one_call_that_does_not_compile_is_enough(monkeypatch):
    module = policy.backend_module("state_copy", kernel_of("state_copy", monkeypatch))
    launch = module.state_copy

    def second_fails(*operands):
        if operands[-1].in_place:
            raise NotLaunchedError("it does not compile")
        launch(*operands)

    monkeypatch.setattr(module, "state_copy", second_fails)
    monkeypatch.setattr(dispatch, "_not_launched", {})
    result = device.check_operator("state_copy", PLAN["state_copy"], "cpu")
    assert result == TrialResult("unavailable", "ascendc", "it does not compile")


def test_a_wrong_value_a_crash_and_a_hang_each_cost_only_their_operator(monkeypatch):
    """From a daemon, as vLLM's workers are."""
    monkeypatch.syspath_prepend(FAULTS)
    monkeypatch.setenv("OPERATOR_FAULTS", "causal_conv1d=crash,kda_decode=wrong,chunk_kda_fwd=hang")
    monkeypatch.setattr(multiprocessing.current_process(), "_config", {"daemon": True})
    plan = only("causal_conv1d", "kda_decode", "dequant_situ_quant", "situ_mx_quant", "chunk_kda_fwd")
    call = Isolated.call

    def impatient(apart, *arguments):
        apart.timeout = 0.5 if "chunk_kda_fwd" in arguments else apart.timeout
        return call(apart, *arguments)

    monkeypatch.setattr(Isolated, "call", impatient)
    crashed, wrong, fine, absent, hung = (result for _, result in run.try_all(plan, "cpu"))
    assert crashed == TrialResult("failed", reason="its process ended with SIGSEGV")
    assert wrong.status == "failed" and "is off by" in wrong.reason
    assert fine == PASSED
    assert absent == TrialResult("unsupported", "ascendc", "MXFP8 needs an A5, and this is an A3")
    assert hung == TrialResult("failed", reason="no answer in 0.5 s")


class TestCache:
    @pytest.fixture(autouse=True)
    def tried(self, monkeypatch, tmp_path):
        """The operators that have reached the device, which here is in this process."""
        self.tried, self.failure, self.chip = [], {}, "Ascend910_9382"

        def call(apart, function, name, *arguments):
            self.tried += arguments[:1] if name == "check_operator" else []
            if name in self.failure:
                raise IsolatedError(self.failure[name])
            return function(name, *arguments)

        monkeypatch.setattr(Isolated, "call", call)
        monkeypatch.setattr(run, "_chip", lambda device: self.chip)
        monkeypatch.setenv(envs.CACHE, str(tmp_path))

    def runs_again(self, plan=None):
        self.tried.clear()
        self.result = run.cached(plan or only("causal_conv1d"), "cpu")["causal_conv1d"]
        return bool(self.tried)

    def test_a_result_holds_for_one_chip_version_build_setting_and_size(self, monkeypatch):
        assert self.runs_again() and not self.runs_again() and self.result == PASSED
        self.chip = "Ascend910_9362"
        assert self.runs_again()
        monkeypatch.setattr("vllm_ascend_k3.npu_package.cann_version", lambda: "9.3.0")
        assert self.runs_again()
        monkeypatch.setattr(build_info, "build_id", lambda: "another")
        assert self.runs_again()
        monkeypatch.setenv(envs.DENY, "triton")
        assert self.runs_again()
        assert self.runs_again({"causal_conv1d": PLAN["causal_conv1d"] | {"heads": 1}})
        monkeypatch.setenv(envs.LAYERS, "kda")
        assert not self.runs_again()

    def test_a_failure_is_kept_and_names_its_file(self):
        self.failure["check_operator"] = "its process ended with SIGSEGV"
        assert self.runs_again()
        self.failure.clear()
        assert not self.runs_again()
        [file] = run.cached_failures()
        assert "SIGSEGV" in self.result.reason and file in self.result.reason
        os.unlink(file)
        assert self.runs_again() and self.result == PASSED

    @pytest.mark.parametrize("step", ["open_device", "check_operator"])
    def test_a_busy_device_is_soon_tried_again(self, step, tmp_path):
        self.failure[step] = "RuntimeError: NPU out of memory"
        self.runs_again()
        self.failure.clear()
        assert not self.runs_again() and self.result.status == "failed"
        os.utime(*tmp_path.glob("trial/*.json"), (0, 0))
        assert self.runs_again() and self.result == PASSED

    def test_what_the_deadline_cuts_off_is_soon_tried_again(self, monkeypatch):
        clock = itertools.chain([0, 0, 0], itertools.repeat(241))
        monkeypatch.setattr(run, "time", SimpleNamespace(monotonic=lambda: next(clock)))
        results = run.cached(only("causal_conv1d", "kda_decode"), "cpu")
        assert self.tried == ["causal_conv1d"] and results["causal_conv1d"] == PASSED
        assert "ran out of time" in results["kda_decode"].reason and results["kda_decode"].is_transient

    def test_a_damaged_file_or_no_place_to_write_costs_only_time(self, tmp_path, monkeypatch):
        self.runs_again()
        [file] = tmp_path.glob("trial/*.json")
        file.write_text('{"status": "pas')
        assert self.runs_again() and self.result == PASSED
        monkeypatch.setenv(envs.CACHE, str(file / "below a file"))
        assert self.runs_again() and self.result == PASSED


def agreed(results, world_size, store):
    with ThreadPoolExecutor(len(results)) as pool:
        first, *others = pool.map(lambda x: ranks.agree(x[1], store, x[0], world_size), enumerate(results))
    assert all(other == first for other in others)
    return first


def test_every_rank_gets_the_worst_result(monkeypatch, tmp_path):
    monkeypatch.setattr(ranks, "_rounds", itertools.repeat(0))
    good, bad = dict.fromkeys("abc", PASSED), {"a": PASSED, "b": TrialResult("failed", reason="it crashed")}
    results = agreed([good, good, bad], 3, dist.HashStore())
    assert results["a"] == PASSED and results["b"] == TrialResult("failed", reason="on rank 2, it crashed")
    assert results["c"].status == "failed" and "on rank 2, it was not tried" in results["c"].reason

    monkeypatch.setattr(ranks, "WAIT", timedelta(seconds=0.5))
    result = agreed([good, good], 4, dist.FileStore(str(tmp_path / "store")))["a"]
    assert result.status == "failed" and result.reason.endswith("2, 3")


@pytest.mark.parametrize("value", ["soon", "0", "-1", "nan", "inf"])
def test_a_bad_timeout_is_refused_by_name(value, monkeypatch):
    monkeypatch.setenv(envs.TRIAL_TIMEOUT, value)
    with pytest.raises(ValueError, match=envs.TRIAL_TIMEOUT):
        envs.trial_timeout()
