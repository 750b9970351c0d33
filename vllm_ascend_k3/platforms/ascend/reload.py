"""What vllm-ascend derives from K3's weights and does not renew in place when they are reloaded.

Our own layers refill theirs in `process_weights_after_loading`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm_ascend.models import quarot_utils
from vllm_ascend.utils import get_rotation_matrix, get_rotation_path

from vllm_ascend_k3.patching import patched


def check_reloadable(model: nn.Module) -> None:
    """vllm-ascend lays out MX weights only once, and its reload then fails halfway through the model."""
    for name, layer in model.named_modules():
        for kind in ("mxfp4", "mxfp8"):
            if getattr(layer, f"_{kind}_transformed", False):
                raise ValueError(
                    f"vllm-ascend cannot reload {kind.upper()} weights, which {name} has. Start a new server"
                )


class HeldTensors:
    """vLLM keeps parameters and buffers where graphs read them, but not plain attributes such as scales."""

    def __init__(self, model: nn.Module | None) -> None:
        self.held = [
            (layer, name, value)
            for layer in (() if model is None else model.modules())
            for name, value in vars(layer).items()
            if isinstance(value, Tensor)
        ]

    def refill(self) -> None:
        """Once the new weights are in."""
        for layer, name, old in self.held:
            new = _current(layer, name)
            if isinstance(new, Tensor) and _kind(new) == _kind(old):
                with torch.no_grad():
                    setattr(layer, name, old if new is old else old.copy_(new))


def _current(layer: nn.Module, name: str) -> object:
    """Weights in kernel format are only copied, so vllm-ascend does not convert their scales again."""
    scale = getattr(layer, name.removesuffix("_fp32"), None) if name.endswith("weight_scale_fp32") else None
    if not isinstance(scale, Tensor):
        return vars(layer).get(name)
    # W4A8 keeps a float32's bits in an int64.
    return scale.data.int().view(torch.float32) if scale.dtype == torch.int64 else scale.data.float()


def _kind(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


class DraftCopies:
    """A DSpark draft's copies of the target's embedding and head, rotated back if that is QuaRot."""

    def __init__(self) -> None:
        self.layers: list[tuple[nn.Module, tuple[str, ...], str]] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Around the first load. Afterwards such a copy cannot be told from a weight of the draft's own."""
        load = quarot_utils.load_quarot_target_layer

        def record(layer: nn.Module, folder: Any, names: tuple[str, ...], rotation: Any, label: str) -> None:
            self.layers.append((layer, names, label))
            load(layer, folder, names, rotation, label)

        with patched(quarot_utils, load_quarot_target_layer=record):
            yield

    def refill(self, config: VllmConfig) -> None:
        if not self.layers:
            return
        rotation = get_rotation_matrix(file) if (file := get_rotation_path(config)) else None
        for layer, names, label in self.layers:
            quarot_utils.load_quarot_target_layer(layer, config.model_config.model, names, rotation, label)
