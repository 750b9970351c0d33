"""A checkpoint's folder, known from its JSON files and its headers alone."""

import hashlib
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from vllm_ascend_k3.checkpoint.architecture import check_architecture
from vllm_ascend_k3.checkpoint.errors import CheckpointError
from vllm_ascend_k3.checkpoint.formats import DESCRIPTION, GLOBAL_ROTATION, read_format, read_json
from vllm_ascend_k3.checkpoint.headers import Stored, read_header
from vllm_ascend_k3.checkpoint.layout import mtp_layout, size, text_config
from vllm_ascend_k3.checkpoint.manifest import Manifest, cache_scale_fields, tensor_manifest

CONFIG = "config.json"
INDEX_SUFFIX = ".safetensors.index.json"
_USUAL_INDEX = f"model{INDEX_SUFFIX}"
# What `shrink` and `quantize` leave in their output.
RECORD = "k3_manifest.json"
RECORD_VERSION = 1


def has_safetensors(path: Path) -> bool:
    return any(path.glob("*.safetensors")) or any(path.glob(f"*{INDEX_SUFFIX}"))


def inside(folder: Path, name: object, named_by: str) -> Path:
    """The file that a checkpoint names. Links are let through: the Hugging Face cache is made of them."""
    if not isinstance(name, str) or not name or "\0" in name:
        raise CheckpointError(f"{named_by} {name!r}, which is no file name")
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise CheckpointError(f"{named_by} {name}, which is outside the checkpoint's folder")
    return folder / name


def digest(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


class Checkpoint:
    """Raises if the JSON files are unusable. Faults of shards and tensors are collected."""

    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            raise CheckpointError(f"{path} is not a folder")
        self.path = path
        if (path / RECORD).exists() and (found := read_json(path / RECORD).get("version")) != RECORD_VERSION:
            raise CheckpointError(f"{RECORD} has version {found!r}, and this release reads {RECORD_VERSION}")
        self.config = read_json(path / CONFIG)
        self.description = read_json(path / DESCRIPTION) if (path / DESCRIPTION).exists() else None
        self.format = read_format(self.config, self.description)
        self.tensors: dict[str, Stored] = {}
        self.file_faults: list[str] = []
        self._index_name, self._index = self._read_index()
        # vLLM reads every file, unless an index of the usual name lists them. ModelSlim's has another.
        unlisted = () if self._index_name == _USUAL_INDEX else path.glob("*.safetensors")
        self.shards = sorted({*self._index.values(), *unlisted})
        self._unread: set[Path] = set()
        self._read_shards()
        self.rotation_file = self._find_rotation()

    @cached_property
    def manifest(self) -> Manifest:
        """The target's tensors, and those of the MTP layers if any of them is here."""
        check_architecture(self.config)
        target = tensor_manifest(self.config, self.format)
        names = self.tensors.keys() | self._index.keys()
        if not any(name.startswith(target.draft_prefixes) for name in names):
            return target
        needed, copies = mtp_layout(self.config)
        layout = target.layout | needed | {name: weight for name, weight in copies.items() if name in names}
        return Manifest(
            layout, self.format, cache_scales=cache_scale_fields(self.config, self.format, layout)
        )

    def faults(self) -> list[str]:
        """Every fault, each with its file and its tensor."""
        faults = list(self.file_faults)
        for name, tensor in self.tensors.items():
            if fault := self.manifest.fault(name, *tensor.header):
                faults.append(f"{tensor.path.name}: {fault}")
        if self.shards and (self._index or not self._unread):
            # What a faulty shard should hold is not reported again.
            absent = (name for name in self.manifest.fields if name not in self.tensors)
            faults += [self._missing(name) for name in absent if self._index.get(name) not in self._unread]
        return faults + self._mixed_experts()

    def _mixed_experts(self) -> list[str]:
        """A layer's routed experts are stacked into one weight."""
        first: dict[str, str] = {}
        faults = []
        for matrix, scheme in self.format.described.items() if self.format.described else ():
            layer, routed, _ = matrix.partition(".experts.")
            if routed and scheme.name != (usual := first.setdefault(layer, scheme.name)):
                faults.append(
                    f"{DESCRIPTION}: {matrix} is {scheme.name}, and its layer's first expert {usual}"
                )
        return faults

    def require_sound(self, *, files_only: bool = False) -> None:
        if faults := self.file_faults if files_only else self.faults():
            more = f" (and {len(faults) - 1:,} more; `vllm-ascend-k3 checkpoint inspect` lists them)"
            raise CheckpointError(f"{self.path}: {faults[0]}{more if faults[1:] else ''}")

    def _read_index(self) -> tuple[str, dict[str, Path]]:
        indexes = sorted(self.path.glob(f"*{INDEX_SUFFIX}"), key=lambda p: (p.name != _USUAL_INDEX, p))
        if not indexes:
            return "", {}
        name = indexes[0].name
        if not isinstance(weight_map := read_json(indexes[0]).get("weight_map"), dict) or not weight_map:
            raise CheckpointError(f"{name} has no weight_map")
        files: dict[str, Path] = {}
        for tensor, file in weight_map.items():
            if not isinstance(file, str) or file not in files:
                files[file] = inside(self.path, file, f"{name} puts {tensor} in")
        return name, {tensor: files[file] for tensor, file in weight_map.items()}

    def _read_shards(self) -> None:
        if not self.shards:
            self.file_faults.append("there is no .safetensors file")
        first_tensors = {shard: name for name, shard in reversed(self._index.items())}
        for shard in self.shards:
            try:
                if shard in first_tensors and not shard.exists():
                    raise CheckpointError(f"{shard.name} is missing; it should hold {first_tensors[shard]}")
                tensors = read_header(shard)
            except (CheckpointError, OSError) as error:
                self.file_faults.append(str(error))
                self._unread.add(shard)
                continue
            for name, tensor in tensors.items():
                if (other := self.tensors.setdefault(name, tensor)) is not tensor:
                    self.file_faults.append(f"{shard.name}: {name} is also in {other.path.name}")

    def _find_rotation(self) -> Path | None:
        if self.format.rotation is None:
            return None
        path = inside(self.path, self.format.rotation, f"{DESCRIPTION} puts {GLOBAL_ROTATION} in")
        try:
            found = read_header(path).get(GLOBAL_ROTATION)
        except CheckpointError as error:
            self.file_faults.append(f"{error}; it should hold {GLOBAL_ROTATION}")
            return path
        hidden = size(text_config(self.config), "hidden_size")
        if found is None or found.header.shape != (hidden, hidden):
            self.file_faults.append(f"{path.name} holds no {GLOBAL_ROTATION} of shape [{hidden}, {hidden}]")
        return path

    def _missing(self, name: str) -> str:
        if name in self._index:
            return f"{self._index[name].name}: {name} is missing, though {self._index_name} puts it there"
        if self._index_name or len(self.shards) == 1:
            return f"{self._index_name or self.shards[0].name}: {name} is missing"
        return f"{self.shards[0].name} to {self.shards[-1].name}: {name} is missing"
