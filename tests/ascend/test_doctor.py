"""`doctor` on an Ascend host."""

import json

import pytest

from vllm_ascend_k3 import npu_package
from vllm_ascend_k3.diagnostics import doctor
from vllm_ascend_k3.isolated import Isolated

pytestmark = [pytest.mark.usefixtures("ascend_platform"), pytest.mark.chips("a3")]


@pytest.fixture
def findings(monkeypatch, tmp_path):
    """The checks run in this process, so that a test can change what they find."""
    monkeypatch.setattr(Isolated, "call", lambda self, function, *arguments: function(*arguments))
    monkeypatch.setattr(doctor, "_mooncake", lambda on_ascend: [])
    monkeypatch.setenv("VLLM_ASCEND_K3_CACHE", str(tmp_path))
    return lambda **options: {finding.topic: finding for finding in doctor.examine(**options)}


def test_an_installation_without_the_operator_package(findings, tmp_path, monkeypatch):
    (tmp_path / "compiler").mkdir()
    (tmp_path / "compiler/version.info").write_bytes(b"Version=9.1.0\r\n")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    monkeypatch.setenv("VLLM_ASCEND_K3_LAYERS", "stock")
    found = findings(require_npu=True)
    assert found["layers"].fix == "unset VLLM_ASCEND_K3_LAYERS"
    assert found["CANN"][1:] == (f"9.1.0 in {tmp_path}", "")
    assert found["chip"][1:] == ("16 x Ascend910_9382", "")
    assert found["vllm-ascend"][1:] == ("0.35.0rc1", "")
    assert "not built for an NPU" in found["operator package"].found
    assert "pip install" in found["operator package"].fix
    assert "ascendc cannot serve this" in found["kda_decode"].found


def test_each_problem_has_its_fix(findings, monkeypatch):
    import torch_npu

    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    monkeypatch.setenv("VLLM_PLUGINS", "ascend,ascend_model")
    monkeypatch.setenv("VLLM_ASCEND_K3_LAYERS", "kda,prolog")
    monkeypatch.setattr(torch_npu.npu, "get_soc_version", lambda: 260)
    versions = {"vllm": "0.34.0", "vllm-ascend": "0.35.0rc1", "torch": "2.14.0", "torch-npu": "2.13.0"}
    monkeypatch.setattr(doctor.support, "installed_version", versions.get)
    fixes = {topic: finding.fix for topic, finding in findings().items()}
    assert "set_env.sh" in fixes["CANN"]
    assert "add ascend_k3 to VLLM_PLUGINS" in fixes["plugin"]
    assert "VLLM_ASCEND_K3_LAYERS" in fixes["layers"]
    assert "build of vllm-ascend for this chip" in fixes["chip"]
    assert fixes["vllm"].startswith("install vllm==0.35.0") and "SKIP_VERSION_CHECK" in fixes["vllm"]
    assert "torch-npu" in fixes["torch"]


def test_it_runs_the_layers_operators_and_gives_the_compilers_message(findings, tmp_path, monkeypatch):
    import triton

    from vllm_ascend_k3.ops import dispatch

    def too_large(*arguments, **constants):
        raise triton.OutOfResources(300_000, 200_000, "the UB")

    monkeypatch.setattr(triton.KernelInterface, "__getitem__", lambda self, grid: too_large)
    monkeypatch.setattr(dispatch, "_not_launched", {})
    monkeypatch.setenv("VLLM_ASCEND_K3_PRIORITY", "causal_conv1d=triton")
    monkeypatch.setenv("VLLM_ASCEND_K3_LAYERS", "kda")
    message = "products.h:12:3: error: no such call\n  Load();"
    record = {"version": 1, "failures": {"a3": {"mla_prolog_v3": message}}}
    (tmp_path / "build.json").write_text(json.dumps(record))
    monkeypatch.setattr(npu_package, "FOLDER", tmp_path)
    found = findings()
    assert found["trial of kda_decode"][1:] == ("passed on ascendc", "")
    assert "does not compile" in found["trial of causal_conv1d"].found and found["trial of causal_conv1d"].fix
    assert found["build of mla_prolog_v3"].found == message and found["build of mla_prolog_v3"].fix
