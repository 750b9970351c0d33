"""safetensors' headers. The library maps whole files, and cannot say which tensor a short file lacks."""

import json
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm_ascend_k3.checkpoint.errors import CheckpointError

if TYPE_CHECKING:
    from torch import Tensor

# The library's own limit.
MAX_HEADER_BYTES = 100_000_000
# K3's tensors have up to four. A product of many large sizes would take minutes.
MAX_AXES = 16
CHUNK_BYTES = 16 << 20
_LENGTH_BYTES = 8

# The file's name for a dtype, torch's name, and its bytes.
_DTYPES = [
    ("BOOL", "bool", 1),
    ("U8", "uint8", 1),
    ("I8", "int8", 1),
    ("I16", "int16", 2),
    ("I32", "int32", 4),
    ("I64", "int64", 8),
    ("F8_E4M3", "float8_e4m3fn", 1),
    ("F8_E5M2", "float8_e5m2", 1),
    ("F8_E8M0", "float8_e8m0fnu", 1),
    ("BF16", "bfloat16", 2),
    ("F16", "float16", 2),
    ("F32", "float32", 4),
    ("F64", "float64", 8),
]
DTYPES = {stored: dtype for stored, dtype, _ in _DTYPES}
ITEMSIZE = {dtype: itemsize for _, dtype, itemsize in _DTYPES}
_DTYPE_NAMES = {dtype: stored for stored, dtype, _ in _DTYPES}


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEMSIZE[self.dtype]


class Stored(NamedTuple):
    """A tensor in a file."""

    header: Header
    path: Path
    offset: int

    def chunks(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.header.nbytes, CHUNK_BYTES):
                wanted = min(CHUNK_BYTES, self.header.nbytes - start)
                if len(chunk := file.read(wanted)) < wanted:
                    raise CheckpointError(f"{self.path.name} became shorter while it was read")
                yield chunk

    def read(self) -> "Tensor":
        import torch

        data = bytearray().join(self.chunks())
        return torch.frombuffer(data, dtype=getattr(torch, self.header.dtype)).view(self.header.shape)


def read_header(path: Path) -> dict[str, Stored]:
    """The file's tensors in the order of their bytes, all of which are there."""
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise CheckpointError(f"{path.name} is not a file")
        with path.open("rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            if length > MAX_HEADER_BYTES:
                raise CheckpointError(f"{path.name} is no safetensors file (a Git LFS pointer, perhaps)")
            if (start := _LENGTH_BYTES + length) > size:
                raise CheckpointError(f"{path.name} is truncated: it ends in its header, at byte {size:,}")
            text = file.read(length)
    except OSError as error:
        raise CheckpointError(f"{path.name} cannot be read: {error.strerror}") from error
    try:
        entries = json.loads(text).items()
    except (ValueError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{path.name} is no safetensors file: its header is no JSON object") from error

    found = {name: _stored(path, start, name, entry) for name, entry in entries if name != "__metadata__"}
    tensors = dict(sorted(found.items(), key=lambda item: (item[1].offset, item[1].header.nbytes)))
    end = start
    for name, tensor in tensors.items():
        if tensor.offset != end:
            raise CheckpointError(f"{path.name}: {name} does not start where the tensor before it ends")
        if (end := end + tensor.header.nbytes) > size:
            raise CheckpointError(
                f"{path.name} is truncated: it has {size:,} bytes, and {name} ends at {end:,}"
            )
    if end != size:
        raise CheckpointError(f"{path.name} has {size - end:,} bytes behind its last tensor")
    return tensors


def _stored(path: Path, start: int, name: str, entry: Any) -> Stored:
    match entry:
        case {"shape": list(axes)} if len(axes) > MAX_AXES:
            raise CheckpointError(f"{path.name}: {name} has {len(axes):,} axes, and the limit is {MAX_AXES}")
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(begin), int(end)]} if (
            dtype in DTYPES
        ):
            header = Header(tuple(shape), DTYPES[dtype])
            if (
                all(type(size) is int and 0 <= size < 1 << 63 for size in shape)
                and header.nbytes == end - begin
            ):
                return Stored(header, path, start + begin)
    raise CheckpointError(f"{path.name}: {name} has the unusable header {entry!r:.200}")


def create_file(path: Path, headers: dict[str, Header]) -> dict[str, Stored]:
    """Writes a file's header, and returns the place of each tensor's bytes."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    begins, end = {}, 0
    # The widest elements go first, so that all are aligned.
    for name, header in sorted(headers.items(), key=lambda item: -ITEMSIZE[item[1].dtype]):
        begins[name], end = end, end + header.nbytes
        span = [begins[name], end]
        entries[name] = {"dtype": _DTYPE_NAMES[header.dtype], "shape": header.shape, "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    start = path.write_bytes(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    return {name: Stored(header, path, start + begins[name]) for name, header in headers.items()}
