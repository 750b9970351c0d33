"""FRACTAL_NZ, the layout in which the cube reads a weight, as a plain tensor."""

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks

FRACTAL_ROWS = 16


def fractal_columns(dtype: torch.dtype) -> int:
    return 32 if dtype == torch.int8 else 16


def pack_nz(weight: Tensor) -> Tensor:
    """Packs a weight into the NZ layout, in which the kernel of `npu_mla_prolog_v3` reads it.

    Args:
        weight: [K, N], with K inputs and N outputs, so pass `weight.T` of a `torch.nn.Linear`. K is a
            multiple of 16. N is a multiple of C, which is 32 for int8 and otherwise 16.

    Returns:
        A copy, [N / C, K / 16, 16, C].
    """
    columns = fractal_columns(weight.dtype)
    if weight.dim() != 2 or weight.shape[0] % FRACTAL_ROWS or weight.shape[1] % columns:
        accepted = f"[K, N] with K a multiple of {FRACTAL_ROWS} and N of {columns}"
        raise checks.invalid("weight", f"shape {list(weight.shape)}", accepted)
    depth, width = weight.shape
    fractals = weight.reshape(depth // FRACTAL_ROWS, FRACTAL_ROWS, width // columns, columns)
    return fractals.permute(2, 0, 1, 3).clone(memory_format=torch.contiguous_format)


def as_matrix(weight: Tensor) -> Tensor:
    return weight if weight.dim() == 2 else weight.permute(1, 2, 0, 3).flatten(2).flatten(0, 1)


def matrix_shape(name: str, weight: Tensor) -> tuple[int, int]:
    """K and N of a weight, packed or not."""
    shape, columns = weight.shape, fractal_columns(weight.dtype)
    if len(shape) == 2 and weight.numel():
        return shape[0], shape[1]
    if shape[2:] == (FRACTAL_ROWS, columns) and weight.numel():
        return shape[1] * FRACTAL_ROWS, shape[0] * columns
    accepted = f"[K, N], or pack_nz's [N / {columns}, K / 16, 16, {columns}], with K, N > 0"
    raise checks.invalid(name, f"shape {list(shape)}", accepted)
