"""A digest of a checkpoint that a change to any one tensor shows in, at a small cost to a server's start.

A checkpoint of up to 1 GiB is read whole. Of a larger one every tensor is sampled, because training and
merging change a matrix throughout. A sample spans every column, so a change to one head's shows too. The
rows of an embedding or a router are trained one by one, so those are read whole. A machine works the
digest out once, and keeps it for as long as the files stay as they are.
"""

import fcntl
import functools
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
from blake3 import blake3

WHOLE_CHECKPOINT = 1 << 30
WHOLE_TENSOR = 64 << 10
SAMPLE = 4 << 10
# A tensor has a sample for each such stretch. A routed expert's has one: there are half a million of them.
STRETCH = 1 << 20
_MAX_HEADER = 100_000_000  # The limit of the safetensors format.
_PIECE = 8 << 20
_CACHE_VERSION = 2  # Raise it with any change to what is read.
_DIGEST_CHARACTERS = 64
_TRAINED_BY_ROW = re.compile(r"embed|\.gate\.")
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")

# Beside config.json, these decide how tensors are read and what an image becomes.
_DESCRIPTIONS = ("*.index.json", "quant_model_description.json", "preprocessor_config.json")


class File(NamedTuple):
    path: Path
    size: int
    inode: int
    modified: int
    changed: int  # A copy can keep the time above, but no program can set this one.


Files = tuple[File, ...]
Span = tuple[int, int]  # An offset and a length.


class _Entry(msgspec.Struct, gc=False):
    data_offsets: tuple[int, int] = (0, 0)  # `__metadata__` has none.
    shape: tuple[int, ...] = ()


def weight_files(folder: Path) -> Files:
    """As vLLM finds them, and QuaRot's rotation. Empty if the weights are not in this folder."""
    for pattern in ("*.safetensors", "*.bin", "*.pt", "**/*.safetensors"):
        if paths := set(folder.glob(pattern)):
            paths.update(folder.glob("optional/*.safetensors"))
            break
    return _stamped(paths)


def fingerprint(folder: Path, cache: Path) -> str:
    """The same in any folder, and however the JSON files are spaced."""
    weights = weight_files(folder)
    descriptions = _stamped(path for pattern in _DESCRIPTIONS for path in folder.glob(pattern))
    config = json.dumps(json.loads((folder / "config.json").read_bytes()), sort_keys=True)
    if _is_small(weights):
        return _digest(config, descriptions, weights)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        note = (
            cache / f"v{_CACHE_VERSION}-{blake3(repr((config, descriptions, weights)).encode()).hexdigest()}"
        ).open("a+")
    except OSError:  # A home folder that is read-only.
        return _digest(config, descriptions, weights)
    with note:
        fcntl.flock(note, fcntl.LOCK_EX)  # One process of a machine reads, and the others wait for it.
        note.seek(0)
        if len(digest := note.read()) != _DIGEST_CHARACTERS:
            note.truncate(0)
            note.write(digest := _digest(config, descriptions, weights))
        return digest


@functools.cache  # vLLM checks a configuration several times.
def start_ahead(folder: Path, cache: Path) -> None:
    """Fills the cache while the weights load. In a process, because the caller is about to fork."""
    if not _is_small(weight_files(folder)):
        quiet = subprocess.DEVNULL  # Whoever needs the digest will meet the same error.
        subprocess.Popen(
            [sys.executable, "-m", __name__, folder, cache], stdin=quiet, stdout=quiet, stderr=quiet
        )


def _stamped(paths: Iterable[Path]) -> Files:
    stats = ((path, path.stat()) for path in sorted(paths))
    return tuple(
        File(path.absolute(), x.st_size, x.st_ino, x.st_mtime_ns, x.st_ctime_ns) for path, x in stats
    )


def _is_small(weights: Files) -> bool:
    return sum(file.size for file in weights) <= WHOLE_CHECKPOINT


def _digest(config: str, descriptions: Files, weights: Files) -> str:
    digest, whole = blake3(config.encode()), _is_small(weights)
    for description in descriptions:
        digest.update(description.path.read_bytes().translate(None, b" \t\r\n"))
    for path, size, *_ in weights:
        with path.open("rb") as file:
            spans, descriptor = list(_pieces(0, size) if whole else _samples(path, file, size)), file.fileno()
            # Asked for all at once, the samples arrive side by side, and without what follows each.
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            for start, length in spans:
                os.posix_fadvise(descriptor, start, length, os.POSIX_FADV_WILLNEED)
            for start, length in spans:
                digest.update(os.pread(descriptor, length, start))
    return digest.hexdigest()


def _samples(path: Path, file: BinaryIO, size: int) -> Iterator[Span]:
    if path.suffix != ".safetensors":  # Only running its code would tell where its tensors lie.
        yield from _pieces(0, size)
        return
    header_bytes = int.from_bytes(file.read(8), "little")
    try:
        entries = msgspec.json.decode(file.read(min(header_bytes, _MAX_HEADER)), type=dict[str, _Entry])
    except msgspec.DecodeError as error:
        raise ValueError(f"{path} has no safetensors header: {error}") from None
    data = 8 + header_bytes
    yield from _pieces(0, data)
    for name, entry in entries.items():
        first, last = entry.data_offsets
        length = min(last, size) - first
        if length <= WHOLE_TENSOR or _TRAINED_BY_ROW.search(name):
            yield from _pieces(data + first, length)
            continue
        count = 1 if _ONE_EXPERT.search(name) else -(-length // STRETCH)
        row = length // max(entry.shape[0], 1) if len(entry.shape) == 2 else 0
        width = min(max(row, SAMPLE), STRETCH)
        for sample in range(count):  # From the middle of each stretch, since padding lies at the ends.
            yield data + first + length * (2 * sample + 1) // (2 * count), width


def _pieces(start: int, length: int) -> Iterator[Span]:
    return ((start + at, min(_PIECE, length - at)) for at in range(0, length, _PIECE))


if __name__ == "__main__":
    fingerprint(*map(Path, sys.argv[1:]))
