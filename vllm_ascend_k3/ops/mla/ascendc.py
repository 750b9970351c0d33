"""The MLA prolog: the limits of its AscendC kernel, and its launch."""

import torch
from torch import Tensor

from vllm_ascend_k3.ops.ascendc import aclnn
from vllm_ascend_k3.ops.ascendc.aclnn import Flat
from vllm_ascend_k3.ops.mla.fractal_nz import pack_nz
from vllm_ascend_k3.ops.mla.operands import PagedCache, Projection, Prolog, PrologOutputs, PrologWidths

# The limits of `csrc/mla_prolog_v3`.
_MAX_LATENT = 4096
_MAX_ROPE_DIM = 128
_MAX_ROW_STRIDE = 65535


def _packed(projection: Projection) -> Tensor:
    weight = projection.weight
    return pack_nz(weight) if weight.dim() == 2 else weight.contiguous()


def _readable(x: Tensor) -> Tensor:
    """The cube loads dense rows, two bytes at a time."""
    even = (x.stride(0) | x.storage_offset()) * x.element_size() % 2 == 0
    if even and x.stride(1) == 1 and x.shape[1] <= x.stride(0) <= _MAX_ROW_STRIDE:
        return x
    return x.new_empty(x.shape).copy_(x)


def mla_prolog_v3_unsupported_reason(
    dtype: torch.dtype, widths: PrologWidths, weight_quant_mode: int
) -> str | None:
    if dtype != torch.bfloat16:
        return f"the caches are {dtype}, and its kernel takes torch.bfloat16"
    hidden, q_rank, kv_rank, heads, nope_dim, rope_dim = widths
    up_unit = 32 if weight_quant_mode >= 1 else 16
    down_unit = 32 if weight_quant_mode == 2 else 16
    for name, width, unit, most in (
        ("the hidden width", hidden, down_unit, _MAX_ROW_STRIDE),
        ("the query's rank", q_rank, up_unit, _MAX_LATENT),
        ("a head's absorbed width", nope_dim, 16, _MAX_LATENT),
        ("a head's RoPE width", rope_dim, 16, _MAX_ROPE_DIM),
        ("a token's cached width", kv_rank + rope_dim, down_unit, _MAX_LATENT),
        ("the width of all heads", heads * (nope_dim + rope_dim), up_unit, _MAX_ROW_STRIDE),
    ):
        if width % unit or not 0 < width <= most:
            accepted = f"multiples of {unit} from {unit} to {most // unit * unit}"
            return f"{name} is {width}, and the kernel takes {accepted}"
    return None


def mla_prolog_v3(p: Prolog, cache: PagedCache, out: PrologOutputs) -> None:
    x = _readable(p.x)
    optional = (p.sin, p.cos, p.x_scales, p.down_q.scales, p.up.scales, p.down_kv.scales, p.smoothing)
    queries = (
        (out.query, out.query_rope) if out.packed is None else (out.packed, out.packed.new_empty(len(x), 1))
    )
    aclnn.call(
        "MlaPrologV3K3",
        x.device,
        Flat(x),
        _packed(p.down_q),
        _packed(p.up),
        p.weight_uk.contiguous(),
        _packed(p.down_kv),
        p.q_norm.gamma.contiguous(),
        p.kv_norm.gamma.contiguous(),
        Flat(cache.kv),
        Flat(cache.kr),
        cache.slots.contiguous().view(torch.int32),
        *(None if tensor is None else tensor.contiguous() for tensor in optional),
        (x.shape[0], *p.widths),
        x.stride(0),
        (*cache.kv.shape[:2], *cache.kv.stride()[:2], *cache.kr.stride()[:2]),
        cache.nz,
        p.q_norm.epsilon,
        p.kv_norm.epsilon,
        p.q_norm.scale,
        p.kv_norm.scale,
        out.packed is not None,
        *queries,
        out.q_latent,
        out.q_latent_scales,
    )
