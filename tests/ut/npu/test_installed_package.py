"""How Python finds and judges the installed operators. The twin's libraries stand where an NPU's would."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import vllm_ascend_k3
from vllm_ascend_k3 import envs, npu_package
from vllm_ascend_k3.errors import CommandError
from vllm_ascend_k3.ops import dispatch
from vllm_ascend_k3.ops.ascendc import aclnn, npu, twin
from vllm_ascend_k3.ops.errors import NotLaunchedError
from vllm_ascend_k3.twin import runtime

VARIABLE = npu_package.PATH_VARIABLE


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A package built for an A3 and torch_npu 2.13.0, on such a machine."""
    original = Path(vllm_ascend_k3.__file__).parent
    folder = tmp_path / "vllm_ascend_k3"
    for name in ("FOLDER", "VENDOR_FOLDER", "LIBRARY"):
        monkeypatch.setattr(npu_package, name, folder / getattr(npu_package, name).relative_to(original))
    npu_package.LIBRARY.parent.mkdir(parents=True)
    npu_package.LIBRARY.symlink_to(twin.library_path("a3"))
    (npu_package.LIBRARY.parent / "libascend_twin.so").symlink_to(twin.FOLDER / "libascend_twin.so")
    (npu_package.VENDOR_FOLDER / "op_impl/ai_core/tbe/kernel/ascend910_93").mkdir(parents=True)
    (npu_package.FOLDER / "torch_npu.version").write_text("2.13.0\n")
    for path in (original / "__init__.py", original / "npu_package.py"):
        shutil.copy(path, folder)
    shutil.copy(twin.FOLDER / "_launcher.abi3.so", npu_package.FOLDER)
    monkeypatch.setattr(vllm_ascend_k3, "__path__", [str(folder), *vllm_ascend_k3.__path__])
    monkeypatch.setattr(npu, "chip", lambda: "Ascend910_9382")
    monkeypatch.setattr(importlib.metadata, "version", {"torch_npu": "2.13.0"}.get)
    monkeypatch.setenv(VARIABLE, "/theirs")
    monkeypatch.delenv(envs.BACKEND, raising=False)
    monkeypatch.setattr(dispatch, "_not_launched", {})
    npu.unavailable_reason.cache_clear()
    yield folder
    for cached in (npu.unavailable_reason, npu.not_built_reason, npu.bind):
        cached.cache_clear()


def choice():
    chosen = dispatch.choose("chunk_kda_fwd", "npu", dict(dtype=torch.bfloat16, k_dim=128, v_dim=128))
    return chosen.backend, dispatch.describe(chosen, "npu")


def test_importing_adds_the_package_to_the_search_path_once_and_loads_no_torch(installed):
    script = (
        "import os, sys, vllm_ascend_k3; vllm_ascend_k3.npu_package.add_to_path();"
        f"print(os.environ['{VARIABLE}'], 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=installed.parent, text=True)
    assert printed.split() == [f"/theirs:{npu_package.VENDOR_FOLDER}", "False"]


def test_without_a_package_the_environment_stays_and_another_backend_runs(installed):
    shutil.rmtree(npu_package.FOLDER)
    npu_package.add_to_path()
    assert os.environ[VARIABLE] == "/theirs"
    backend, description = choice()
    assert backend != "ascendc"
    assert "not built for an NPU, which build_aclnn.sh does" in description


def test_a_fitting_package_is_chosen(installed):
    npu_package.add_to_path()
    assert choice() == ("ascendc", "the AscendC kernels on an Ascend910_9382")


@pytest.mark.parametrize(
    ("chip", "reason"),
    [("Ascend910B4", "this is an Ascend910B4"), ("Ascend950DT_9582", "not built for this Ascend950DT_9582")],
)
def test_another_chip(installed, monkeypatch, chip, reason):
    monkeypatch.setattr(npu, "chip", lambda: chip)
    monkeypatch.setenv(envs.BACKEND, "ascendc")
    with pytest.raises(ValueError, match=reason):
        choice()


@pytest.mark.parametrize("built_for", ["2.12.0", None])
def test_a_launcher_for_another_torch_npu_or_none(installed, built_for):
    record = npu_package.FOLDER / "torch_npu.version"
    record.write_text(built_for) if built_for else record.unlink()
    assert "launcher is not built for torch_npu 2.13.0" in npu.unavailable_reason()


def test_an_import_after_the_device_has_started(installed, monkeypatch):
    started = SimpleNamespace(npu=SimpleNamespace(is_initialized=lambda: True))
    monkeypatch.setitem(sys.modules, "torch_npu", started)
    npu_package.add_to_path()
    assert "import vllm_ascend_k3 before" in npu.unavailable_reason()


def test_a_call_goes_through_the_packages_launcher_and_library(installed, monkeypatch):
    monkeypatch.setattr(aclnn, "_bind_twin", None)
    x = torch.arange(2 * 3 * 4 * 8.0).reshape(2, 3, 4, 8)
    out = torch.empty(2, 4, 3, 8)
    aclnn.call("KdaLayoutSwap12K3", SimpleNamespace(type="npu", index=0), x, out)
    assert torch.equal(out, x.transpose(1, 2))
    assert Path(sys.modules["vllm_ascend_k3._npu._launcher"].__file__).parent == npu_package.FOLDER


def record_failures(**by_chip):
    (npu_package.FOLDER / "build.json").write_text(json.dumps({"version": 1, "failures": by_chip}))


def swap_on_the_npu(monkeypatch):
    """Launches through dispatch, with CPU tensors that pass for an NPU's. Returns the backend that ran."""
    monkeypatch.setattr(aclnn, "_bind_twin", lambda soc, operator_type: npu.bind(operator_type))
    monkeypatch.setattr(dispatch, "_launches", Counter())
    npu_package.add_to_path()
    x = torch.arange(2 * 3 * 4 * 8.0).reshape(2, 3, 4, 8)
    out = torch.empty(2, 4, 3, 8)
    dispatch.launch("kda_layout_swap12", SimpleNamespace(type="npu"), None, x, out)
    assert torch.equal(out, x.transpose(1, 2))
    [(_, backend)] = dispatch.launch_counts()
    return backend


def test_an_operator_that_did_not_compile_is_named_and_another_backend_runs(installed, monkeypatch, caplog):
    record_failures(a3={"kda_layout_swap12": "swap.cpp:3: error: no such call\n  the line"})
    assert swap_on_the_npu(monkeypatch) != "ascendc"
    assert "kda_layout_swap12 is not built" in caplog.text and "error: no such call" in caplog.text
    monkeypatch.setenv(envs.BACKEND, "ascendc")
    with pytest.raises(ValueError, match="kda_layout_swap12 is not built"):
        swap_on_the_npu(monkeypatch)


def test_the_failure_of_another_operator_or_chip_costs_nothing(installed, monkeypatch):
    record_failures(a3={"chunk_kda_fwd": "error"}, a5={"kda_layout_swap12": "error"})
    assert swap_on_the_npu(monkeypatch) == "ascendc"


def test_each_operator_type_finds_the_failure_of_its_folder(installed):
    sources = list((Path(__file__).parents[3] / "csrc").glob("*/op_host/*_k3.cpp"))
    types = {
        found[1]: source.parents[1].name
        for source in sources
        if (found := re.search(r"^OP_ADD\((\w+)", source.read_text(), re.MULTILINE))
    }
    assert len(types) >= 9
    record_failures(a3=dict.fromkeys(types.values(), "error"))
    for operator_type, folder in types.items():
        with pytest.raises(NotLaunchedError, match=f"^{folder} is not built"):
            npu.bind(operator_type)


def test_a_library_that_does_not_load_leaves_the_call_to_another_backend(installed, monkeypatch, caplog):
    npu_package.LIBRARY.unlink()
    npu_package.LIBRARY.write_text("cut short")
    assert swap_on_the_npu(monkeypatch) != "ascendc"
    assert "kda_layout_swap12 cannot be loaded" in caplog.text and "libcust_opapi.so" in caplog.text


def test_a_chip_for_which_nothing_compiled(installed, monkeypatch):
    monkeypatch.setattr(npu, "chip", lambda: "Ascend950DT_9582")
    record_failures(a5={"chunk_kda_fwd": "error"})
    assert "none of its operators compiled" in npu.unavailable_reason()


def test_a_damaged_record_leaves_the_package_unused(installed):
    (npu_package.FOLDER / "build.json").write_text("{")
    assert "build.json cannot be read" in npu.unavailable_reason()


def test_an_npu_needs_no_twin(installed, monkeypatch, tmp_path):
    monkeypatch.setattr(twin, "FOLDER", tmp_path / "absent")
    monkeypatch.setattr(twin, "is_built", lambda soc: False)
    assert swap_on_the_npu(monkeypatch) == "ascendc"


def test_what_needs_an_absent_twin_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setattr(runtime, "RUNTIME", tmp_path / "absent.so")
    monkeypatch.setattr(twin, "is_built", lambda soc: False)
    monkeypatch.setenv(envs.BACKEND, "ascendc")
    with pytest.raises(ValueError, match="the twin is not built: run `pip install -v"):
        dispatch.choose("kda_layout_swap12", "cpu", None)
    with pytest.raises(CommandError, match="the twin is not built"):
        runtime.library.__wrapped__()
