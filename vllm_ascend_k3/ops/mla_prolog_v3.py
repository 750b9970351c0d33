"""MLA's prolog: from hidden states to absorbed queries and cached keys."""

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch, library, mla_checks
from vllm_ascend_k3.ops.mla_operands import Prolog, PrologNeeds, PrologOutputs

Outputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def _body(
    run: bool,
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
) -> Outputs:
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
        raise checks.refuse("token_x", f"shape {list(token_x.shape)}", f"[T, {hidden}] or [B, S, {hidden}]")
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

    query, query_rope = (weight_uk.new_empty(*tokens, heads, width) for width in (kv_rank, rope_dim))
    q_latent = weight_uq_qr.new_empty(*tokens, q_rank)
    q_latent_scales = x.new_empty(count, 1, dtype=torch.float32)
    if run and count:
        mla_checks.separate_caches(kv_cache, kr_cache)  # Fake tensors have no addresses.
        out = PrologOutputs(
            query.flatten(0, -3), query_rope.flatten(0, -3), q_latent.flatten(0, -2), q_latent_scales
        )
        dispatch.launch(
            "mla_prolog_v3", device, PrologNeeds(dtype, widths, weight_quant_mode), prolog, cache, out
        )
    return (
        query,
        query_rope,
        q_latent_scales.new_empty(0),
        q_latent if query_norm_flag else q_latent.new_empty(0),
        q_latent_scales if query_norm_flag and up_is_int8 else q_latent_scales.new_empty(0),
    )


_operator = library.define(
    "npu_mla_prolog_v3(Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, Tensor weight_uk,"
    " Tensor weight_dkv_kr, Tensor rmsnorm_gamma_cq, Tensor rmsnorm_gamma_ckv, Tensor? rope_sin,"
    " Tensor? rope_cos, Tensor(a!) kv_cache, Tensor(b!) kr_cache, Tensor? cache_index=None,"
    " Tensor? dequant_scale_x=None, Tensor? dequant_scale_w_dq=None, Tensor? dequant_scale_w_uq_qr=None,"
    " Tensor? dequant_scale_w_dkv_kr=None, Tensor? quant_scale_ckv=None, Tensor? quant_scale_ckr=None,"
    " Tensor? smooth_scales_cq=None, Tensor? actual_seq_len=None, Tensor? k_nope_clip_alpha=None,"
    " float rmsnorm_epsilon_cq=1e-5, float rmsnorm_epsilon_ckv=1e-5, str cache_mode='PA_BSND',"
    " bool query_norm_flag=False, int weight_quant_mode=0, int kv_cache_quant_mode=0,"
    " int query_quant_mode=0, int ckvkr_repo_mode=0, int quant_scale_repo_mode=0, int tile_size=128,"
    " float qc_qr_scale=1.0, float kc_scale=1.0) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _body,
)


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
) -> Outputs:
    """Projects `token_x` to MLA's queries, and writes each token's key to its slot of the two caches.

    A slot that is negative or past the caches is padding, and is not written. `weight_dq`, `weight_uq_qr` and
    `weight_dkv_kr` come from `pack_nz`; a plain matrix is packed on every call. Without `rope_sin` and
    `rope_cos` nothing is rotated. With a `cache_mode` of TND or BSND, the caches have a row for each token,
    and there is no `cache_index`.

    Returns `(query, query_rope, dequant_scale_q_nope, query_norm, dequant_scale_q_norm)`. The third is always
    empty, and so are the last two without `query_norm_flag`.
    """
    return _operator(
        token_x, weight_dq, weight_uq_qr, weight_uk, weight_dkv_kr, rmsnorm_gamma_cq, rmsnorm_gamma_ckv,
        rope_sin, rope_cos, kv_cache, kr_cache, cache_index, dequant_scale_x, dequant_scale_w_dq,
        dequant_scale_w_uq_qr, dequant_scale_w_dkv_kr, quant_scale_ckv, quant_scale_ckr, smooth_scales_cq,
        actual_seq_len, k_nope_clip_alpha, rmsnorm_epsilon_cq, rmsnorm_epsilon_ckv, cache_mode,
        query_norm_flag, weight_quant_mode, kv_cache_quant_mode, query_quant_mode, ckvkr_repo_mode,
        quant_scale_repo_mode, tile_size, qc_qr_scale, kc_scale,
    )  # fmt: skip
