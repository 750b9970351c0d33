"""`doctor` on an Ascend host."""

import pytest

from vllm_ascend_k3.diagnostics import doctor
from vllm_ascend_k3.isolated import Isolated

pytestmark = [pytest.mark.usefixtures("ascend_platform"), pytest.mark.chips("a3")]


@pytest.fixture
def findings(monkeypatch):
    """The probes run in this process, so that a test can change what they find."""
    monkeypatch.setattr(Isolated, "call", lambda self, function, *arguments: function(*arguments))
    monkeypatch.setattr(doctor, "_mooncake", lambda on_ascend: [])
    return lambda: {finding.topic: finding for finding in doctor.examine()}


def test_an_installation_without_the_operator_package(findings, tmp_path, monkeypatch):
    (tmp_path / "compiler").mkdir()
    (tmp_path / "compiler/version.info").write_bytes(b"Version=9.1.0\r\n")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    found = findings()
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
    assert fixes["vllm"] == "install vllm==0.35.0"
    assert "torch-npu" in fixes["torch"]
