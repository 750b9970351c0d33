"""What every way of storing one matrix has in common."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from vllm_ascend_k3.checkpoint.errors import CheckpointError

if TYPE_CHECKING:
    import torch
    from torch import Tensor

# Each dtype goes by torch's name for it.
FLOATS = ("bfloat16", "float16", "float32")
# The inputs that share a scale in the microscaled schemes.
MX_BLOCK = 32

# One matrix's tensors, by the last part of their names.
Tensors = dict[str, "Tensor"]


class Field(NamedTuple):
    """A tensor of a checkpoint. We write the first of its dtypes."""

    shape: tuple[int, ...]
    dtypes: tuple[str, ...] = FLOATS


class Activations(Enum):
    """What a matmul's input is rounded to."""

    FLOAT = "float"
    INT8 = "int8 by token"
    MXFP8 = "MXFP8"


@dataclass(frozen=True)
class Scheme:
    """The tensors that stand for a matrix [rows, columns] = [outputs, inputs]. This base is a plain one."""

    name: str = "float"
    activations: Activations = Activations.FLOAT
    # The two fields that a matmul needs. Any others only repeat what these say.
    codes: str = "weight"
    scales: ClassVar[str] = "weight_scale"

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and columns that are packed together, and cannot be parted."""
        return 1, 1

    def fields(self, rows: int, columns: int) -> dict[str, Field]:
        return {"weight": Field((rows, columns))}

    def encode(self, weight: Tensor) -> Tensors:
        """Rounds to nearest, with scales from the largest magnitudes."""
        return {"weight": weight}

    def decode(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        return tensors["weight"].to(dtype)

    def check_values(self, matrix: str, tensors: Tensors) -> None:
        """Raises if the other fields contradict the codes and scales."""

    def check_size(self, matrix: str, rows: int, columns: int) -> None:
        if rows % self.tile[0] or columns % self.tile[1]:
            raise CheckpointError(
                f"{matrix} is [{rows}, {columns}], and {self.name} needs multiples of {list(self.tile)}"
            )


PLAIN = Scheme()
