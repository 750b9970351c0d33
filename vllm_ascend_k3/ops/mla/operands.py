"""What a backend receives for MLA's operators."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

# PA_NZ keeps this many values of a token together.
CACHE_CHUNK = 16


class PrologWidths(NamedTuple):
    hidden: int
    q_rank: int
    kv_rank: int
    heads: int
    nope_dim: int
    rope_dim: int


@dataclass(slots=True)
class Projection:
    weight: Tensor  # [K, N], or packed
    scales: Tensor | None  # [N] in any shape, if the weight is int8


@dataclass(slots=True)
class Norm:
    gamma: Tensor
    epsilon: float
    scale: float


@dataclass(slots=True)
class Prolog:
    """Tensors that are per token have them all on their first axis."""

    widths: PrologWidths
    x: Tensor
    x_scales: Tensor | None
    down_q: Projection
    down_kv: Projection
    up: Projection
    weight_uk: Tensor  # [heads, nope_dim, kv_rank]
    q_norm: Norm
    kv_norm: Norm
    smoothing: Tensor | None
    sin: Tensor | None
    cos: Tensor | None


@dataclass(slots=True)
class PagedCache:
    kv: Tensor  # [pages, page size, 1, kv_rank]
    kr: Tensor  # [pages, page size, 1, rope_dim]
    slots: Tensor  # [T]
    nz: bool  # whether a page's memory holds [width / 16, page size, 16]


class PrologOutputs(NamedTuple):
    query: Tensor  # [T, heads, kv_rank]
    query_rope: Tensor  # [T, heads, rope_dim]
    q_latent: Tensor  # [T, q_rank], in the dtype of the up projection
    q_latent_scales: Tensor  # [T, 1], written if that is int8
    packed: Tensor | None  # [T, heads, kv_rank + rope_dim], if the first two are views of it


class LatentCache(NamedTuple):
    kv: Tensor  # [pages, page size, rank]
    kr: Tensor  # [pages, page size, rope width]
    block_table: Tensor  # [requests, most pages]
    lengths: Tensor  # [requests]
