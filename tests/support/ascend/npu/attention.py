"""Definitions in torch of the device's attention and cache operators, as MLA and a GQA draft call them."""

from itertools import accumulate, pairwise

import torch

from tests.support.ascend.npu.libraries import define

# `sparse_mode`. Under both masks the last query stands at the last key.
UNMASKED, CAUSAL, BAND = 0, 3, 4
UNLIMITED = 2**31 - 1


def _attend(q, k, v, scale, sparse_mode, pre_tokens=UNLIMITED, next_tokens=UNLIMITED):
    """[queries, heads, D] on [keys, heads or 1, D]. Returns the values and the log of each softmax's sum."""
    scores = q.float().transpose(0, 1) @ k.float().permute(1, 2, 0) * scale
    if sparse_mode != UNMASKED:
        before, after = {CAUSAL: (UNLIMITED, 0), BAND: (pre_tokens, next_tokens)}[sparse_mode]
        age = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        scores.masked_fill_((age > before) | (age < -after), -torch.inf)
    out = scores.softmax(-1) @ v.float().transpose(0, 1)
    return out.transpose(0, 1), scores.logsumexp(-1).T[..., None]


def _joined(x, rope):
    return x if rope is None else torch.cat([x, rope], dim=-1)


def _spans(ends):
    return [slice(*pair) for pair in pairwise([0, *map(int, ends)])]


def _rows(cache, pages, start, end):
    """Of [pages, page size, ...]."""
    positions = torch.arange(start, end)
    return cache[pages[positions // cache.shape[1]].long(), positions % cache.shape[1]]


@define("torch_npu.npu_fused_infer_attention_score")
def attention(query, key, value, *, input_layout, block_table=None, **options):
    assert input_layout == "TND"
    if block_table is None:
        return packed_attention(query, key, value, **options)
    return paged_grouped_attention(query, key, value, block_table, **options)


@define("torch_npu.npu_fused_infer_attention_score.out")
def attention_into(*, workspace, out, **arguments):
    out[0].copy_(attention(**arguments)[0])


def paged_grouped_attention(
    query,
    key,
    value,
    block_table,
    *,
    block_size,
    num_heads,
    num_key_value_heads,
    scale,
    actual_seq_lengths,
    actual_seq_lengths_kv,
    sparse_mode,
    atten_mask=None,
    pre_tokens=UNLIMITED,
    next_tokens=UNLIMITED,
):
    """The caches are [pages, page size, KV heads · D], or [pages, KV heads, page size, D]."""
    caches = [
        x.transpose(1, 2) if x.ndim == 4 else x.unflatten(2, (num_key_value_heads, -1)) for x in (key, value)
    ]
    assert query.shape[:2] == (actual_seq_lengths[-1], num_heads) and caches[0].shape[1] == block_size
    assert len(block_table) >= len(actual_seq_lengths)
    assert atten_mask is None if sparse_mode == UNMASKED else atten_mask.shape == (2048, 2048)
    out = torch.zeros_like(query)
    for rows, pages, length in zip(
        _spans(actual_seq_lengths), block_table, actual_seq_lengths_kv, strict=False
    ):
        if length:
            q = query[rows]
            start = max(length - len(q) - pre_tokens, 0) if sparse_mode == BAND else 0
            k, v = (
                _rows(x, pages, start, length).repeat_interleave(num_heads // num_key_value_heads, dim=1)
                for x in caches
            )
            out[rows], _ = _attend(q, k, v, scale, sparse_mode, pre_tokens, next_tokens)
    return out, None


def packed_attention(
    query, key, value, *, sparse_mode, scale, actual_seq_lengths, actual_seq_lengths_kv, **more
):
    q, k = _joined(query, more.get("query_rope")), _joined(key, more.get("key_rope"))
    out, sums = query.new_zeros(*q.shape[:2], value.shape[2]), torch.zeros(*q.shape[:2], 1)
    for rows, keys in zip(_spans(actual_seq_lengths), _spans(actual_seq_lengths_kv), strict=True):
        out[rows], sums[rows] = _attend(q[rows], k[keys], value[keys], scale, sparse_mode)
    return out, sums


@define("torch_npu.npu_fused_infer_attention_score_v2")
def latent_attention(query, key, value, *, query_rope, key_rope, input_layout, actual_seq_kvlen, **more):
    """MLA's decode. A query without keys gets zeros, and a sum whose log is not finite."""
    assert value is key
    q, ends, table = _joined(query, query_rope), more["actual_seq_qlen"], more.get("block_table")
    if input_layout == "BSND":
        assert list(ends) == [q.shape[1]] * len(q)
        q, ends = q.flatten(0, 1), accumulate(ends)
    elif input_layout in ("BNSD", "BNSD_NBSD"):
        q, ends = q.squeeze(2), range(1, len(q) + 1)
    if table is None:
        assert input_layout == "TND"
        sequences = [(key[rows], key_rope[rows]) for rows in _spans(actual_seq_kvlen)]
    else:
        sequences = [
            [_rows(x.transpose(1, 2), pages, 0, int(length)) for x in (key, key_rope)]
            for pages, length in zip(table, actual_seq_kvlen, strict=False)
        ]
    out, sums = query.new_zeros(*q.shape[:2], key.shape[-1]), torch.full((*q.shape[:2], 1), torch.inf)
    for rows, (latent, rope) in zip(_spans(ends), sequences, strict=False):
        if len(latent):
            keys = _joined(latent, rope)
            out[rows], sums[rows] = _attend(q[rows], keys, latent, more["softmax_scale"], more["sparse_mode"])
    if input_layout in ("TND_NTD", "BNSD_NBSD"):
        return out.transpose(0, 1).contiguous(), None
    if input_layout != "TND":  # [B, N, S, 1]
        sums = sums.unflatten(0, (len(query), -1)).transpose(1, 2).contiguous()
    return out.view_as(query), sums


@define("torch_npu.npu_fused_infer_attention_score_v2.out")
def latent_attention_into(*, workspace, out, **arguments):
    for target, result in zip(out, latent_attention(**arguments), strict=True):
        if result is not None:
            target.copy_(result.view_as(target))


@define(
    "torch_npu._npu_fused_infer_attention_score_get_max_workspace",
    "torch_npu._npu_fused_infer_attention_score_v2_get_max_workspace",
)
def workspace(*args, **options):
    return torch.empty(1)


@define("torch_npu.npu_attention_update")
def merge_attention(sums, outputs, update_type):
    sums = torch.stack(list(sums))
    return (sums.softmax(0)[..., None] * torch.stack(list(outputs))).sum(0), sums.logsumexp(0)


@define("torch_npu.npu_scatter_pa_kv_cache")
def write_cache(*, key, value, key_cache, value_cache, slot_mapping, cache_mode):
    assert cache_mode == "Norm"
    live = slot_mapping >= 0
    slots, page_size = slot_mapping[live].long(), key_cache.shape[1]
    for cache, rows in ((key_cache, key), (value_cache, value)):
        cache[slots // page_size, slots % page_size] = rows[live]


@define("torch_npu.npu_gather_pa_kv_cache")
def read_cache(key_cache, value_cache, block_tables, seq_lens, *, key, value, seq_offset):
    spans = _spans(seq_lens.cumsum(0))
    for rows, pages, start in zip(spans, block_tables, seq_offset.tolist(), strict=False):
        for cache, out in ((key_cache, key), (value_cache, value)):
            out[rows] = _rows(cache, pages, start, start + rows.stop - rows.start)


@define("torch_npu.npu_interleave_rope")
def rotate(x, cos, sin):
    """Reads neighbouring pairs, and writes two halves."""
    a, b = x[..., 0::2].float(), x[..., 1::2].float()
    return (torch.cat([a, b], -1) * cos + torch.cat([-b, a], -1) * sin).to(x.dtype)


@define("torch_npu.npu_kv_rmsnorm_rope_cache")
def norm_rotate_and_cache(
    kv, gamma, cos, sin, slots, rope_cache, latent_cache, *, epsilon, cache_mode, **more
):
    assert cache_mode == "PA" and more.get("c_kv_scale") is None
    latent, rope = kv.split([len(gamma), kv.shape[-1] - len(gamma)], dim=-1)
    latent = torch.nn.functional.rms_norm(latent.float(), gamma.shape, gamma.float(), epsilon).to(kv.dtype)
    rope = rotate(rope, cos, sin)
    caches = {"key_cache": latent_cache, "value_cache": rope_cache}
    write_cache(key=latent[:, 0], value=rope[:, 0], slot_mapping=slots, cache_mode="Norm", **caches)
    return rope_cache, latent_cache, rope, latent
