"""What the processes of one recording have worked out, so that none does it again."""

import hashlib
import pickle
from pathlib import Path

from filelock import FileLock

folder: Path | None = None


def once(key, compute):
    file = folder / hashlib.sha256(repr(key).encode()).hexdigest()
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            file.write_bytes(pickle.dumps(compute()))
        return pickle.loads(file.read_bytes())
