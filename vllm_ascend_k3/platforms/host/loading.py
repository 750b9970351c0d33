"""Fills a model from a checkpoint, and proves that nothing is left over on either side."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from vllm_ascend_k3.checkpoint.errors import CheckpointError
from vllm_ascend_k3.checkpoint.formats import PLAIN_FORMAT, Format
from vllm_ascend_k3.checkpoint.layout import LANGUAGE_MODEL
from vllm_ascend_k3.checkpoint.manifest import Manifest, checked_against
from vllm_ascend_k3.checkpoint.schemes.base import PLAIN, Scheme, Tensors
from vllm_ascend_k3.platforms.host.layers.packed_matrix import Matrix

Weights = Iterable[tuple[str, Tensor]]
# Gives a place in memory and the rank whose share goes there, or None if another rank holds the matrix.
Slot = Callable[[], tuple[Matrix, int] | None]


class PackedMethod(ABC):
    """A vLLM quantisation method whose matrices `load_checked` fills.

    vLLM's loaders give a fused layer one scheme, and K3's fused layers mix them.
    """

    @abstractmethod
    def slots(self, layer: nn.Module) -> dict[str, Slot]:
        """By the matrices' names in the checkpoint, without `language_model.`."""

    @abstractmethod
    def parameters(self, layer: nn.Module) -> Iterable[nn.Parameter]:
        """Those that the slots cover."""


def format_of(quant_config: Any) -> Format:
    return PLAIN_FORMAT if quant_config is None else quant_config.format


def load_checked(
    model: nn.Module, manifest: Manifest, weights: Weights, load_plain: Callable[[Weights], Iterable[str]]
) -> set[str]:
    """Loads `weights`, and returns the parameters' names. vLLM's own check exempts most layers.

    `load_plain` is vLLM's loader for the model, which gets what no `PackedMethod` holds.
    """
    slots: dict[str, Slot] = {}
    packed: set[nn.Parameter] = set()
    for layer in model.modules():
        if isinstance(method := getattr(layer, "quant_method", None), PackedMethod):
            slots |= method.slots(layer)
            packed.update(method.parameters(layer))

    def plain_weights() -> Iterator[tuple[str, Tensor]]:
        for name, scheme, tensors in whole_weights(manifest, checked_against(manifest, weights)):
            if slot := slots.pop(name.removeprefix(LANGUAGE_MODEL).removesuffix(".weight"), None):
                _fill(slot, scheme, tensors)
            else:
                yield name, tensors["weight"] if scheme is PLAIN else scheme.decode(tensors, torch.float32)

    loaded = set(load_plain(plain_weights()))
    parameters = dict(model.named_parameters())
    loaded |= {name for name, parameter in parameters.items() if parameter in packed}
    if unloaded := sorted((parameters.keys() - loaded) | slots.keys()):
        raise CheckpointError(
            f"No checkpoint tensor fills {len(unloaded)} parameter(s), first: {unloaded[:5]}"
        )
    return loaded


def whole_weights(manifest: Manifest, weights: Weights) -> Iterator[tuple[str, Scheme, Tensors]]:
    """Each weight of the layout as soon as all of its tensors have come, in whatever order."""
    waiting: defaultdict[str, Tensors] = defaultdict(dict)
    for name, tensor in weights:
        matrix, _, suffix = name.rpartition(".")
        if (scheme := manifest.format.scheme(matrix)) is PLAIN:
            yield name, scheme, {"weight": tensor}
            continue
        name = f"{matrix}.weight"
        waiting[name][suffix] = tensor
        if len(waiting[name]) == len(manifest.fields_of(name, manifest.layout[name].shape)):
            tensors = waiting.pop(name)
            scheme.check_values(matrix, tensors)
            yield name, scheme, tensors


def _fill(slot: Slot, stored: Scheme, tensors: Tensors) -> None:
    if (place := slot()) is None:
        return
    matrix, rank = place
    if matrix.scheme.name != stored.name:  # FP8, which an NPU expands to bfloat16 and packs anew.
        tensors = matrix.scheme.encode(stored.decode(tensors, torch.bfloat16))
    matrix.fill(tensors, rank)
