"""Inputs of the MLA prolog, and its definition in float64."""

import torch

from vllm_ascend_k3 import ops

# The hidden width, both ranks, the heads, and a head's two widths.
SMALL = (160, 96, 80, 2, 48, 16)
K3 = (7168, 1536, 512, 6, 128, 64)
PACKED = ("weight_dq", "weight_uq_qr", "weight_dkv_kr")
PAGE = 16
# bfloat16 rounds by up to 2^-8. From their latent, queries are rounded twice.
ONE_ROUNDING = 2**-8
QUERY_TOLERANCE = 6e-3


def inputs(tokens, widths=SMALL, *, mode=0, rope=False, dtype=torch.bfloat16, cache_mode="PA_BSND", **others):
    """Keyword arguments with plain weights, scattered slots and caches full of NaN."""
    hidden, q_rank, kv_rank, heads, nope_dim, rope_dim = widths
    generator = torch.Generator().manual_seed(tokens)

    def normal(*shape, scale=1.0):
        return torch.randn(shape, generator=generator) * scale

    def quantize(x, dim):
        scales = x.abs().amax(dim, keepdim=True) / 127
        return (x / scales).round().to(torch.int8), scales

    pages = tokens // PAGE + 2
    x = normal(tokens, hidden) * normal(tokens, 1).exp()
    # The two halves differ a little, so that a mix-up of them shows.
    angles = normal(tokens, rope_dim // 2, scale=3).repeat(1, 2) + normal(tokens, rope_dim, scale=0.1)
    a = dict(
        token_x=x.to(dtype),
        weight_uk=normal(heads, nope_dim, kv_rank, scale=nope_dim**-0.5).to(dtype),
        rmsnorm_gamma_cq=(1 + normal(q_rank, scale=0.3)).to(dtype),
        rmsnorm_gamma_ckv=(1 + normal(kv_rank, scale=0.3)).to(dtype),
        rope_sin=angles.sin().to(dtype) if rope else None,
        rope_cos=angles.cos().to(dtype) if rope else None,
        kv_cache=torch.full((pages, PAGE, 1, kv_rank), torch.nan, dtype=dtype),
        kr_cache=torch.full((pages, PAGE, 1, rope_dim), torch.nan, dtype=dtype),
        cache_index=torch.randperm(pages * PAGE, generator=generator)[:tokens],
        cache_mode=cache_mode,
        weight_quant_mode=mode,
    )
    if mode == 2:
        a["token_x"], a["dequant_scale_x"] = quantize(x, 1)
    for name, shape, int8 in (
        ("dq", (hidden, q_rank), mode == 2),
        ("uq_qr", (q_rank, heads * (nope_dim + rope_dim)), mode >= 1),
        ("dkv_kr", (hidden, kv_rank + rope_dim), mode == 2),
    ):
        weight = normal(*shape, scale=shape[0] ** -0.5)
        a[f"weight_{name}"] = weight.to(dtype)
        if int8:
            a[f"weight_{name}"], a[f"dequant_scale_w_{name}"] = quantize(weight, 0)
    return a | others


def packed(a):
    return a | {name: ops.pack_nz(a[name]) for name in PACKED}


def _real(a, name, scales):
    return a[name].double() * (a[scales].double() if scales in a else 1)


def _rms_norm(a, x, name, scale):
    mean_square = x.square().mean(-1, keepdim=True) + a.get(f"rmsnorm_epsilon_{name}", 1e-5)
    return x / mean_square.sqrt() * a[f"rmsnorm_gamma_{name}"].double() * a.get(scale, 1)


def _rope(a, x):
    """[T, heads, Dr]: value i of the result belongs to pair i mod Dr / 2."""
    if a["rope_sin"] is None:
        return x
    pairs, out = x.shape[-1] // 2, torch.empty_like(x)
    for i in range(2 * pairs):
        sin, cos = a["rope_sin"][:, i, None].double(), a["rope_cos"][:, i, None].double()
        first, second = x[..., i % pairs * 2], x[..., i % pairs * 2 + 1]
        out[..., i] = first * cos - second * sin if i < pairs else second * cos + first * sin
    return out


def latents(a):
    """The normed query latent, and what goes into each of the two caches."""
    x, kv_rank = _real(a, "token_x", "dequant_scale_x"), a["weight_uk"].shape[2]
    q = _rms_norm(a, x @ _real(a, "weight_dq", "dequant_scale_w_dq"), "cq", "qc_qr_scale")
    key = x @ _real(a, "weight_dkv_kr", "dequant_scale_w_dkv_kr")
    kv, kr = _rms_norm(a, key[:, :kv_rank], "ckv", "kc_scale"), _rope(a, key[:, None, kv_rank:])[:, 0]
    return q * a.get("smooth_scales_cq", 1), kv, kr


def queries(a, latent):
    heads, nope_dim, _ = a["weight_uk"].shape
    q = (latent @ _real(a, "weight_uq_qr", "dequant_scale_w_uq_qr")).unflatten(-1, (heads, -1))
    return torch.einsum("thd,hdl->thl", q[..., :nope_dim], a["weight_uk"].double()), _rope(
        a, q[..., nope_dim:]
    )


def by_slot(cache, cache_mode):
    pages, page_size, _, width = cache.shape
    if cache_mode == "PA_NZ":
        cache = cache.reshape(pages, width // 16, page_size, 16).transpose(1, 2)
    return cache.reshape(pages * page_size, width)


def assert_rows_close(got, want, tolerance):
    """Row by row, so that one wrong head of one token cannot hide among many."""
    assert got.shape == want.shape
    assert ((got.double() - want).norm(dim=-1) <= tolerance * want.norm(dim=-1)).all()


def run_and_compare(a, tolerance=None, prepare=packed):
    """Runs the operator, and holds all that it writes against the definition."""
    latent, kv, kr = latents(a)
    query, query_rope, _, norm, scales = outputs = ops.npu_mla_prolog_v3(**prepare(a), query_norm_flag=True)
    if a["weight_quant_mode"]:
        torch.testing.assert_close(
            scales.double(), (latent.abs().amax(1, keepdim=True) / 127).clamp_min(2**-126), rtol=1e-5, atol=0
        )
        assert ((norm * scales.double() - latent).abs() <= 0.501 * scales).all()
    else:
        assert_rows_close(norm, latent, tolerance or ONE_ROUNDING)
    # A value near a tie may round either way, so the definition goes on from the one that was chosen.
    rounded = norm.double() * (scales if a["weight_quant_mode"] else 1)
    for got, want in zip((query, query_rope), queries(a, rounded), strict=True):
        assert_rows_close(got, want, tolerance or QUERY_TOLERANCE)

    slots = a["cache_index"].long()
    for name, want in (("kv_cache", kv), ("kr_cache", kr)):
        rows = by_slot(a[name], a["cache_mode"])
        live = (slots >= 0) & (slots < len(rows))
        assert_rows_close(rows[slots[live]], want[live], tolerance or ONE_ROUNDING)
        assert (~rows.isnan()).sum() == want[live].numel()
    return outputs
