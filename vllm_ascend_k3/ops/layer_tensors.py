"""A tensor for each layer, for a launch that reaches them all through their offsets."""

import functools
import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks


class LayerTensors(tuple[Tensor, ...]):
    """A tensor for each layer. They differ only in their addresses."""

    @cached_property
    def addresses(self) -> tuple[int, int]:
        """Of the first byte of any of them, and of the one after the last."""
        lowest, highest = min(self, key=Tensor.data_ptr), max(self, key=Tensor.data_ptr)
        return lowest.data_ptr(), checks.addresses(highest)[1]

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        """In bytes, from that first one."""
        return tuple(x.data_ptr() - self.addresses[0] for x in self)

    @cached_property
    def layout(self) -> tuple[int, ...]:
        """The first two sizes, the bytes of the other axes together, and the first two strides in bytes."""
        x = self[0]
        return *x.shape[:2], *(n * x.itemsize for n in (math.prod(x.shape[2:]), *x.stride()[:2]))


def alike(
    name: str,
    tensors: Sequence[Tensor],
    layers: int,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    axes: tuple[str, ...],
) -> LayerTensors:
    if len(tensors) != layers:
        raise checks.invalid(name, f"{len(tensors)} tensors", "one for each layer, as in conv_pools")
    first = tensors[0]
    checks.tensor(name, first, dtypes, device)
    if first.dim() != len(axes) or not first.numel():
        raise checks.invalid(name, f"shape {list(first.shape)}", f"[{', '.join(axes)}], none of them 0")
    layouts = [(x.shape, x.stride(), x.dtype, x.device) for x in tensors]
    if odd := [layer for layer, layout in enumerate(layouts) if layout != layouts[0]]:
        raise checks.invalid(f"{name}[{odd[0]}]", layouts[odd[0]], f"the layout of the first, {layouts[0]}")
    return LayerTensors(tensors)


def kda_pools(
    conv_pools: Sequence[Tensor], state_pools: Sequence[Tensor]
) -> tuple[LayerTensors, LayerTensors]:
    """The first list decides the number of layers, and the device."""
    if not (layers := len(conv_pools)):
        raise checks.invalid("conv_pools", "0 tensors", "one for each layer, and at least one")
    device = conv_pools[0].device
    return (
        alike("conv_pools", conv_pools, layers, checks.FLOATS, device, ("slots", "rows", "C")),
        alike("state_pools", state_pools, layers, checks.STATE_DTYPES, device, ("slots", "H", "V", "K")),
    )


def offset_table(*lists: LayerTensors) -> Tensor:
    """int64 [layers, lists] on their device."""
    return _on_device(tuple(each.offsets for each in lists), lists[0][0].device)


@functools.cache  # For good, since a captured graph holds the address.
def _on_device(offsets: tuple[tuple[int, ...], ...], device: torch.device) -> Tensor:
    return torch.tensor(list(zip(*offsets, strict=True)), dtype=torch.int64, device=device)
