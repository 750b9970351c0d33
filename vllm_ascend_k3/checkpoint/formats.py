"""A checkpoint's format: the scheme of each of its matrices, as its config or description tells it."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vllm_ascend_k3.checkpoint.errors import CheckpointError
from vllm_ascend_k3.checkpoint.layout import LANGUAGE_MODEL, Config, section, text_config
from vllm_ascend_k3.checkpoint.schemes.base import PLAIN, Activations, Scheme
from vllm_ascend_k3.checkpoint.schemes.fp8 import Fp8Blocks, Mxfp8
from vllm_ascend_k3.checkpoint.schemes.integer import Int4Channels, Int8Channels
from vllm_ascend_k3.checkpoint.schemes.mxfp4 import Mxfp4
from vllm_ascend_k3.checkpoint.schemes.w4a16 import Int4Groups

DESCRIPTION = "quant_model_description.json"
# The tensor in QuaRot's file, and the key under which the description names that file.
GLOBAL_ROTATION = "global_rotation"
# The released model's index has 60 MB, and ModelSlim's description of it would have 110 MB.
MAX_JSON_BYTES = 1 << 30

# Kinds of matrix, by the end of their names.
EXPERTS = r"\.experts\.\d+\.w[123]"
SHARED_EXPERTS = r"\.shared_experts\.\w+_proj"
DENSE_MLP = r"\.mlp\.(gate|up|down)_proj"
LATENT = r"\.routed_expert_(down|up)_proj"
ATTENTION = r"\.self_attn\.\w+_proj(_with_mqa)?"


def any_of(*kinds: str) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(kinds)})$")


_PROJECTIONS = any_of(EXPERTS, SHARED_EXPERTS, DENSE_MLP, LATENT, ATTENTION)
# vLLM gives the latent projections no quantisation but ModelSlim's.
_FP8_PROJECTIONS = any_of(EXPERTS, SHARED_EXPERTS, DENSE_MLP, ATTENTION)
_MODELSLIM_SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Int8Channels(),
        Int4Channels(),
        Mxfp8(),
        Mxfp4("W4A8_MXFP", Activations.MXFP8, codes="weight"),
    )
}
_CACHE_SCALE = any_of(r"\.self_attn\.fa_[qkv]\.(scale|offset)")
# ModelSlim picks these by name.
_PARTIAL_SUMS = ("down_proj", "o_proj", "w2")


@dataclass(frozen=True)
class Format:
    """A matrix's name lacks `.weight`, and may have `language_model.` or not."""

    name: str = "plain"
    # The scheme of the matrices that `kinds` matches,
    common: Scheme = PLAIN
    kinds: re.Pattern[str] = _PROJECTIONS
    # unless they, a module around them or the end of their name is one of these,
    ignored: frozenset[str] = frozenset()
    # or they are listed here.
    described: dict[str, Scheme] = field(default_factory=dict, repr=False)
    # QuaRot's file, within the checkpoint's folder.
    rotation: str | None = None
    # The tensors that scale a quantised MLA cache, without `language_model.`. A float cache needs none.
    cache_scales: frozenset[str] = frozenset()

    def scheme(self, matrix: str) -> Scheme:
        matrix = matrix.removeprefix(LANGUAGE_MODEL)
        if matrix in self.described:
            return self.described[matrix]
        # Not `is`: a format reaches a spawned worker as a copy.
        if self.common == PLAIN or not self.kinds.search(matrix) or self._ignores(matrix):
            return PLAIN
        return self.common

    def _ignores(self, matrix: str) -> bool:
        if not self.ignored:
            return False
        parts = matrix.split(".")
        spans = (parts[start:end] for end in range(1, len(parts) + 1) for start in range(end))
        return any(".".join(span) in self.ignored for span in spans)


PLAIN_FORMAT = Format()
# The released `ignore` patterns miss layers that ship as plain weights, so they are not consulted.
RELEASED = Format("compressed-tensors MXFP4", Mxfp4(), any_of(EXPERTS))
FP8_AT_LOAD = Format("FP8 made at load", Mxfp8(), _FP8_PROJECTIONS)


def read_json(path: Path) -> Config:
    """As strict as vLLM, so that no file passes here and stops a server."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise CheckpointError(f"{path.name} is larger than the limit of {MAX_JSON_BYTES:,} bytes")
        found = json.loads(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error
    except CheckpointError:
        raise
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{path.name} is not JSON: {error}. vLLM reads strict JSON, in UTF-8 without a byte order mark"
        ) from error
    if not isinstance(found, dict):
        raise CheckpointError(f"{path.name} holds no JSON object")
    return found


def read_format(config: Config, description: Config | None = None) -> Format:
    """From `config.json` and, if there is one, ModelSlim's description."""
    if description is not None:
        return _modelslim(description)
    holder = config if config.get("quantization_config") else text_config(config)
    if not holder.get("quantization_config"):
        return PLAIN_FORMAT
    settings = section(holder, "quantization_config")
    match settings.get("quant_method"):
        case "compressed-tensors":
            return _compressed_tensors(settings)
        case "fp8":
            return _fp8(settings)
        case "ascend":
            raise CheckpointError(f"config.json names ModelSlim's format, and {DESCRIPTION} is missing")
        case method:
            raise _unsupported("quant_method", method, "compressed-tensors or fp8")


def _modelslim(description: Config) -> Format:
    if not str(version := description.get("version", "1.0.0")).startswith("1."):
        raise CheckpointError(f"{DESCRIPTION} has version {version}, and only version 1 is known")
    if found := description.get("kv_cache_type"):
        raise CheckpointError(f"{DESCRIPTION} has kv_cache_type {found!r:.80}, which is not for MLA's cache")
    if (fa_quant := description.get("fa_quant_type")) and fa_quant != "FAKQuant":
        raise CheckpointError(f"{DESCRIPTION} has fa_quant_type {fa_quant!r:.80}; supported: 'FAKQuant'")
    if description.get("group_size") and Int4Channels.name in description.values():
        raise CheckpointError(f"{DESCRIPTION} has a group_size, and {Int4Channels.name} is read by channel")
    described: dict[str, Scheme] = {}
    cache_scales = set()
    for tensor, name in description.items():
        matrix, dot, _ = tensor.removeprefix(LANGUAGE_MODEL).rpartition(".")
        # Only tensors have dots in their names, and the note on how a layer's attention was calibrated.
        if not dot or name == "FLOAT" or tensor.endswith(".self_attn.quant_type"):
            continue
        if name == "FAQuant" and _CACHE_SCALE.search(tensor):
            if not fa_quant:
                raise CheckpointError(
                    f"{DESCRIPTION}: {tensor} has the scheme {name!r}, and fa_quant_type is missing"
                )
            cache_scales.add(tensor.removeprefix(LANGUAGE_MODEL))
            continue
        if not isinstance(name, str) or name not in _MODELSLIM_SCHEMES:
            known = ", ".join(["FLOAT", *_MODELSLIM_SCHEMES])
            raise CheckpointError(
                f"{DESCRIPTION}: {tensor} has the scheme {name!r}; the known ones are {known}"
            )
        if not _PROJECTIONS.search(matrix):
            raise CheckpointError(f"{DESCRIPTION}: {tensor} is {name}, and can only be FLOAT")
        if described.setdefault(matrix, modelslim_scheme(name, matrix)).name != name:
            raise CheckpointError(f"{DESCRIPTION}: {tensor} is {name}, unlike the rest of its matrix")
    format = Format("ModelSlim", described=described, cache_scales=frozenset(cache_scales))
    match description.get("optional"):
        case {"quarot": {"rotation_map": {"global_rotation": str(rotation)}}}:
            return replace(format, name="ModelSlim with QuaRot", rotation=rotation)
        case {"quarot": _}:
            raise CheckpointError(f"{DESCRIPTION} lacks optional.quarot.rotation_map.global_rotation")
    return format


def modelslim_scheme(name: str, matrix: str) -> Scheme:
    scheme = _MODELSLIM_SCHEMES[name]
    if isinstance(scheme, Int4Channels) and matrix.endswith(_PARTIAL_SUMS):
        return Int4Channels(bias_parts=16)
    return scheme


def _compressed_tensors(settings: Config) -> Format:
    for extra in ("kv_cache_scheme", "transform_config", "sparsity_config"):
        if settings.get(extra):
            raise _unsupported(extra, settings[extra], "none")
    groups = section(settings, "config_groups")
    schemes = {_group_scheme(name, section(groups, name), settings.get("format")) for name in groups}
    if len(schemes) != 1:
        raise _unsupported("config_groups", list(groups), "one scheme, which is the routed experts'")
    scheme = schemes.pop()
    return replace(RELEASED, name=f"compressed-tensors {scheme.name}", common=scheme)


def _group_scheme(name: str, group: Config, packing: Any) -> Scheme:
    packing, weights = group.get("format") or packing, section(group, "weights")
    scheme: Scheme
    if packing == "mxfp4-pack-quantized":
        scheme, wanted = Mxfp4(), {"type": "float", "group_size": 32}
    elif packing == "pack-quantized":
        if type(inputs := weights.get("group_size")) is not int or inputs <= 0 or inputs % 8:
            raise _unsupported(f"{name}.weights.group_size", inputs, "a multiple of 8")
        scheme, wanted = Int4Groups(group=inputs), {"type": "int"}
    else:
        raise _unsupported("format", packing, "mxfp4-pack-quantized or pack-quantized")
    _require(f"{name}.weights", {"symmetric": True} | weights, wanted | {"num_bits": 4, "symmetric": True})
    _require(name, group, {"output_activations": None})
    if isinstance(scheme, Mxfp4) and group.get("input_activations"):
        mxfp8 = wanted | {"num_bits": 8, "dynamic": True}
        _require(f"{name}.input_activations", section(group, "input_activations"), mxfp8)
        return replace(scheme, activations=Activations.MXFP8)
    _require(name, group, {"input_activations": None})
    return scheme


def _fp8(settings: Config) -> Format:
    _require("quantization_config", settings, {"activation_scheme": "dynamic"})
    ignored = settings.get("ignored_layers") or settings.get("modules_to_not_convert") or []
    if not isinstance(ignored, list) or not all(isinstance(name, str) for name in ignored):
        raise _unsupported("ignored_layers", ignored, "a list of names")
    match settings.get("weight_block_size"):
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            names = frozenset(name.removeprefix(LANGUAGE_MODEL) for name in ignored)
            return Format("FP8", Fp8Blocks(block=(rows, columns)), _FP8_PROJECTIONS, names)
        case block:
            raise _unsupported("weight_block_size", block, "two sizes, since an NPU takes no other FP8")


def _require(name: str, found: Config, wanted: Config) -> None:
    for key, value in wanted.items():
        if found.get(key) != value:
            raise _unsupported(f"{name}.{key}", found.get(key), repr(value))


def _unsupported(key: str, found: Any, accepted: str) -> CheckpointError:
    return CheckpointError(f"config.json: {key} is {found!r}; supported: {accepted}")
