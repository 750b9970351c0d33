"""The folder that a checkpoint is written to. Nothing in it is ever replaced, and a kill can be retried."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from vllm_ascend_k3.checkpoint.errors import CheckpointError
from vllm_ascend_k3.checkpoint.folder import CONFIG, RECORD, digest
from vllm_ascend_k3.checkpoint.formats import read_json

# In a scratch folder: the work, and the file that its command keeps locked while it lives.
_WORK, _LOCK = "checkpoint", "vllm-ascend-k3.lock"


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A hidden folder, whose files become `out` when the block ends without an error."""
    # Before any check: `missing/../precious` does not exist until its first folder does.
    out = Path(os.path.realpath(out))
    prefix = f".{out.name[:50]}.partial-"
    # An empty folder is filled and not replaced: it may be a mount point, or somebody's working directory.
    home = out if out.is_dir() else out.parent
    for scratch in home.iterdir() if home.is_dir() else ():
        if scratch.name.startswith(prefix):
            _remove_if_abandoned(scratch, out)
    _require_empty(out, prefix)
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=home) as name, FileLock(Path(name, _LOCK)):
        folder = Path(name, _WORK)  # Has the usual permissions, which the scratch folder lacks.
        folder.mkdir()
        yield folder
        _require_empty(out, prefix)
        if home != out:
            folder.rename(out)
            return
        try:
            # Without its config, nothing takes the folder for a checkpoint.
            for path in sorted(folder.iterdir(), key=lambda path: (path.name == RECORD, path.name == CONFIG)):
                path.rename(out / path.name)
        finally:
            _take_back(folder, out)


def _require_empty(out: Path, prefix: str) -> None:
    if os.path.lexists(out) and not (out.is_dir() and all(x.name.startswith(prefix) for x in out.iterdir())):
        raise CheckpointError(f"{out} exists, and is never overwritten")


def _remove_if_abandoned(scratch: Path, out: Path) -> None:
    if scratch.is_symlink() or not (scratch / _LOCK).is_file():
        return
    try:
        with FileLock(scratch / _LOCK, timeout=0):
            _take_back(scratch / _WORK, out)
    except Timeout:
        raise CheckpointError(f"another command is writing {out}") from None
    shutil.rmtree(scratch)


def _take_back(folder: Path, out: Path) -> None:
    """The record moves last. While it has not, it names the files that have, and proves them ours."""
    try:
        files = read_json(folder / RECORD)["files"]
    except CheckpointError:
        return
    for name, recorded in files.items():
        if not (folder / name).exists() and (path := out / name).is_file() and digest(path) == recorded:
            path.unlink()
            if path.parent != out and not any(path.parent.iterdir()):
                path.parent.rmdir()
