"""How vllm-ascend keeps the weights of a linear layer."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm_ascend.quantization.methods.w8a8.w8a8_dynamic import AscendW8A8DynamicLinearMethod
from vllm_ascend.quantization.methods.w8a8.w8a8_mxfp8 import AscendW8A8MXFP8DynamicLinearMethod

from vllm_ascend_k3.platforms.ascend.rules import WeightKind

_KINDS: dict[type, WeightKind] = {
    AscendW8A8DynamicLinearMethod: "int8",
    AscendW8A8MXFP8DynamicLinearMethod: "mxfp8",
}


def weight_kind(layer: Any) -> WeightKind:
    """A subclass of either scheme is another scheme, such as FP8."""
    method = layer.quant_method
    if isinstance(method, UnquantizedLinearMethod):
        return "plain"
    return _KINDS.get(type(getattr(method, "quant_method", method)), "other")


def weight_and_scales(layer: Any) -> tuple[Tensor, Tensor | None]:
    """The weight as [inputs, outputs], which an int8 one already is, and the scales of that kind."""
    if layer.weight.dtype == torch.int8:
        return layer.weight, layer.weight_scale_fp32
    return layer.weight.T, None
