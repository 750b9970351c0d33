"""What a benchmark's case consists of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_k3.ops import ascendc


@dataclass(frozen=True)
class Tensors:
    """Makes a case's tensors. A dry run reads only the integers, so the others need no values or pages."""

    device: str
    filled: bool

    def __call__(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return (torch.randn if self.filled else torch.empty)(shape, dtype=dtype, device=self.device)

    def range(self, *bounds: int) -> Tensor:
        return torch.arange(*bounds, dtype=torch.int32, device=self.device)


@dataclass(frozen=True)
class Work:
    """A call of a public operator, and what its definition demands of any implementation."""

    function: Callable[..., object]
    arguments: dict[str, Any]
    # Each input read once and each output written once.
    compulsory_bytes: int
    # A multiply-add counts two.
    operations: int


@dataclass(frozen=True)
class Case:
    # The name that the backends give the operator.
    op: str
    name: str
    work: Callable[[Tensors], Work]
    # False for a case that is only measured on a device.
    modelled: bool = True
    # False where the other libraries' versions of the operator would do less work.
    has_peers: bool = True

    @property
    def socs(self) -> tuple[str, ...]:
        """The chips whose twin runs it."""
        return ascendc.socs_of(self.op) if self.modelled else ()


def size_of(*values: object) -> int:
    """The bytes of the tensors among `values`."""
    return sum(x.nbytes for x in values if isinstance(x, Tensor))
