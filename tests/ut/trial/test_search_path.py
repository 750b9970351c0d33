"""When the operator package is on CANN's search path, outside a K3 worker."""

import importlib
import os
import sys

import pytest

import vllm_ascend_k3
from vllm_ascend_k3 import npu_package

VARIABLE = npu_package.PATH_VARIABLE


@pytest.fixture(autouse=True)
def built(tmp_path, monkeypatch):
    monkeypatch.setattr(npu_package, "VENDOR_FOLDER", tmp_path)
    monkeypatch.setenv(VARIABLE, "/theirs")
    monkeypatch.setattr("vllm_ascend_k3.platforms.host.is_wanted", lambda: False)


@pytest.mark.parametrize(
    ("layers", "announced"), [("", True), ("kda", True), ("stock", False), (" none", False)]
)
def test_an_import_adds_it_unless_the_layers_are_off(layers, announced, monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_K3_LAYERS", layers)
    importlib.reload(vllm_ascend_k3)
    assert npu_package.is_on_path() == announced


def test_vllm_loading_the_plugin_takes_it_off_unless_a_script_uses_the_operators(monkeypatch):
    importlib.import_module("vllm_ascend_k3.ops")
    npu_package.add_to_path()
    vllm_ascend_k3.select_platform()
    assert npu_package.is_on_path()
    monkeypatch.delitem(sys.modules, "vllm_ascend_k3.ops")
    vllm_ascend_k3.select_platform()
    assert os.environ[VARIABLE] == "/theirs"
