"""How a weight reaches `csrc/common/matmul.h`: where it lies, in whichever layout it has."""

import importlib

import torch
from torch import Tensor

# `k3::WeightLayout`.
NZ, ND, TRANSPOSED_ND, TRANSPOSED_NZ = range(4)
# The formats that torch_npu hides in a tensor's storage.
_ACL_NCHW, _ACL_ND, ACL_FRACTAL_NZ = 0, 2, 29


def with_layout(weight: Tensor) -> tuple[Tensor, int]:
    """A contiguous tensor and its layout, for a [K, N] weight or one from `pack_nz`.

    Nothing is copied for `linear.weight.T` in bfloat16, or for a weight that vllm-ascend has cast to
    FRACTAL_NZ. That cast keeps the shape, and lays the bytes out as `pack_nz` does.
    """
    hidden = _hidden_format(weight)
    # A view of a part has no dense layout of its own there, and a ragged weight has padding.
    is_whole = weight.dim() == 2 and weight.untyped_storage().nbytes() == weight.nbytes
    is_transposed = weight.dim() == 2 and weight.dtype == torch.bfloat16 and weight.T.is_contiguous()
    if hidden == ACL_FRACTAL_NZ and is_whole and (is_transposed or weight.is_contiguous()):
        return (weight.T, TRANSPOSED_NZ) if is_transposed else (weight, NZ)
    if hidden not in (_ACL_NCHW, _ACL_ND):
        return with_layout(importlib.import_module("torch_npu").npu_format_cast(weight, _ACL_ND))
    if is_transposed:
        return weight.T, TRANSPOSED_ND
    return weight.contiguous(), ND if weight.dim() == 2 else NZ


def by_rows(weight: Tensor) -> Tensor:
    """For a kernel that takes no other layout. Nothing is copied for whole rows of a `linear.weight`."""
    if _hidden_format(weight) not in (_ACL_NCHW, _ACL_ND):
        weight = importlib.import_module("torch_npu").npu_format_cast(weight, _ACL_ND)
    return weight.contiguous()


def _hidden_format(x: Tensor) -> int:
    if x.device.type != "npu":
        return _ACL_ND
    return int(importlib.import_module("torch_npu").get_npu_format(x))
