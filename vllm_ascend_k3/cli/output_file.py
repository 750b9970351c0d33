"""A file that a command writes whole, and that replaces only an earlier one of its own kind."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from vllm_ascend_k3.errors import CommandError

# A trace of every benchmark is the largest, at a small part of this.
_MAX_BYTES = 1 << 30


@dataclass(frozen=True)
class OutputFile:
    option: str
    path: Path
    # At the top of every file of this kind, in any version. None if it is not JSON.
    keys: tuple[str, ...] | None
    # Somewhere in it, where other programs write the same format.
    phrase: bytes = b""

    def check(self) -> None:
        """Call it before the work, which may take long."""
        if self.path.is_dir() or not os.access(self.path.parent, os.W_OK):
            raise CommandError(f"{self.option}: cannot write {self.path}")
        if os.path.lexists(self.path) and not self._is_replaceable():
            raise CommandError(
                f"{self.option}: {self.path} is another kind of file, and is never overwritten"
            )

    def write(self, text: str) -> None:
        self.check()
        target = self.path.resolve()
        draft = target.with_name(f".{target.name[:50]}.{os.urandom(8).hex()}")
        try:
            draft.write_text(text + "\n", encoding="utf-8")
            draft.replace(target)
        except OSError as error:
            raise CommandError(f"{self.option}: cannot write {self.path}: {error.strerror}") from error
        finally:
            draft.unlink(missing_ok=True)

    def _is_replaceable(self) -> bool:
        """An empty file is, since `mktemp` makes one."""
        try:
            if not self.path.is_file() or self.path.stat().st_size > _MAX_BYTES:
                return False
            if not (text := self.path.read_bytes()):
                return True
            if self.keys is None:
                return self.phrase in text
            content = json.loads(text)
        except (OSError, ValueError, RecursionError):
            return False
        return isinstance(content, dict) and content.keys() >= set(self.keys) and self.phrase in text
