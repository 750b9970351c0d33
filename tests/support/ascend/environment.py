"""Processes in which vLLM finds the real vllm-ascend, and the package `npu` in place of an NPU.

vllm-ascend claims vLLM's platform wherever it can be imported, and patches vLLM, so it stays out of .venv.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

CHIPS = ("a3", "a5")
CHIP_VARIABLE = "MOCKED_NPU"
PINNED_VARIABLE = "MOCKED_NPU_PINNED"

ROOT = Path(__file__).parents[3]
_REQUIREMENTS = Path(__file__).with_name("requirements.txt")
PINNED_REQUIREMENTS = Path(__file__).with_name("pinned.txt")
_ENTRY_POINT = "[torch.backends]\ntorch_npu = tests.support.ascend.npu:install\n"


def _folder_for(contents):
    return ROOT / "build" / "ascend" / hashlib.sha256(contents.encode()).hexdigest()[:8]


FOLDER = _folder_for(_REQUIREMENTS.read_text() + _ENTRY_POINT)
SITE = FOLDER / "site"
REAL_TORCH_NPU = FOLDER / "torch_npu"
PINNED_SITE = _folder_for(PINNED_REQUIREMENTS.read_text())


def mocked_chip():
    """The chip of this process, or None outside such a process."""
    return os.environ.get(CHIP_VARIABLE)


def is_pinned():
    return os.environ.get(PINNED_VARIABLE) == "1"


def _make_once(folder, fill):
    from filelock import FileLock

    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            draft = folder.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            fill(draft)
            draft.rename(folder)


def install():
    _make_once(FOLDER, _install_vllm_ascend)
    if is_pinned():
        _make_once(PINNED_SITE, _install_pinned)


def _install_vllm_ascend(folder):
    from uv import find_uv_bin

    site = folder / SITE.name
    options = ["--quiet", "--no-deps", "--python", sys.executable, "--target", site]
    subprocess.run([find_uv_bin(), "pip", "install", *options, "-r", _REQUIREMENTS], check=True)

    # The wheel is built for A2. Only this file says so.
    _replace(
        site / "vllm_ascend/_build_info.py",
        f"import os\n__device_type__ = os.environ['{CHIP_VARIABLE}'].upper()\n",
    )
    # Importing torch loads the mock through the entry point that would load torch_npu.
    (site / "torch_npu").rename(folder / REAL_TORCH_NPU.name)
    _replace(next(site.glob("torch_npu-*/entry_points.txt")), _ENTRY_POINT)


def _install_pinned(site):
    """With pip, which takes torch's build for CPUs where its settings offer one, and else PyPI's for CUDA.

    That one needs its own libraries. For the other packages, the dependencies in .venv will do.
    """
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
    pip += ["--target", site, "--constraint", PINNED_REQUIREMENTS]
    subprocess.run([*pip, "torch"], check=True)
    subprocess.run([*pip, "--no-deps", "--upgrade", "torchvision", "transformers"], check=True)


def _replace(path, text):
    path.unlink()  # It is a link into uv's cache.
    path.write_text(text)


def variables(chip, **more):
    """The environment of a process on a mocked `chip`. Its children inherit the mock."""
    install()
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("VLLM_", "PYTEST_"))}
    return {
        **inherited,
        CHIP_VARIABLE: chip,
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT, SITE] + [PINNED_SITE] * is_pinned())),
        "HOME": str(FOLDER / "home"),  # vllm-ascend writes its settings and logs there.
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_ASCEND_K3_SOC": chip,
        # vLLM keeps Triton without a driver only if the list of GPUs is empty.
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        **more,
    }


def python(chip, *arguments, timeout=900, **more):
    """Runs Python on a mocked `chip`, with `more` in its environment. Its errors are in `stdout` too."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=variables(chip, **more),
        cwd=ROOT,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=timeout,
    )


def run_tests(chip):
    """Runs tests/ascend on a mocked `chip`, and returns pytest's last line. Each test's time is in build/."""
    report = f"--junitxml=build/ascend-{chip}.xml"
    run = python(chip, "-m", "tests.ascend", chip, "-q", "--tb=short", report, timeout=3600)
    assert run.returncode == 0, run.stdout
    return run.stdout.splitlines()[-1]
