"""A matrix that stays packed in memory, and its products with activations rounded as on the NPU."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import linear

from vllm_ascend_k3.checkpoint.schemes.base import FLOATS, PLAIN, Activations, Scheme, Tensors
from vllm_ascend_k3.checkpoint.schemes.integer import Int8Channels
from vllm_ascend_k3.checkpoint.schemes.rounding import from_mx_blocks, to_integers, to_mxfp8


class Rounded(NamedTuple):
    """A matmul's input [T, K]. int8 values have scales [T, 1]; any others are the numbers themselves."""

    values: Tensor
    scales: Tensor | None = None

    @classmethod
    def of(cls, x: Tensor, kind: Activations) -> Self:
        if kind is Activations.INT8:
            return cls(*to_integers(x))
        return cls(from_mx_blocks(*to_mxfp8(x)) if kind is Activations.MXFP8 else x)

    def split(self, counts: Sequence[int]) -> list["Rounded"]:
        scales = [None] * len(counts) if self.scales is None else self.scales.split(list(counts))
        return list(map(Rounded, self.values.split(list(counts)), scales))


class Matrix(NamedTuple):
    """A rank's part of a matrix: the scheme's codes and scales."""

    scheme: Scheme
    tensors: Tensors

    @classmethod
    def plain(cls, weight: Tensor) -> Self:
        return cls(PLAIN, {PLAIN.codes: weight})

    @property
    def integers(self) -> Tensor:
        assert isinstance(self.scheme, Int8Channels)
        return self.scheme.integers(self.tensors[self.scheme.codes])

    @property
    def channel_scales(self) -> Tensor:
        return self.tensors[self.scheme.scales][:, 0]

    def sums(self, x: Rounded) -> Tensor:
        """The exact int32 product of int8 activations, before either scale."""
        return torch._int_mm(x.values, self.integers.T)

    def product(self, x: Rounded, dtype: torch.dtype) -> Tensor:
        if x.scales is not None:
            return (self.sums(x) * self.channel_scales * x.scales).to(dtype)
        return linear(x.values, self.scheme.decode(self.tensors, x.values.dtype)).to(dtype)

    def fill(self, whole: Tensors, rank: int) -> None:
        """Takes the rank's share along whichever axis is shorter here than in the checkpoint."""
        for suffix, held in self.tensors.items():
            share = whole[suffix]
            for axis, size in enumerate(held.shape):
                if share.shape[axis] != size:
                    share = share.narrow(axis, rank * size, size)
            held.copy_(share)


def allocate(scheme: Scheme, rows: int, columns: int, dtype: torch.dtype, *stack: int) -> Tensors:
    """Codes and scales for a matrix, or a stack of them. Float fields take the model's `dtype`."""
    return {
        suffix: torch.zeros(
            *stack, *field.shape, dtype=dtype if field.dtypes == FLOATS else getattr(torch, field.dtypes[0])
        )
        for suffix, field in scheme.fields(rows, columns).items()
        if suffix in (scheme.codes, scheme.scales)
    }


def products(x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
    """`x` times each matrix, side by side. It is rounded once for each kind of activation."""
    rounded = {kind: Rounded.of(x, kind) for kind in {matrix.scheme.activations for matrix in matrices}}
    return torch.cat([matrix.product(rounded[matrix.scheme.activations], x.dtype) for matrix in matrices], 1)
