"""Whole runs of the build, over tiny operators and a stand-in for CANN's CMake functions."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from vllm_ascend_k3 import build_info, npu_package

ROOT = Path(__file__).parents[3]
BOTH = "ascend910_93 ascend950"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Our build files without operators, and with a twin that does not compile, beside a CANN."""
    folder = tmp_path / "checkout"
    shutil.copytree(ROOT / "cmake", folder / "cmake")
    for name in ("build_aclnn.sh", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    write(folder / "CMakeLists.txt", 'message(FATAL_ERROR "this compiler is too old for the twin")')
    write(folder / "vllm_ascend_k3/__init__.py", '__version__ = "1.0"')
    write(folder / "vllm_ascend_k3/twin/__init__.py", "")
    shutil.copytree(ROOT / "csrc/launcher", folder / "csrc/launcher")
    shutil.copytree(ROOT / "csrc/twin/include/aclnn", tmp_path / "cann/include/aclnn")
    write(tmp_path / "cann/compiler/version.info", "Version=9.1.0\n")
    shutil.copytree(Path(__file__).with_name("cann"), tmp_path / "cann/lib64/cmake")
    for name in ("SOC_VERSION", "MAX_JOBS", "PYTHON", "CMAKE_PREFIX_PATH"):
        monkeypatch.delenv(name, raising=False)
    for name in ("SOC", "BUILD_NPU", "BUILD_TWIN"):
        monkeypatch.delenv(f"VLLM_ASCEND_K3_{name}", raising=False)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "cann"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setattr(npu_package, "FOLDER", folder / "vllm_ascend_k3/_npu")
    return folder


def add_operator(checkout, name, *, units=BOTH, kernel="", host=""):
    folder = checkout / "csrc" / name
    write(folder / f"op_kernel/{name}_k3.cpp", kernel)
    write(
        folder / f"op_host/{name}_k3.cpp",
        f"#define OP_ADD(type)\nOP_ADD({name.title()}K3)  // {units}\n{host}",
    )


def run(checkout, *command):
    done = subprocess.run(command, cwd=checkout, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.returncode, done.stdout


def kernels():
    return sorted(f"{path.parent.name}/{path.stem}" for path in npu_package.FOLDER.rglob("*.o"))


def build_package(checkout, kind):
    """As pip does it. Returns the status, the output and the file."""
    shutil.rmtree(checkout / "dist", ignore_errors=True)
    script = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    return *run(checkout, sys.executable, "-c", script), next((checkout / "dist").glob("vllm*"), None)


def test_an_operator_that_does_not_compile_costs_only_itself_and_only_on_that_chip(checkout):
    add_operator(checkout, "chunk", kernel="#ifdef ascend910_93\nint x = clearWorkspace;\n#endif\n")
    add_operator(checkout, "conv")
    add_operator(checkout, "mx", units="ascend950")
    add_operator(checkout, "prolog", host="int y = MissingTilingCall();\n")
    status, output = run(checkout, "./build_aclnn.sh")
    assert status == 0, output
    assert kernels() == ["ascend910_93/ConvK3", "ascend950/ChunkK3", "ascend950/ConvK3", "ascend950/MxK3"]

    a3, a5 = build_info.failures("a3"), build_info.failures("a5")
    assert (sorted(a3), sorted(a5)) == (["chunk", "prolog"], ["prolog"])
    assert a3["chunk"].startswith("csrc/chunk/op_kernel/chunk_k3.cpp:2:9: error: ")
    assert "MissingTilingCall" in a5["prolog"] and "MissingTilingCall" not in a3["chunk"]
    assert "clearWorkspace" in (npu_package.FOLDER / "logs/chunk.a3.log").read_text()
    ending = "\n".join(output.splitlines()[-7:])
    assert "2 of 3 operators did not compile for A3" in ending and "clearWorkspace" in ending
    assert "1 of 4 operators did not compile for A5" in ending


def test_if_nothing_compiles_the_earlier_installation_stays(checkout):
    add_operator(checkout, "chunk", kernel="int x = clearWorkspace;\n")
    add_operator(checkout, "mx", units="ascend950")
    write(npu_package.FOLDER / "earlier.o", "")
    status, output = run(checkout, "./build_aclnn.sh", "a3")
    assert status == 1
    assert "clearWorkspace" in output and "No operator compiles" in output
    assert kernels() == ["_npu/earlier"]


def test_the_wheel_has_the_operators_though_the_twin_fails_and_nothing_of_an_earlier_build(
    checkout, monkeypatch
):
    add_operator(checkout, "conv")
    monkeypatch.setenv("SOC_VERSION", "ascend910_9391")
    status, output, wheel = build_package(checkout, "wheel")
    assert status == 0, output
    names = [Path(name).name for name in zipfile.ZipFile(wheel).namelist()]
    assert "ConvK3.o" in names and "build.json" in names
    ending = "\n".join(output.splitlines()[-3:])
    assert "Built every operator for A3" in ending and "The CPU twin did not build" in ending

    write(next(checkout.glob("build/lib*")) / "vllm_ascend_k3/twin/libascend_twin.so", "")
    monkeypatch.setenv("VLLM_ASCEND_K3_BUILD_NPU", "0")
    status, output, wheel = build_package(checkout, "wheel")
    assert status == 0, output
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if name.endswith((".o", ".so"))]


def test_a_machine_without_cann_needs_the_twin_unless_told_otherwise(checkout, monkeypatch):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(checkout / "absent"))
    status, output, _ = build_package(checkout, "wheel")
    assert status == 1
    assert "too old for the twin" in output and "VLLM_ASCEND_K3_BUILD_TWIN=0" in output
    monkeypatch.setenv("VLLM_ASCEND_K3_BUILD_TWIN", "0")
    assert build_package(checkout, "wheel")[0] == 0


def test_the_commit_reaches_a_wheel_by_way_of_a_source_archive(checkout, tmp_path, monkeypatch):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run(checkout, *git, "init")
    run(checkout, *git, "commit", "--allow-empty", "--message", "Start")
    for part in ("NPU", "TWIN"):
        monkeypatch.setenv(f"VLLM_ASCEND_K3_BUILD_{part}", "0")
    shutil.unpack_archive(build_package(checkout, "sdist")[2], tmp_path / "source")
    source = next((tmp_path / "source").iterdir())
    assert (source / "cmake/npu_operators/build.py").exists()
    shutil.unpack_archive(build_package(source, "wheel")[2], tmp_path / "site", "zip")
    monkeypatch.setattr(build_info, "PACKAGE", tmp_path / "site/vllm_ascend_k3")
    assert build_info.commit() == run(checkout, *git, "rev-parse", "HEAD")[1].strip()
