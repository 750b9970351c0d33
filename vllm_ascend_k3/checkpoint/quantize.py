"""Turns a checkpoint into another format, a matrix at a time, by rounding to nearest."""

from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from vllm_ascend_k3.checkpoint import formats, output_formats, quarot
from vllm_ascend_k3.checkpoint.errors import CheckpointError
from vllm_ascend_k3.checkpoint.folder import Checkpoint
from vllm_ascend_k3.checkpoint.headers import Header
from vllm_ascend_k3.checkpoint.layout import target_layout
from vllm_ascend_k3.checkpoint.manifest import Manifest
from vllm_ascend_k3.checkpoint.schemes.base import PLAIN
from vllm_ascend_k3.checkpoint.writer import Progress, writing


def quantize(source: Checkpoint, out: Path, format: str, rotate: bool, progress: Progress) -> None:
    source.require_sound()
    if source.format.rotation:
        raise CheckpointError(
            f"{source.path} is rotated already; start from the checkpoint that it was made of"
        )
    if rotate and format not in (*output_formats.MODELSLIM, *output_formats.PLAIN):
        raise CheckpointError(f"only ModelSlim's description can record QuaRot, and {format} has none")
    layout = source.manifest.layout | target_layout(source.config, rotated=rotate)
    config, description = output_formats.describe(source.config, layout, format, rotate)
    manifest = Manifest(layout, formats.read_format(config, description))
    headers = dict(_headers(source, manifest, config["dtype"]))
    if description is not None:
        schemes = {name: manifest.format.scheme(name.rpartition(".")[0]) for name in headers}
        description |= {name: "FLOAT" if scheme is PLAIN else scheme.name for name, scheme in schemes.items()}

    rotation = quarot.Rotation(source.config, lambda name: _read(source, name)) if rotate else None
    record = {"command": "quantize", "recipe": format, "quarot": rotate}
    with writing(source, out, config, description, headers, record, progress) as writer:
        for name in layout:
            weight = rotation.rotated(name) if rotation else _read(source, name)
            if not (weight.isfinite().all() or name.endswith(".A_log")):  # Its padding may hold anything.
                raise CheckpointError(f"{name} has a value that is not finite")
            matrix = name.removesuffix(".weight")
            if (scheme := manifest.format.scheme(matrix)) is PLAIN:
                writer.put_tensor(name, weight)
                continue
            for suffix, tensor in scheme.encode(weight).items():
                writer.put_tensor(f"{matrix}.{suffix}", tensor)
        if rotation:
            (path := writer.folder / output_formats.ROTATION_FILE).parent.mkdir()
            save_file(rotation.file_tensors(), path)


def _read(source: Checkpoint, name: str) -> Tensor:
    """A weight of the layout, in float32."""
    matrix = name.removesuffix(".weight")
    if (scheme := source.format.scheme(matrix)) is PLAIN:
        return source.tensors[name].read().float()
    stored = source.manifest.fields_of(name, source.manifest.layout[name].shape)
    tensors = {field.rpartition(".")[2]: source.tensors[field].read() for field in stored}
    scheme.check_values(matrix, tensors)
    return scheme.decode(tensors, torch.float32)


def _headers(source: Checkpoint, manifest: Manifest, dtype: str) -> Iterable[tuple[str, Header]]:
    for name, field in manifest.fields.items():
        if manifest.format.scheme(name.rpartition(".")[0]) is not PLAIN:
            yield name, Header(field.shape, field.dtypes[0])
        elif len(field.shape) != 2 and dtype != "float32":
            yield name, source.tensors[name].header  # Some of the small ones ship in float32.
        else:
            yield name, Header(source.tensors[name].header.shape if "A_log" in name else field.shape, dtype)
