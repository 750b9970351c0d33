"""What build_aclnn.sh and setup.py do where they cannot build. test_partial_build.py runs whole builds."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """The build files, an earlier installation, and an environment that points at no CANN."""
    for name in ("build_aclnn.sh", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "cmake", tmp_path / "cmake")
    (tmp_path / "vllm_ascend_k3" / "_npu").mkdir(parents=True)
    (tmp_path / "vllm_ascend_k3" / "_npu" / "earlier").touch()
    for name in ("VLLM_ASCEND_K3_SOC", "SOC_VERSION", "VLLM_ASCEND_K3_BUILD_NPU", "CMAKE_PREFIX_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "cann"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    yield tmp_path
    assert [path.name for path in (tmp_path / "vllm_ascend_k3").rglob("*")] == ["_npu", "earlier"]


def hollow_cann(folder, version):
    (folder / "compiler").mkdir(parents=True)
    (folder / "compiler" / "version.info").write_text(f"Version={version}\n")


def build(checkout, *arguments):
    done = subprocess.run([checkout / "build_aclnn.sh", *arguments], capture_output=True, text=True)
    return done.returncode, done.stderr


@pytest.fixture
def setup_py(checkout, monkeypatch):
    monkeypatch.setattr("setuptools.setup", lambda **settings: None)
    return runpy.run_path(str(checkout / "setup.py"))


@pytest.mark.parametrize("chips", [(), ("a3",), ("A5", "a3"), ("Ascend910_9382",)])
def test_without_cann_it_says_so(checkout, chips):
    status, message = build(checkout, *chips)
    assert status == 3
    assert f"no CANN toolkit in {checkout / 'cann'}" in message
    assert not (checkout / "build").exists()


def test_an_older_cann_is_named(checkout):
    hollow_cann(checkout / "cann", "8.5.0")
    status, message = build(checkout)
    assert status == 3
    assert "'8.5.0', and the operators need CANN 9" in message


def test_an_image_for_another_chip_is_named(checkout, monkeypatch):
    monkeypatch.setenv("SOC_VERSION", "ascend910b1")
    status, message = build(checkout)
    assert status == 3
    assert "ascend910b1" in message


@pytest.mark.parametrize("arguments", [("a2",), ("--prefix",), ("--prefix", "no such folder")])
def test_bad_arguments(checkout, arguments):
    status, message = build(checkout, *arguments)
    assert status == 2
    assert arguments[-1] in message


@pytest.mark.parametrize("jobs", ["0", "many"])
def test_a_bad_number_of_jobs(checkout, monkeypatch, jobs):
    monkeypatch.setenv("MAX_JOBS", jobs)
    status, message = build(checkout)
    assert status == 2
    assert f"MAX_JOBS: got '{jobs}'" in message


def test_a_path_that_cann_would_split_is_refused(checkout, monkeypatch):
    hollow_cann(checkout / "my cann", "9.1.0")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(checkout / "my cann"))
    status, message = build(checkout)
    assert status == 1
    assert "my cann" in message


def test_installing_goes_on_without_cann(checkout, setup_py, capfd):
    setup_py["build_for_npu"](checkout / "vllm_ascend_k3")
    assert "no CANN toolkit" in capfd.readouterr().err


def test_installing_stops_at_a_failed_build_unless_told_not_to_build(checkout, setup_py, monkeypatch, capfd):
    hollow_cann(checkout / "cann", "9.1.0")
    with pytest.raises(SystemExit, match="VLLM_ASCEND_K3_BUILD_NPU=0"):
        setup_py["build_for_npu"](checkout / "vllm_ascend_k3")
    assert '"ASC"' in capfd.readouterr().err
    monkeypatch.setenv("VLLM_ASCEND_K3_BUILD_NPU", "0")
    setup_py["build_for_npu"](checkout / "vllm_ascend_k3")


def test_the_build_sees_the_packages_that_pip_hides(setup_py, tmp_path, monkeypatch):
    isolation = tmp_path / "pip-build-env-x" / "site"
    isolation.mkdir(parents=True)
    (isolation / "sitecustomize.py").write_text(
        "import sys\nsys.path[:] = [entry for entry in sys.path if 'site-packages' not in entry]"
    )
    monkeypatch.setenv("PYTHONPATH", str(isolation))
    find_torch = [sys.executable, "-c", "import importlib.util as u; exit(u.find_spec('torch') is None)"]
    assert subprocess.run(find_torch).returncode == 1
    assert subprocess.run(find_torch, env=setup_py["npu_environment"]()).returncode == 0
