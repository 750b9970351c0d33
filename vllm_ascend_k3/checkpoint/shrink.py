"""A checkpoint with fewer layers and experts. Bytes are copied as they are, so the format does not matter."""

import copy
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from vllm_ascend_k3.checkpoint.architecture import other_expert_counts
from vllm_ascend_k3.checkpoint.errors import CheckpointError
from vllm_ascend_k3.checkpoint.folder import Checkpoint
from vllm_ascend_k3.checkpoint.headers import Stored
from vllm_ascend_k3.checkpoint.layout import Config, is_kda_layer, mtp_layers, size, text_config
from vllm_ascend_k3.checkpoint.writer import Progress, writing

_LAYER = re.compile(r"(?<=model\.layers\.)\d+(?=\.|$)")
_EXPERT = re.compile(r"\.experts\.(\d+)(\.|$)")
_ROUTER = (".gate.weight", ".gate.e_score_correction_bias")


@dataclass(frozen=True)
class _Selection:
    layers: list[int]  # The source's numbers, with its MTP layers last.
    depth: int
    experts: int

    def renamed(self, name: str) -> str | None:
        """The new name of a tensor or a module, if it is kept."""
        if (expert := _EXPERT.search(name)) and int(expert[1]) >= self.experts:
            return None
        if not (layer := _LAYER.search(name)):
            return name
        old = int(layer[0])
        return _LAYER.sub(str(self.layers.index(old)), name) if old in self.layers else None

    def config(self, source: Config) -> Config:
        config = copy.deepcopy(source)
        text = text_config(config)
        is_kda = [is_kda_layer(text, index) for index in self.layers]
        text["num_hidden_layers"], text["num_experts"] = self.depth, self.experts
        text["num_experts_per_token"] = min(size(text, "num_experts_per_token"), self.experts)
        text["first_k_dense_replace"] = min(size(text, "first_k_dense_replace", 0), self.depth)
        # They only repeat the source's num_experts, or it would have been refused.
        for name in other_expert_counts(text):
            del text[name]
        # These two count from 1.
        text["linear_attn_config"] |= {
            "kda_layers": [number for number, kda in enumerate(is_kda, 1) if kda],
            "full_attn_layers": [number for number, kda in enumerate(is_kda[: self.depth], 1) if not kda],
        }
        for holder in [config] if text is config else [config, text]:
            settings = holder.get("quantization_config") or {}
            for key in settings.keys() & {"ignored_layers", "modules_to_not_convert"}:
                if not isinstance(settings[key] or [], list):
                    raise CheckpointError(f"config.json: {key} is {settings[key]!r}, and not a list of names")
                settings[key] = list(filter(None, map(self.renamed, settings[key] or ())))
        return config


def shrink(
    source: Checkpoint, out: Path, layers: int | None, experts: int | None, progress: Progress
) -> None:
    """Keeps the first layers and the first experts, and all of the vision tower and the MTP layers."""
    source.require_sound()
    text = text_config(source.config)
    depth = _count("layers", layers, size(text, "num_hidden_layers"))
    experts = _count("experts", experts, size(text, "num_experts"))
    kept = _Selection([*range(depth), *mtp_layers(text)], depth, experts)

    tensors = {
        new: _first_rows(tensor, experts) if name.endswith(_ROUTER) else tensor
        for name, tensor in source.tensors.items()
        if (new := kept.renamed(name))
    }
    description = source.description and {
        new: scheme for name, scheme in source.description.items() if (new := kept.renamed(name))
    }
    headers = {name: tensor.header for name, tensor in tensors.items()}
    record = {"command": "shrink", "layers": depth, "experts": experts}
    with writing(source, out, kept.config(source.config), description, headers, record, progress) as writer:
        for name, tensor in tensors.items():
            writer.put_bytes(name, tensor.chunks())
        if source.rotation_file:
            target = writer.folder / source.rotation_file.relative_to(source.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source.rotation_file, target)


def _count(what: str, asked: int | None, most: int) -> int:
    if asked is not None and not 1 <= asked <= most:
        raise CheckpointError(f"--{what} must be from 1 to {most}, which the checkpoint has; got {asked}")
    return asked or most


def _first_rows(tensor: Stored, rows: int) -> Stored:
    return tensor._replace(header=tensor.header._replace(shape=(rows, *tensor.header.shape[1:])))
