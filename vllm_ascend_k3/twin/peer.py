"""vllm-ascend's own kernels, unmodified, as its source distribution has them."""

import functools
import logging
import os
import subprocess
import tempfile
import venv
from pathlib import Path

from vllm_ascend_k3.envs import cache_folder
from vllm_ascend_k3.twin.programs import Operator

VERSION = "0.27.1rc1"
SHA256 = "6fa8b357b624df4c8810c445da24082a9147009d8fe1db33eff815c8ab9805f0"
FOLDERS = {
    "RecurrentKda": "recurrent_kda",
    "KdaGateCumsum": "kda_gate_cumsum",
    "KdaLayoutSwap12": "kda_layout_swap12",
}

logger = logging.getLogger(__name__)


@functools.cache
def operator(operator_type: str, *, checks: bool = True) -> Operator:
    """For an A3. On an A5 RecurrentKda takes the register API, which the twin does not run."""
    csrc = sources()
    folder = csrc / "attention" / FOLDERS[operator_type]
    return Operator(folder, operator_type, include=[csrc / "common" / "include"], checks=checks)


def sources() -> Path:
    """The distribution's `csrc`, which is downloaded to the cache on first use."""
    target = cache_folder() / f"vllm-ascend-{VERSION}"
    if not target.is_dir():
        logger.info("Downloading the sources of vllm-ascend %s (18 MB) to %s", VERSION, target)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            unpacked = _download(Path(scratch))
            try:
                unpacked.rename(target)
            except OSError:
                if not target.is_dir():  # unless another process came first
                    raise
    return target


def _download(scratch: Path) -> Path:
    # pip checks the hash, unpacks, and would then run setup.py for the metadata. In an empty environment
    # it stops just before that, at the missing build requirements, and --no-clean leaves the files.
    venv.create(scratch / "empty", with_pip=True, symlinks=True)
    (wanted := scratch / "wanted.txt").write_text(f"vllm-ascend=={VERSION} --hash=sha256:{SHA256}\n")
    options = "--no-deps --no-binary :all: --no-build-isolation --check-build-dependencies --no-clean"
    pip = subprocess.run(
        [scratch / "empty/bin/python", "-I", "-m", "pip", "download", *options.split(), "-r", wanted],
        cwd=scratch,
        env={**os.environ, "TMPDIR": str(scratch)},
        capture_output=True,
        text=True,
        check=False,
    )
    found = list(scratch.glob("pip-download-*/*/csrc"))
    if not found or "build dependencies" not in pip.stderr:
        raise RuntimeError(f"pip could not download vllm-ascend {VERSION}:\n{pip.stderr.strip()}")
    return found[0]
