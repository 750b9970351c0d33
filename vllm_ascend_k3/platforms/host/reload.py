"""New weights for a running host server.

vLLM reloads layer by layer through each parameter's own loader, which our packed matrices do not have. The
host's models are small, so a second model is loaded as at a start, and copied over the first once it is
whole. A faulty checkpoint thus leaves the old weights as they were.
"""

from collections.abc import Iterator
from copy import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_ascend_k3.checkpoint.errors import CheckpointError
from vllm_ascend_k3.checkpoint.folder import CONFIG, Checkpoint, has_safetensors
from vllm_ascend_k3.checkpoint.formats import DESCRIPTION, read_json
from vllm_ascend_k3.patching import patched
from vllm_ascend_k3.platforms.host.loading import Weights
from vllm_ascend_k3.platforms.host.models.kda import DeltaAttention
from vllm_ascend_k3.platforms.host.models.mla import LatentAttention
from vllm_ascend_k3.platforms.host.models.mtp import K3MTP, SHARED_WITH_TARGET

# Saving a model anew changes these, and nothing reads them.
_INCIDENTAL = ("transformers_version", "_name_or_path")


class Reloader:
    """Made at the start, since the files may change afterwards."""

    def __init__(self, config: VllmConfig, draft: nn.Module | None) -> None:
        self.settings = _settings(Path(config.model_config.model))
        # As in vLLM, a draft with a folder of its own keeps its weights.
        is_inside = isinstance(draft, K3MTP) and (
            config.speculative_config.draft_model_config.model == config.model_config.model
        )
        self.mtp = draft if is_inside else None

    def __call__(
        self,
        config: VllmConfig,
        model: nn.Module,
        weights: Weights | None,
        path: str | None,
        is_checkpoint_format: bool,
    ) -> None:
        if not is_checkpoint_format:
            raise ValueError("The host platform reloads only weights in the checkpoint's format")
        models = [(model, config.model_config)]
        if weights is None:
            self._check(config, path)
            if self.mtp is not None:
                models.append((self.mtp, config.speculative_config.draft_model_config))
        else:
            path = None

        loaded = [_load(config, _moved(copy(settings), path), weights) for _, settings in models]
        for (served, settings), new in zip(models, loaded, strict=True):
            held = dict(_weights(served))
            for name, tensor in _weights(new):
                if not (served is self.mtp and name.endswith(SHARED_WITH_TARGET)):
                    held[name].data.copy_(tensor)
            _moved(settings, path)

    def _check(self, config: VllmConfig, path: str | None) -> None:
        if config.load_config.load_format == "dummy":
            raise ValueError("--load-format dummy reads no files, so there is nothing to reload")
        folder = Path(path or config.model_config.model)
        if path is not None and not folder.is_dir():
            raise CheckpointError(f"{folder} is not a folder")
        if self.settings and (found := _settings(folder)) != self.settings:
            name = min(
                key for key in found | self.settings if found.get(key, ...) != self.settings.get(key, ...)
            )
            raise CheckpointError(
                f"{folder} differs from the served model in {name}, so it needs a new server"
            )
        if has_safetensors(folder):
            Checkpoint(folder).require_sound(files_only=True)


def _settings(folder: Path) -> dict[str, Any]:
    """What the layers were built from. A model on the Hub has no folder, and gives nothing."""
    return {
        f"{name} of {file}": value
        for file in (CONFIG, DESCRIPTION)
        if (folder / file).is_file()
        for name, value in read_json(folder / file).items()
        if name not in _INCIDENTAL
    }


def _moved(model: ModelConfig, path: str | None) -> ModelConfig:
    if path is not None:
        model.model, model.model_weights, model.revision = path, "", None
    return model


def _load(config: VllmConfig, settings: ModelConfig, weights: Weights | None) -> nn.Module:
    # Layers enter their names here as they are built, and the served model has the same ones.
    unlisted = patched(config.compilation_config, static_forward_context={}, static_all_moe_layers=[])
    with unlisted, set_default_torch_dtype(settings.dtype):
        model: nn.Module = initialize_model(config, model_config=settings)
        if weights is None:
            get_model_loader(config.load_config).load_weights(model, settings)
        else:
            model.load_weights(weights)  # type: ignore[operator]
        process_weights_after_loading(model, settings, torch.device("cpu"))
    return model


def _weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters, and what the layers have derived from them."""
    yield from model.named_parameters(remove_duplicate=False)
    for name, layer in model.named_modules():
        derived = {}
        if isinstance(layer, DeltaAttention):
            derived = {"conv_taps": layer.conv_taps, "norm_weight": layer.norm_weight}
        elif isinstance(layer, LatentAttention) and layer.prolog is not None:
            derived = vars(layer.prolog)
        yield from ((f"{name}.{key}", value) for key, value in derived.items() if isinstance(value, Tensor))
