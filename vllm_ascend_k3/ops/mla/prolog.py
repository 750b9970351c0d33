"""MLA's prolog: from hidden states to absorbed queries and cached keys."""

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch
from vllm_ascend_k3.ops.library import has_values, operator
from vllm_ascend_k3.ops.mla import checks as mla_checks
from vllm_ascend_k3.ops.mla.operands import Prolog, PrologOutputs


@operator(backends=("ascendc",), mutates=("kv_cache", "kr_cache"))
def npu_mla_prolog_v3(
    token_x: Tensor,
    weight_dq: Tensor,
    weight_uq_qr: Tensor,
    weight_uk: Tensor,
    weight_dkv_kr: Tensor,
    rmsnorm_gamma_cq: Tensor,
    rmsnorm_gamma_ckv: Tensor,
    rope_sin: Tensor | None,
    rope_cos: Tensor | None,
    kv_cache: Tensor,
    kr_cache: Tensor,
    *,
    cache_index: Tensor | None = None,
    dequant_scale_x: Tensor | None = None,
    dequant_scale_w_dq: Tensor | None = None,
    dequant_scale_w_uq_qr: Tensor | None = None,
    dequant_scale_w_dkv_kr: Tensor | None = None,
    quant_scale_ckv: Tensor | None = None,
    quant_scale_ckr: Tensor | None = None,
    smooth_scales_cq: Tensor | None = None,
    actual_seq_len: Tensor | None = None,
    k_nope_clip_alpha: Tensor | None = None,
    rmsnorm_epsilon_cq: float = 1e-5,
    rmsnorm_epsilon_ckv: float = 1e-5,
    cache_mode: str = "PA_BSND",
    query_norm_flag: bool = False,
    weight_quant_mode: int = 0,
    kv_cache_quant_mode: int = 0,
    query_quant_mode: int = 0,
    ckvkr_repo_mode: int = 0,
    quant_scale_repo_mode: int = 0,
    tile_size: int = 128,
    qc_qr_scale: float = 1.0,
    kc_scale: float = 1.0,
    pack_query: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Projects hidden states to MLA's absorbed queries, and writes each token's key to the caches.

    Below, "float" is the dtype of `weight_uk`. Where `token_x` is [B, S, He], the angles, the slots and the
    results have [B, S] in place of [T] too.

    Args:
        token_x: float [T, He] or [B, S, He]. It is int8 in `weight_quant_mode` 2.
        weight_dq: float [He, Hcq], or int8 in mode 2. Pack it with `pack_nz`, or each call does.
        weight_uq_qr: float [Hcq, N * (D + Dr)], or int8 in modes 1 and 2. Pack it too.
        weight_uk: bfloat16, float16 or float32 [N, D, Hckv], not packed.
        weight_dkv_kr: float [He, Hckv + Dr], or int8 in mode 2. Pack it too.
        rmsnorm_gamma_cq: float [Hcq].
        rmsnorm_gamma_ckv: float [Hckv].
        rope_sin: float [T, Dr]. With None or an empty tensor, nothing is rotated.
        rope_cos: float [T, Dr], or absent as `rope_sin` is.
        kv_cache: float [pages, page size, 1, Hckv], or [T, 1, Hckv] with TND, or [B, S, 1, Hckv] with BSND.
            Written in place.
        kr_cache: The same, with Dr in place of Hckv. Written in place.
        cache_index: int64 or int32 [T], each token's slot. One that is negative or past the caches is not
            written. None with TND and BSND.
        dequant_scale_x: float32 [T, 1] or [T], in mode 2.
        dequant_scale_w_dq: float32 [1, Hcq] or [Hcq], in mode 2.
        dequant_scale_w_uq_qr: float32 [1, N * (D + Dr)] or [N * (D + Dr)], in modes 1 and 2.
        dequant_scale_w_dkv_kr: float32 [1, Hckv + Dr] or [Hckv + Dr], in mode 2.
        quant_scale_ckv: Must be None.
        quant_scale_ckr: Must be None.
        smooth_scales_cq: float32 [1, Hcq] or [Hcq], optional in modes 1 and 2. It multiplies the query's
            latent before that is quantised.
        actual_seq_len: Must be None.
        k_nope_clip_alpha: Must be None.
        rmsnorm_epsilon_cq: That of the query's norm, above 0.
        rmsnorm_epsilon_ckv: That of the key's norm, above 0.
        cache_mode: "PA_BSND" or "PA_NZ" for paged caches, and "TND" or "BSND" for a row for each token.
        query_norm_flag: Whether to return the query's normalised latent.
        weight_quant_mode: 0 for no int8, 1 for an int8 `weight_uq_qr`, and 2 for int8 `token_x`, `weight_dq`
            and `weight_dkv_kr` as well.
        kv_cache_quant_mode: Must be 0.
        query_quant_mode: Must be 0.
        ckvkr_repo_mode: Must be 0.
        quant_scale_repo_mode: Must be 0.
        tile_size: Must be 128.
        qc_qr_scale: A factor on the query's normalised latent.
        kc_scale: A factor on the key's normalised latent.
        pack_query: Whether to return both parts of the query as one tensor, as FlashMLA takes it. `query` is
            then [T, N, Hckv + Dr], and `query_rope` is empty.

    Returns:
        `query`, float [T, N, Hckv]; `query_rope`, float [T, N, Dr]; `dequant_scale_q_nope`, always empty;
        `query_norm`, [T, Hcq] in the dtype of `weight_uq_qr`; and `dequant_scale_q_norm`, float32 [T, 1] if
        that is int8. The last two are empty without `query_norm_flag`.
    """
    mla_checks.modes(
        cache_mode,
        weight_quant_mode,
        kv_cache_quant_mode=kv_cache_quant_mode,
        query_quant_mode=query_quant_mode,
        ckvkr_repo_mode=ckvkr_repo_mode,
        quant_scale_repo_mode=quant_scale_repo_mode,
    )
    checks.unused("tile_size", tile_size, 128, "without a quantised cache")
    checks.absent(
        "in the modes that this operator has",
        quant_scale_ckv=quant_scale_ckv,
        quant_scale_ckr=quant_scale_ckr,
        actual_seq_len=actual_seq_len,
        k_nope_clip_alpha=k_nope_clip_alpha,
    )
    device, dtype = token_x.device, weight_uk.dtype
    checks.tensor("weight_uk", weight_uk, checks.FLOATS, device)
    up_is_int8, down_is_int8 = weight_quant_mode >= 1, weight_quant_mode == 2
    up, down = (torch.int8 if int8 else dtype for int8 in (up_is_int8, down_is_int8))
    hidden, q_rank, kv_rank, heads, nope_dim, rope_dim = widths = mla_checks.widths(
        weight_dq, weight_uk, weight_dkv_kr
    )
    if token_x.dim() not in (2, 3) or token_x.shape[-1] != hidden:
        raise checks.invalid("token_x", f"shape {list(token_x.shape)}", f"[T, {hidden}] or [B, S, {hidden}]")
    checks.tensor("token_x", token_x, (down,), device)
    x, tokens = token_x.flatten(0, -2), token_x.shape[:-1]
    count = x.shape[0]
    mla_checks.scales("dequant_scale_x", dequant_scale_x, down_is_int8, device, (count, 1), (count,))
    if smooth_scales_cq is not None:
        mla_checks.scales("smooth_scales_cq", smooth_scales_cq, up_is_int8, device, (1, q_rank), (q_rank,))
    checks.finite("qc_qr_scale", qc_qr_scale)
    checks.finite("kc_scale", kc_scale)
    dkv_shape, uq_shape = (hidden, kv_rank + rope_dim), (q_rank, heads * (nope_dim + rope_dim))
    prolog = Prolog(
        widths,
        x,
        dequant_scale_x,
        mla_checks.projection("dq", weight_dq, dequant_scale_w_dq, (hidden, q_rank), down, device),
        mla_checks.projection("dkv_kr", weight_dkv_kr, dequant_scale_w_dkv_kr, dkv_shape, down, device),
        mla_checks.projection("uq_qr", weight_uq_qr, dequant_scale_w_uq_qr, uq_shape, up, device),
        weight_uk,
        mla_checks.norm("cq", rmsnorm_gamma_cq, rmsnorm_epsilon_cq, qc_qr_scale, q_rank, weight_uk),
        mla_checks.norm("ckv", rmsnorm_gamma_ckv, rmsnorm_epsilon_ckv, kc_scale, kv_rank, weight_uk),
        smooth_scales_cq,
        *mla_checks.angles(rope_sin, rope_cos, (*tokens, rope_dim), weight_uk),
    )
    if cache_mode.startswith("PA_"):
        nz = cache_mode == "PA_NZ"
        cache = mla_checks.paged_cache(kv_cache, kr_cache, cache_index, nz, tokens, widths, weight_uk)
    else:
        cache = mla_checks.unpaged_cache(
            kv_cache, kr_cache, cache_index, cache_mode, tokens, widths, weight_uk
        )

    query = weight_uk.new_empty(*tokens, heads, kv_rank + rope_dim * pack_query)
    query_rope = weight_uk.new_empty((0,) if pack_query else (*tokens, heads, rope_dim))
    q_latent = weight_uq_qr.new_empty(*tokens, q_rank)
    q_latent_scales = x.new_empty(count, 1, dtype=torch.float32)
    if has_values(query):
        mla_checks.separate_caches(kv_cache, kr_cache)  # Fake tensors have no addresses.
        rows = query.flatten(0, -3)
        rope = rows[..., kv_rank:] if pack_query else query_rope.flatten(0, -3)
        latents = q_latent.flatten(0, -2), q_latent_scales
        out = PrologOutputs(rows[..., :kv_rank], rope, *latents, rows if pack_query else None)
        spec = {"dtype": dtype, "widths": widths, "weight_quant_mode": weight_quant_mode}
        dispatch.launch("mla_prolog_v3", device, spec, prolog, cache, out)
    return (
        query,
        query_rope,
        q_latent_scales.new_empty(0),
        q_latent if query_norm_flag else q_latent.new_empty(0),
        q_latent_scales if query_norm_flag and up_is_int8 else q_latent_scales.new_empty(0),
    )
