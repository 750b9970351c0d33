"""Writes a checkpoint tensor by tensor, into a folder that gets its name only when it is whole."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_k3.checkpoint.destination import staged
from vllm_ascend_k3.checkpoint.errors import CheckpointError
from vllm_ascend_k3.checkpoint.folder import CONFIG, INDEX_SUFFIX, RECORD, RECORD_VERSION, Checkpoint, digest
from vllm_ascend_k3.checkpoint.formats import DESCRIPTION
from vllm_ascend_k3.checkpoint.headers import Header, Stored, create_file
from vllm_ascend_k3.checkpoint.layout import Config

SHARD_BYTES = 4 << 30
# Tokenizers, processors, chat templates, modeling code and licences.
_COMPANIONS = ("*.json", "*.py", "*.txt", "*.jinja", "*.model", "*.tiktoken", "LICENSE*")

# Is told the bytes that have been written, and their final number.
Progress = Callable[[int, int], None]


class Writer:
    def __init__(self, folder: Path, headers: dict[str, Header], stem: str, progress: Progress) -> None:
        self.folder, self._progress = folder, progress
        self._done, self._total = 0, sum(header.nbytes for header in headers.values())
        if self._total > (free := shutil.disk_usage(folder).free):
            raise CheckpointError(f"the output needs {self._total:,} bytes, and {free:,} are free")
        shards = list(_shards(headers))
        self.unwritten: dict[str, Stored] = {}
        for number, shard in enumerate(shards, 1):
            name = f"{stem}-{number:05}-of-{len(shards):05}" if shards[1:] else stem
            self.unwritten |= create_file(folder / f"{name}.safetensors", shard)
        if shards[1:]:
            files = {name: place.path.name for name, place in self.unwritten.items()}
            self.put_json(stem + INDEX_SUFFIX, {"metadata": {"total_size": self._total}, "weight_map": files})

    def put_bytes(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        place = self.unwritten.pop(name)
        with place.path.open("r+b") as file:
            file.seek(place.offset)
            for chunk in chunks:
                self._done += file.write(chunk)
                self._progress(self._done, self._total)
            assert file.tell() == place.offset + place.header.nbytes, name

    def put_tensor(self, name: str, tensor: Tensor) -> None:
        data = tensor.to(getattr(torch, self.unwritten[name].header.dtype)).contiguous()
        self.put_bytes(name, [data.view(torch.uint8).numpy().data])

    def put_json(self, name: str, content: Config) -> None:
        (self.folder / name).write_text(json.dumps(content, indent=1) + "\n")


@contextmanager
def writing(
    source: Checkpoint,
    out: Path,
    config: Config,
    description: Config | None,
    headers: dict[str, Header],
    record: dict[str, Any],
    progress: Progress,
) -> Iterator[Writer]:
    """The caller puts every tensor of `headers`. `record` says how they were made."""
    with staged(out) as folder:
        writer = Writer(folder, headers, "model" if description is None else "quant_model_weights", progress)
        yield writer
        writer.put_json(CONFIG, config)
        if description is not None:
            writer.put_json(DESCRIPTION, description)
        for path in {path for pattern in _COMPANIONS for path in source.path.glob(pattern) if path.is_file()}:
            if path.name not in (CONFIG, DESCRIPTION, RECORD) and not path.name.endswith(".index.json"):
                shutil.copyfile(path, folder / path.name)
        assert not writer.unwritten
        written = Checkpoint(folder)
        written.require_sound()
        files = {str(p.relative_to(folder)): digest(p) for p in sorted(folder.rglob("*")) if p.is_file()}
        origin = {
            "writer": f"vllm-ascend-k3 {version('vllm-ascend-k3')}",
            "source": source.path.resolve().name,
        }
        writer.put_json(
            RECORD,
            {"version": RECORD_VERSION, **origin, **record, "format": written.format.name, "files": files},
        )


def _shards(headers: dict[str, Header]) -> Iterator[dict[str, Header]]:
    shard: dict[str, Header] = {}
    size = 0
    for name, header in headers.items():
        if shard and size + header.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = header
        size += header.nbytes
    yield shard
