"""The MLA prolog's argument checks."""

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks
from vllm_ascend_k3.ops.mla.fractal_nz import matrix_shape
from vllm_ascend_k3.ops.mla.operands import CACHE_CHUNK, Norm, PagedCache, Projection, PrologWidths

CACHE_MODES = ("PA_BSND", "PA_NZ", "BSND", "TND")
WEIGHT_MODES = {0: "none", 1: "int8 weight_uq_qr", 2: "int8 token_x and projections"}


def modes(cache_mode: str, weight_quant_mode: int, **cache_quantisation: int) -> None:
    if cache_mode not in CACHE_MODES:
        raise checks.invalid("cache_mode", repr(cache_mode), " or ".join(CACHE_MODES))
    if weight_quant_mode not in WEIGHT_MODES:
        accepted = " or ".join(f"{mode} ({meaning})" for mode, meaning in WEIGHT_MODES.items())
        raise checks.invalid("weight_quant_mode", weight_quant_mode, accepted)
    for name, mode in cache_quantisation.items():
        if mode != 0:
            raise checks.invalid(name, mode, "0, since neither the cache nor the query can be quantised")


def widths(weight_dq: Tensor, weight_uk: Tensor, weight_dkv_kr: Tensor) -> PrologWidths:
    if weight_uk.dim() != 3 or not weight_uk.numel():
        raise checks.invalid("weight_uk", f"shape {list(weight_uk.shape)}", "[N, D, Hckv], none of them 0")
    heads, nope_dim, kv_rank = weight_uk.shape
    hidden, q_rank = matrix_shape("weight_dq", weight_dq)
    cached = matrix_shape("weight_dkv_kr", weight_dkv_kr)[1]
    if cached <= kv_rank:
        raise checks.invalid("weight_dkv_kr", f"{cached} columns", f"weight_uk's {kv_rank}, and Dr > 0 more")
    return PrologWidths(hidden, q_rank, kv_rank, heads, nope_dim, cached - kv_rank)


def scales(name: str, x: Tensor | None, int8: bool, device: torch.device, *shapes: tuple[int, ...]) -> None:
    if not int8:
        checks.absent("in this weight_quant_mode", **{name: x})
    elif x is None:
        raise checks.invalid(
            name, None, f"a float32 tensor of shape {list(shapes[0])} in this weight_quant_mode"
        )
    else:
        checks.tensor(name, x, checks.FLOAT32, device, *shapes)


def projection(
    name: str,
    weight: Tensor,
    weight_scales: Tensor | None,
    shape: tuple[int, int],
    dtype: torch.dtype,
    device: torch.device,
) -> Projection:
    checks.tensor(f"weight_{name}", weight, (dtype,), device)
    if (found := matrix_shape(f"weight_{name}", weight)) != shape:
        raise checks.invalid(f"weight_{name}", f"a matrix of {list(found)}", str(list(shape)))
    scales(f"dequant_scale_w_{name}", weight_scales, dtype == torch.int8, device, (1, shape[1]), shape[1:])
    return Projection(weight, weight_scales)


def norm(name: str, gamma: Tensor, epsilon: float, scale: float, rank: int, like: Tensor) -> Norm:
    checks.tensor(f"rmsnorm_gamma_{name}", gamma, (like.dtype,), like.device, (rank,))
    if not checks.SMALLEST <= epsilon <= checks.LARGEST:
        raise checks.invalid(f"rmsnorm_epsilon_{name}", epsilon, "a number above 0, in float32's range")
    return Norm(gamma, epsilon, scale)


def angles(
    sin: Tensor | None, cos: Tensor | None, shape: tuple[int, ...], like: Tensor
) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """As in vllm-ascend, empty tensors too turn RoPE off."""
    sin, cos = (x if x is not None and x.numel() else None for x in (sin, cos))
    if sin is None and cos is None:
        return None, None
    if sin is None or cos is None:
        raise checks.invalid("rope_sin and rope_cos", "one of them", "both or neither")
    if shape[-1] % 2:
        raise checks.invalid("rope_sin", f"heads with {shape[-1]} values to rotate", "an even number")
    checks.tensor("rope_sin", sin, (like.dtype,), like.device, shape)
    checks.tensor("rope_cos", cos, (like.dtype,), like.device, shape)
    return sin.flatten(0, -2), cos.flatten(0, -2)


def unpaged_cache(
    kv: Tensor,
    kr: Tensor,
    slots: Tensor | None,
    cache_mode: str,
    tokens: tuple[int, ...],
    w: PrologWidths,
    like: Tensor,
) -> PagedCache:
    """BSND and TND have a row for each token. A batch row is then a page, and token t has slot t."""
    if len(tokens) != len(cache_mode) - 2:
        axes = ", ".join(cache_mode[:-2])
        raise checks.invalid("token_x", f"{len(tokens) + 1} axes", f"[{axes}, He] with {cache_mode}")
    checks.absent(f"with {cache_mode}, where each token writes its own row", cache_index=slots)
    for name, cache, width in (("kv_cache", kv, w.kv_rank), ("kr_cache", kr, w.rope_dim)):
        checks.tensor(name, cache, (like.dtype,), like.device, (*tokens, 1, width))
        if cache.numel():
            checks.writable_rows(name, cache)
    if cache_mode == "TND":
        kv, kr = kv[None], kr[None]
    return PagedCache(kv, kr, torch.arange(kv.shape[0] * kv.shape[1], device=like.device), nz=False)


def paged_cache(
    kv: Tensor,
    kr: Tensor,
    slots: Tensor | None,
    nz: bool,
    tokens: tuple[int, ...],
    w: PrologWidths,
    like: Tensor,
) -> PagedCache:
    if kv.dim() != 4 or not kv.numel():
        raise checks.invalid(
            "kv_cache", f"shape {list(kv.shape)}", f"[pages, page size, 1, {w.kv_rank}], not empty"
        )
    for name, cache, width in (("kv_cache", kv, w.kv_rank), ("kr_cache", kr, w.rope_dim)):
        checks.tensor(name, cache, (like.dtype,), like.device, (*kv.shape[:2], 1, width))
        checks.writable_rows(name, cache)
        if nz and width % CACHE_CHUNK:
            raise checks.invalid(name, f"a width of {width}", f"a multiple of {CACHE_CHUNK} with PA_NZ")
        if nz and cache.shape[1] > 1 and cache.stride(1) != width:
            raise checks.invalid(name, f"strides {list(cache.stride())}", "dense pages with PA_NZ")
    if slots is None:
        raise checks.invalid("cache_index", None, f"each token's slot, in shape {list(tokens)}")
    checks.tensor("cache_index", slots, checks.INDICES, like.device, tokens)
    return PagedCache(kv, kr, slots.flatten(), nz)


def separate_caches(kv: Tensor, kr: Tensor) -> None:
    """They may be two views of one tensor, and a wrong split would write one over the other."""
    for first, second in ((kv, kr), (kr, kv)):
        offset = (second.data_ptr() - first.data_ptr()) // first.element_size()
        for stride, size in sorted(zip(first.stride(), first.shape, strict=True), reverse=True):
            if offset > 0 and size > 1:
                offset -= stride * min(offset // stride, size - 1)
        if offset == 0:
            raise checks.invalid("kr_cache", "a view that overlaps kv_cache", "memory of its own")
