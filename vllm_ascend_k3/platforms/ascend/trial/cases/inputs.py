"""What the trial's calls are made of."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_k3.ops.ascendc.weights import ACL_FRACTAL_NZ

# A function, and its keywords.
Calls = Iterator[tuple[Callable[..., object], dict[str, Any]]]

EPSILON = 1e-5
PAGE = 128


def random(*shape: int, dtype: str = "float32", scale: float = 1.0) -> Tensor:
    return (scale * torch.randn(shape)).to(getattr(torch, dtype))


def int8s(*shape: int) -> Tensor:
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def ints(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def as_served(weight: Tensor) -> Tensor:
    """On a device, vllm-ascend keeps an int8 weight in torch_npu's FRACTAL_NZ, and kernels read it there."""
    if weight.device.type != "npu" or weight.dtype != torch.int8:
        return weight
    import torch_npu

    torch.get_device_module("npu").config.allow_internal_format = True
    cast: Tensor = torch_npu.npu_format_cast(weight, ACL_FRACTAL_NZ)
    return cast
