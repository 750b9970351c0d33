"""The tensors that a K3 checkpoint must hold, derived from its config and its format."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

from vllm_ascend_k3.checkpoint.errors import CheckpointError
from vllm_ascend_k3.checkpoint.formats import PLAIN_FORMAT, Format
from vllm_ascend_k3.checkpoint.layout import (
    Config,
    Layout,
    mtp_layers,
    mtp_layout,
    size,
    target_layout,
    text_config,
    text_prefix,
)
from vllm_ascend_k3.checkpoint.schemes.base import FLOATS, PLAIN, Field, Scheme

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class Manifest:
    layout: Layout
    format: Format = PLAIN_FORMAT
    draft_prefixes: tuple[str, ...] = ()  # MTP layers, which the target model does not read
    cache_scales: dict[str, Field] = field(default_factory=dict)  # Stored, and no weight of the layout.
    fields: dict[str, Field] = field(init=False)

    def __post_init__(self) -> None:
        self.fields = dict(self.cache_scales)
        for name, weight in self.layout.items():
            self.fields |= self.fields_of(name, weight.shape)

    def fields_of(self, name: str, shape: tuple[int, ...]) -> dict[str, Field]:
        """The tensors that stand for one weight of the layout, or for a rank's part of it."""
        matrix = name.removesuffix(".weight")
        if (scheme := self.format.scheme(matrix)) is PLAIN:
            return {name: Field(shape)}
        scheme.check_size(matrix, *shape)
        return {f"{matrix}.{suffix}": tensor for suffix, tensor in _fields(scheme, *shape).items()}

    def fault(self, name: str, shape: tuple[int, ...], dtype: str) -> str:
        """What is wrong with a tensor that a checkpoint holds, or ""."""
        if name not in self.fields:
            return f"{name} is a tensor that the config does not imply"
        expected = self.fields[name]
        # A_log ships padded: the heads come first.
        padded = name.endswith(".A_log") and len(shape) == 1 and shape > expected.shape
        if shape != expected.shape and not padded:
            return f"{name} has shape {list(shape)}; the config implies {list(expected.shape)}"
        if dtype not in expected.dtypes:
            return f"{name} has dtype {dtype}; accepted: {', '.join(expected.dtypes)}"
        return ""


@cache  # A layer's experts all have the same.
def _fields(scheme: Scheme, rows: int, columns: int) -> dict[str, Field]:
    return scheme.fields(rows, columns)


def tensor_manifest(config: Any, format: Format = PLAIN_FORMAT) -> Manifest:
    """The target model's, with or without a vision tower.

    `config` is the object in `config.json`, or vLLM's class for it.
    """
    config = _as_dict(config)
    drafts = (f"{text_prefix(config)}model.layers.{index}." for index in mtp_layers(text_config(config)))
    layout = target_layout(config, rotated=format.rotation is not None)
    return Manifest(layout, format, tuple(drafts), cache_scale_fields(config, format, layout))


def cache_scale_fields(config: Config, format: Format, layout: Layout) -> dict[str, Field]:
    """Those of the layout's MLA layers: one for each head of the query, and one for the latent."""
    fields = {}
    for name in sorted(text_prefix(config) + name for name in format.cache_scales):
        attention, operand, suffix = name.rsplit(".", 2)
        if f"{attention}.kv_b_proj.weight" in layout:
            heads = size(text_config(config), "num_attention_heads") if operand == "fa_q" else 1
            fields[name] = Field((heads, 1), FLOATS if suffix == "scale" else ("int8", "float32"))
    return fields


def mtp_manifest(config: Any, format: Format = PLAIN_FORMAT) -> Manifest:
    """The MTP layers', less any copies of the target's embedding and head."""
    return Manifest(mtp_layout(_as_dict(config))[0], format)


def _as_dict(config: Any) -> Config:
    return config if isinstance(config, dict) else dict(config.to_dict())


def checked_against(
    manifest: Manifest, weights: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """Pass weights on, and raise at a tensor that is unknown, misshapen or missing."""
    missing = dict.fromkeys(manifest.fields)
    for name, tensor in weights:
        if name.startswith(manifest.draft_prefixes):
            continue
        if fault := manifest.fault(name, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")):
            raise CheckpointError(fault)
        missing.pop(name, None)
        if name not in manifest.cache_scales:
            yield name, tensor
    if missing:
        first = ", ".join(list(missing)[:5])
        raise CheckpointError(f"The checkpoint lacks {len(missing)} tensor(s), first: {first}")
