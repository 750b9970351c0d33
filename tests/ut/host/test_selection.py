"""When the host platform takes over, and that it is invisible otherwise."""

import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import vllm.platforms

import vllm_ascend_k3
from vllm_ascend_k3 import envs

HOST = "vllm_ascend_k3.platforms.host.platform.HostPlatform"


@pytest.fixture(autouse=True)
def machine_without_a_device(monkeypatch):
    def broken_plugin():
        raise OSError("no driver")

    monkeypatch.setattr(vllm.platforms, "builtin_platform_plugins", {"a": lambda: None, "b": broken_plugin})
    with patch.dict(os.environ):
        os.environ.pop(envs.PLATFORM, None)
        yield


def install_platform_plugin(folder):
    (folder / "other-1.dist-info").mkdir()
    (folder / "other-1.dist-info" / "METADATA").write_text("Name: other\nVersion: 1\n")
    (folder / "other-1.dist-info" / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\nother = other:name\n"
    )
    (folder / "other.py").write_text("def name(): return 'vllm.platforms.interface.UnspecifiedPlatform'")


@pytest.fixture(params=["device", "vllm-ascend", "other plugin"])
def rival(request, tmp_path, monkeypatch):
    if request.param == "device":
        vllm.platforms.builtin_platform_plugins["c"] = lambda: "vllm.platforms.cuda.CudaPlatform"
    elif request.param == "vllm-ascend":
        (tmp_path / "vllm_ascend.py").write_text("raise RuntimeError('must not be imported')")
    else:
        install_platform_plugin(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def test_it_takes_over_where_vllm_has_no_device():
    assert vllm_ascend_k3.select_platform() == HOST


def test_it_stands_back_for_a_rival_unless_asked_for(rival):
    os.environ["CUDA_VISIBLE_DEVICES"] = "3"
    before = dict(os.environ)
    assert vllm_ascend_k3.select_platform() is None
    assert os.environ == before
    os.environ[envs.PLATFORM] = "host"
    assert vllm_ascend_k3.select_platform() == HOST


def test_a_mistyped_choice_is_named():
    os.environ[envs.PLATFORM] = "cpu"
    with pytest.raises(ValueError, match=r"VLLM_ASCEND_K3_PLATFORM.*auto or host.*'cpu'"):
        vllm_ascend_k3.select_platform()


def test_under_another_platform_vllm_keeps_its_model_and_formats(tmp_path):
    install_platform_plugin(tmp_path)
    script = """
import sys
from vllm.plugins import load_general_plugins
load_general_plugins()
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.model_executor.models import ModelRegistry
assert "vllm_ascend_k3" in sys.modules and "vllm_ascend_k3.ops" not in sys.modules
assert ModelRegistry.models["KimiLinearForCausalLM"].module_name == "vllm.models.kimi_k3"
assert "k3_mxfp4" not in QUANTIZATION_METHODS
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
