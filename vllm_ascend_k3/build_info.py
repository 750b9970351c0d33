"""What this installation was built from, and which operators did not compile. Loads no torch.

build_aclnn.sh writes `build.json` into `npu_package.FOLDER`:

    {
      "version": 1,
      "built_at": "2026-12-29T14:00:00+00:00",
      "failures": {"a3": {"chunk_kda_fwd": "the compiler's message"}, "a5": {}}
    }

`failures` has a key for each chip that was asked for. Under it, an operator has the name of its folder
in csrc/.
"""

import hashlib
import json
import shutil
import subprocess
from pathlib import Path

from vllm_ascend_k3 import npu_package

RECORD = "build.json"
VERSION = 1
CHIPS = ("a3", "a5")
PACKAGE = Path(__file__).parent
# setup.py writes it into each wheel and source archive.
COMMIT_FILE = "_commit.txt"


def commit() -> str | None:
    """The commit that a wheel was built from, or the HEAD of a checkout. None if neither is known."""
    if (PACKAGE / COMMIT_FILE).exists():
        return (PACKAGE / COMMIT_FILE).read_text().strip()
    # Git would search further up, and find the repository that merely holds the virtual environment.
    if not (PACKAGE.parent / ".git").exists() or shutil.which("git") is None:
        return None
    command = ["git", "-C", str(PACKAGE.parent), "rev-parse", "--verify", "--quiet", "HEAD"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None


def build_id() -> str:
    """Changes with any file of the NPU package or its launcher. It is "none" where there is no package."""
    files = sorted(path for path in npu_package.FOLDER.rglob("*") if path.is_file())
    if not files:
        return "none"
    digest = hashlib.sha256()
    for path in files:
        status = path.stat()
        digest.update(
            f"{path.relative_to(npu_package.FOLDER)} {status.st_size} {status.st_mtime_ns}\n".encode()
        )
        # Some image builders give every file the same time.
        if path.name == RECORD:
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def failures(chip: str) -> dict[str, str]:
    """The compiler's message for each operator that did not compile for the chip.

    Raises ValueError if the record is damaged or has another version.
    """
    if chip not in CHIPS:
        raise ValueError(f"chip: got {chip!r}, expected one of {', '.join(CHIPS)}")
    path = npu_package.FOLDER / RECORD
    if not path.exists():
        return {}
    try:
        record = json.loads(path.read_bytes())
        if record["version"] != VERSION:
            raise ValueError(f"it has version {record['version']}, and this package reads {VERSION}")
        return dict(record["failures"].get(chip, {}))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} cannot be read ({error}): run build_aclnn.sh again") from error
