"""Builds the native parts with CMake, and records the commit. All other settings are in pyproject.toml."""

import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.command.sdist import sdist

ROOT = Path(__file__).resolve().parent
LAUNCHER = "vllm_ascend_k3.twin._launcher"
COMMIT_FILE = Path("vllm_ascend_k3", "_commit.txt")
# build_aclnn.sh ends with this status on a machine without CANN 9, or with another chip.
NOT_APPLICABLE = 3

# Printed last, since setuptools goes on to list every file of the wheel.
closing_lines: list[str] = []


def npu_environment() -> dict[str, str]:
    """Undoes pip's build isolation, which hides torch_npu and the packages that CANN's compiler imports."""
    environment = dict(os.environ, PYTHON=sys.executable)
    if "pip-build-env" in environment.get("PYTHONPATH", ""):
        del environment["PYTHONPATH"]
        environment.pop("PYTHONNOUSERSITE", None)
    # The `cmake` command that pip installed is a Python script, which works only inside the isolation.
    with contextlib.suppress(ImportError):
        from cmake import CMAKE_BIN_DIR

        environment["PATH"] = os.pathsep.join((CMAKE_BIN_DIR, environment["PATH"]))
    return environment


def is_ascend_host() -> bool:
    return Path(os.environ.get("ASCEND_HOME_PATH") or "/usr/local/Ascend").is_dir()


def build_for_npu(package: Path) -> None:
    if os.environ.get("VLLM_ASCEND_K3_BUILD_NPU") == "0":
        return
    command = ["bash", str(ROOT / "build_aclnn.sh"), "--prefix", str(package)]
    status = subprocess.run(command, env=npu_environment(), check=False).returncode
    if status == 0:
        closing_lines.extend((ROOT / "build" / "npu" / "summary.txt").read_text().splitlines())
    elif status != NOT_APPLICABLE:
        sys.exit("The NPU build failed. Set VLLM_ASCEND_K3_BUILD_NPU=0 to install without those operators.")
    elif is_ascend_host():
        closing_lines.append("WARNING: no operator is built for an NPU. Run ./build_aclnn.sh to see why.")


def build_twin(target: Path) -> None:
    """An Ascend host serves without the twin. On any other machine it is the reason to install."""
    if os.environ.get("VLLM_ASCEND_K3_BUILD_TWIN") == "0":
        remove_twin(target)
        return
    build = ROOT / "build" / "host"
    headers = f"-DPYTHON_INCLUDE_DIR={sysconfig.get_path('include')}"
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    # A cache would remember the build tools of an earlier, isolated environment, which is gone.
    (build / "CMakeCache.txt").unlink(missing_ok=True)
    try:
        subprocess.run(["cmake", "-S", ROOT, "-B", build, "-G", "Ninja", headers], check=True)
        subprocess.run(["cmake", "--build", build, "-j", jobs], check=True)
        subprocess.run(["cmake", "--install", build, "--prefix", target], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.stderr.write(f"{error}\n")
        failure = "The CPU twin did not build. It needs g++ 11 or later."
        if not is_ascend_host():
            sys.exit(f"{failure} Set VLLM_ASCEND_K3_BUILD_TWIN=0 to install without it.")
        remove_twin(target)
        closing_lines.append(f"{failure} Serving on an NPU does not use it.")


def remove_twin(target: Path) -> None:
    """An earlier build's libraries would run other kernels than this version's Python expects."""
    for library in target.glob("*.so"):
        library.unlink()
    shutil.rmtree(target / "include", ignore_errors=True)


def write_commit(folder: Path) -> None:
    commit = ""
    if (ROOT / COMMIT_FILE).exists():
        commit = (ROOT / COMMIT_FILE).read_text()
    elif (ROOT / ".git").exists() and shutil.which("git"):
        command = ["git", "-C", str(ROOT), "rev-parse", "--verify", "--quiet", "HEAD"]
        commit = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout
    (folder / COMMIT_FILE).unlink(missing_ok=True)
    if commit:
        (folder / COMMIT_FILE).write_text(commit)


class CMakeBuild(build_ext):
    """Installs the operators for an NPU, where CANN is present, and the twin. Neither needs the other."""

    def run(self) -> None:
        target = Path(self.get_ext_fullpath(LAUNCHER)).resolve().parent
        package = target.parent
        target.mkdir(parents=True, exist_ok=True)
        if not self.inplace:
            # setuptools packs whatever an earlier build left in its folder.
            shutil.rmtree(package / "_npu", ignore_errors=True)
        build_for_npu(package)
        build_twin(target)


class PythonBuild(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            write_commit(Path(self.build_lib))


class SourceArchive(sdist):
    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        super().make_release_tree(base_dir, files)
        write_commit(Path(base_dir))


setup(
    ext_modules=[Extension(LAUNCHER, sources=[], py_limited_api=True, optional=True)],
    cmdclass={"build_ext": CMakeBuild, "build_py": PythonBuild, "sdist": SourceArchive},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
sys.stdout.flush()
sys.stderr.writelines(f"vllm-ascend-k3: {line}\n" for line in closing_lines)
