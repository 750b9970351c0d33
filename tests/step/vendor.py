"""The vendor's operators as shapes alone, each with the work that its definition demands.

The mock checks a call of torch_npu against the real schema. The other signatures are those of vllm-ascend's
`torch_binding.cpp`, and of its calls to fla_npu and CANN's Python packages.
"""

import functools
from types import SimpleNamespace

import torch
import torch_npu

from tests.step import routing, twin_times
from tests.step.launches import (
    Launch,
    address,
    describe,
    device,
    new,
    note,
    size_of,
    tensors_in,
    unseen,
)
from tests.support.ascend.npu import libraries
from vllm_ascend_k3.ops.ascendc import weights as our_weights

FRACTAL_ND, FRACTAL_NZ = 2, 29
FP8 = torch.float8_e4m3fn
DEFINITIONS = {}


def kernel(*names):
    """The function returns its results, as `Work` if it does more than read and write each tensor once."""

    def register(function):
        for name in names:
            DEFINITIONS[name] = unseen(functools.partial(_launch, name, function))
        return function

    return register


def _launch(name, function, /, *args, **kwargs):
    result = function(*args, **kwargs)
    result, work = (result.result, result.work) if isinstance(result, Work) else (result, {})
    if device.listener:
        usual = {"operands": describe(args, kwargs), "bytes": size_of(args, kwargs) + size_of(result)}
        short = name.replace("_C_ascend", "vllm_ascend").replace(".ops.ascendc", "").replace(".ops.", ".")
        note(Launch(short, **usual | work))
    return result


class Work:
    def __init__(self, result, **work):
        self.result, self.work = result, work


def like(x, dtype=None):
    return new(*x.shape, dtype=dtype or x.dtype)


def _products(x, columns):
    """An 8-bit operation counts as half of one in 16 bits."""
    return x.numel() * columns * min(x.itemsize, 2)


def _int8_rows(shape):
    return new(*shape, dtype=torch.int8), new(*shape[:-1], dtype=torch.float32)


def _mx_rows(shape):
    return new(*shape, dtype=FP8), new(*shape[:-1], -(-shape[-1] // 64), 2, dtype=torch.uint8)


# Layouts


def _format_cast(x, acl_format, **dtypes):
    """A copy, as on a device, so that the source keeps its layout."""
    if (address(x) in device.nz) == (acl_format != FRACTAL_ND):
        return x
    x = like(x)
    if acl_format != FRACTAL_ND:
        device.nz[address(x)] = x.untyped_storage()
    return x


def _format_of(x):
    return FRACTAL_NZ if address(x) in device.nz else FRACTAL_ND


def _histogram(x, bins, min, max):
    """Only the dispatch counts anything: the rows for each expert."""
    counts = torch.tensor(routing.spread(x.numel(), bins), dtype=x.dtype)
    note(Launch("aten.histc", describe(x), size_of(x, counts)))
    return counts


# Norms, activations and quantisation


@kernel("torch_npu.npu_rms_norm")
def rms_norm(x, gamma, epsilon=1e-6):
    return like(x), None


@kernel("_C_ascend.npu_add_rms_norm_bias")
def add_rms_norm_bias(x1, x2, gamma, beta=None, epsilon=1e-6):
    return Work((like(x1), None, like(x1)), model=twin_times.add_rms_norm_bias(x1))


@kernel("_C_ascend.npu_rms_norm_dynamic_quant")
def rms_norm_dynamic_quant(x, gamma, smooth_scale=None, beta=None, epsilon=1e-6):
    return Work(_int8_rows(x.shape), model=twin_times.rms_norm_dynamic_quant(x))


@kernel("torch_npu.npu_rms_norm_dynamic_mx_quant")
def rms_norm_dynamic_mx_quant(x, gamma, **options):
    return *_mx_rows(x.shape), None


def _fused_gated_norm(x, received_gate, weight, num_actual_tokens, eps, is_silu=False, out=None):
    out = like(x) if out is None else out
    return Work(out, bytes=3 * x.nbytes, model=twin_times.gated_norm(x))


kernel("_C_ascend.fused_transpose_gated_rmsnorm", "_C_ascend.fused_transpose_gated_rmsnorm.out")(
    _fused_gated_norm
)


@kernel("torch_npu.npu_dynamic_quant")
def dynamic_quant(x, dst_type=torch.int8):
    return like(x, dst_type), new(*x.shape[:-1], dtype=torch.float32)


@kernel("torch_npu.npu_dynamic_mx_quant")
def dynamic_mx_quant(x, **options):
    return _mx_rows(x.shape)


@kernel("torch_npu.npu_swiglu")
def swiglu(x):
    return new(*x.shape[:-1], x.shape[-1] // 2)


@kernel("_C_ascend.dequant_situ_quant")
def dequant_situ_quant(x, *, weight_scale=None, activation_scale=None, group_index=None, **options):
    return Work(_int8_rows((len(x), x.shape[1] // 2)), model=twin_times.dequant_situ_quant(x))


@kernel("cann_ops_nn.situ_mx_quant")
def situ_mx_quant(x, **options):
    return _mx_rows((len(x), x.shape[1] // 2))


@kernel("torch_npu.npu_interleave_rope")
def interleave_rope(x, cos, sin):
    return like(x)


# Attention residuals


@kernel("_C_ascend.attn_res_fwd")
def attn_res_fwd(
    prefix_sum, addend, block_residual, proj_weight, norm_weight, norm_eps, num_valid_blocks,
    output_norm_weight=None, output_norm_eps=1e-5, block_write_idx=-1, return_materialized=False, mix=True,
    optimize_prefill=False,
):  # fmt: skip
    addends = int(addend is not None)
    work = _residual(
        prefix_sum, addends, num_valid_blocks, block_write_idx, output_norm_weight, optimize_prefill
    )
    return Work((like(prefix_sum), like(prefix_sum), like(prefix_sum)), **work)


@kernel("_C_ascend.attn_res_fwd_with_expert_add")
def attn_res_fwd_with_expert_add(
    prefix_sum, shared, routed, block_residual, proj_weight, norm_weight, norm_eps, num_valid_blocks,
    output_norm_weight=None, output_norm_eps=1e-5, block_write_idx=-1, optimize_prefill=False,
):  # fmt: skip
    work = _residual(prefix_sum, 2, num_valid_blocks, block_write_idx, output_norm_weight, optimize_prefill)
    return Work((like(prefix_sum), like(prefix_sum)), **work)


def _residual(x, addends, blocks, written, out_weight, optimize_prefill):
    rows = 2 + addends + bool(addends) + blocks + (written >= 0)
    model = twin_times.attn_residual(x, addends, blocks, out_weight is not None, optimize_prefill)
    return {
        "operands": f"{describe(x)}, {addends} addends, {blocks} blocks{', writes one' * (written >= 0)}",
        "bytes": rows * x.nbytes,
        "model": model,
    }


# Matrix products


@kernel("torch_npu.npu_quant_matmul")
def quant_matmul(x1, x2, scale, *, output_dtype, **options):
    """An int32 holds eight weights. Those have a batch of one, which their caller does not expect back."""
    batch, columns = ((), 8 * x2.shape[-1]) if x2.dtype == torch.int32 else (x2.shape[:-2], x2.shape[-1])
    out = new(*batch, *x1.shape[:-1], columns, dtype=output_dtype)
    return Work(out, operations=_products(x1, columns))


@kernel("torch_npu.npu_transpose_batchmatmul")
def transpose_batchmatmul(x, weight, *, perm_x1=(0, 1, 2), perm_x2=(0, 1, 2), perm_y):
    shape = *x.permute(perm_x1).shape[:2], weight.permute(perm_x2).shape[2]
    return Work(new(*(shape[axis] for axis in perm_y)), operations=_products(x, shape[2]))


@kernel("torch_npu.npu_quant_mm_reduce_scatter")
def mm_reduce_scatter(x, weight, hcom, world_size, **options):
    out = new(len(x) // world_size, weight.shape[1])
    return Work((out, None), operations=_products(x, weight.shape[1]), sent=world_size * out.nbytes)


# The routed experts


@kernel("torch_npu.npu_moe_gating_top_k", "_C_ascend.moe_gating_top_k")
def gating_top_k(x, k, **options):
    return new(len(x), k, dtype=x.dtype), new(len(x), k, dtype=torch.int32), None


@kernel("torch_npu.npu_moe_token_permute")
def token_permute(tokens, indices, num_out_tokens=None):
    return new(indices.numel(), tokens.shape[1], dtype=tokens.dtype), new(indices.numel(), dtype=torch.int32)


@kernel("torch_npu.npu_moe_token_unpermute")
def token_unpermute(permuted_tokens, sorted_indices, probs=None, restore_shape=None):
    return new(len(permuted_tokens if probs is None else probs), permuted_tokens.shape[1])


@kernel("torch_npu.npu_moe_init_routing_v2")
def init_routing(x, expert_idx, *, scale, **options):
    assert expert_idx.shape[1] == 1, "only as the all-to-all sorts what it has received"
    return like(x), new(len(x), dtype=torch.int32), None, like(scale)


@kernel("torch_npu.npu_moe_distribute_dispatch_v2")
def dispatch(*, x, expert_ids, ep_world_size, moe_expert_num, quant_mode, global_bs, **options):
    local, (tokens, top_k) = moe_expert_num // ep_world_size, expert_ids.shape
    device.expert_rows = routing.rows_by_expert(tokens * ep_world_size, top_k, moe_expert_num, local)
    shape = (global_bs or tokens * ep_world_size) * min(local, top_k), x.shape[1]
    rows, scales = {0: (new(*shape), None), 2: _int8_rows(shape), 4: _mx_rows(shape)}[quant_mode]
    counts = torch.tensor(device.expert_rows)
    counts = counts if options["expert_token_nums_type"] else counts.cumsum(0)
    result = rows, scales, new(1, dtype=torch.int32), counts, counts.int(), None, None
    return Work(result, operands=describe(x), bytes=0, sent=top_k * x.numel() * rows.itemsize)


@kernel("torch_npu.npu_moe_distribute_combine_v2")
def combine(*, expand_x, expert_ids, **options):
    out = new(len(expert_ids), expand_x.shape[1])
    return Work(out, operands=describe(out), bytes=0, sent=expert_ids.shape[1] * out.nbytes)


def _grouped(x, result, columns, weights, rows=None):
    """Only the rows that came, and only the weights of the experts that got any. `x` has room for more."""
    rows = rows or device.expert_rows
    share, hit = sum(rows) / len(x), sum(map(bool, rows))
    return {
        "operands": f"{describe(x[: sum(rows)], tensors_in(weights)[0])}, {hit} of {len(rows)} experts",
        "bytes": round(share * size_of(x, result) + size_of(weights) * hit / len(rows)),
        "operations": round(share * _products(x, columns)),
    }


def _columns(weight, depth):
    """The experts' weights are packed in many ways, but are always 4 bits, or the activations' width."""
    return weight.nbytes * 2 // depth


def _first_expert(weight):
    first = tensors_in(weight)[0]
    return first[0] if first.ndim == 3 else first


@kernel(*(f"_C_ascend.gmm1_situ_quant{form}" for form in ("", ".list", "_weight_nz", "_weight_nz.list")))
def gmm1_situ_quant(*, x, weight, weight_scale, weight_assist_matrix, **options):
    columns = _columns(_first_expert(weight), x.shape[1])
    result = _int8_rows((len(x), columns // 2))
    return Work(result, **_grouped(x, result, columns, (weight, weight_scale, weight_assist_matrix)))


@kernel(*(f"_C_ascend.grouped_matmul_situ_quant_weight_nz{form}" for form in ("", ".list")))
def grouped_matmul_situ_quant(*, x, weight, weight_scale, **options):
    columns = _columns(_first_expert(weight), x.shape[1])
    result = _mx_rows((len(x), columns // 2))
    return Work(result, **_grouped(x, result, columns, (weight, weight_scale)))


@kernel("torch_npu.npu_grouped_matmul")
def grouped_matmul(*, x, weight, group_list, output_dtype=None, **options):
    (x,), matrix = x, _first_expert(weight)
    is_packed = matrix.dtype == torch.int32 or options.get("weight_dtype") is not None
    columns = _columns(matrix, x.shape[1]) if is_packed else matrix.shape[1]
    out = new(len(x), columns, dtype=output_dtype or x.dtype)
    weights = weight, *(options.get(name) for name in ("scale", "antiquant_scale", "bias"))
    return Work([out], **_grouped(x, out, columns, weights, [len(x)] if len(group_list) == 1 else None))


def mega_moe(
    x, topk_ids, topk_weights, l1_weights, l2_weights, sym_buffer, *, l1_weights_sf, l2_weights_sf, l1_bias,
    l2_bias, x_active_mask, weight1_type, weight2_type, activation=None, activation_params=None,
):  # fmt: skip
    """It exchanges the tokens too. Its own work is the products of as many rows as it sends."""
    (tokens, top_k), local = topk_ids.shape, len(l1_weights)
    ranks = sym_buffer.experts // local
    rows = routing.rows_by_expert(tokens * ranks, top_k, sym_buffer.experts, local)
    weights = size_of(l1_weights, l2_weights, l1_weights_sf, l2_weights_sf, l1_bias, l2_bias)
    return Work(
        (like(x), torch.tensor(rows)),
        operands=f"{describe(x, l1_weights[0], l2_weights[0])}, {local} experts",
        bytes=2 * x.nbytes + weights * sum(map(bool, rows)) // local,
        operations=sum(rows) * 2 * size_of(l1_weights[0], l2_weights[0]),
        sent=top_k * (x.numel() + x.nbytes),
    )


def _mega_moe_functions():
    """vllm-ascend reads the signature of the second."""
    launch = unseen(functools.partial(_launch, "cann_ops_transformer.mega_moe", mega_moe))
    return lambda group, experts, *args, **kwargs: SimpleNamespace(experts=experts), functools.wraps(
        mega_moe
    )(launch)


# KDA


def _conv(x, weight, sequences):
    """Each sequence reads and writes at least the last tokens before the step."""
    return {"operands": describe(x), "bytes": 2 * x.nbytes + weight.nbytes + 2 * sequences * x[:1].nbytes * 3}


@kernel("fla_npu.ops.ascendc.causal_conv1d_fn")
def causal_conv1d_fn(x, weight, bias, *, query_start_loc, **options):
    return Work(like(x), **_conv(x, weight, len(query_start_loc) - 1))


@kernel("fla_npu.ops.ascendc.causal_conv1d_update")
def causal_conv1d_update(x, conv_state, weight, *, query_start_loc, out, **options):
    return Work(out, **_conv(x, weight, len(query_start_loc) - 1))


@kernel("fla_npu.ops.ascendc.recurrent_kda")
def recurrent_kda(q, k, v, gate, beta, state, *, cu_seqlens, **options):
    """Each sequence reads one state, and writes one for each token."""
    sequences, (_, tokens, heads, _) = len(cu_seqlens) - 1, q.shape
    return Work(
        (like(v), None),
        operands=f"{describe(q)}, {sequences} sequences",
        bytes=size_of(q, k, v, gate, beta) + v.nbytes + (sequences + tokens) * state[0].nbytes,
        operations=7 * tokens * state[0].numel(),
        model=twin_times.recurrent_kda(sequences, heads, tokens // sequences),
    )


@kernel("fla_npu.ops.ascendc.chunk_kda_fwd")
def chunk_kda_fwd(q, k, v, g, beta, scale, chunk_size, *, initial_state, **options):
    _, tokens, heads, _ = q.shape
    assert len(initial_state) == 1
    return Work(
        (like(v), like(initial_state)),
        operands=describe(q),
        operations=7 * tokens * initial_state.numel(),
        model=twin_times.chunk_kda_fwd(heads, tokens),
    )


# Attention


@kernel("torch_npu.npu_fused_infer_attention_score")
def attention(query, key, value, *, actual_seq_lengths, actual_seq_lengths_kv, block_table=None, **options):
    tokens, heads, width = query.shape
    keys, rope = int(sum(actual_seq_lengths_kv)), options.get("query_rope")
    if block_table is None:  # One prompt, on itself.
        result = new(tokens, heads, value.shape[-1]), new(tokens, heads, 1, dtype=torch.float32)
        width += value.shape[-1] + (0 if rope is None else rope.shape[-1])
        return Work(result, operations=tokens * heads * keys * width)
    cached = 2 * options["num_key_value_heads"] * width * key.itemsize
    return Work(
        (like(query), None),
        operands=f"{describe(query)}, {keys} keys",
        bytes=2 * query.nbytes + keys * cached,
        operations=4 * query.numel() * keys // len(actual_seq_lengths),
    )


def _latent(query, out, requests, keys, width):
    """MLA's decode. Each head of each token meets every key of its request, for the scores and the values."""
    return {
        "operands": f"{describe(query)}, {keys} keys",
        "bytes": size_of(query, out) + keys * width * query.itemsize,
        "operations": 2 * (out.numel() // out.shape[-1]) * (keys // requests) * (width + out.shape[-1]),
    }


@kernel("torch_npu.npu_fused_infer_attention_score_v2")
def latent_attention(query, key, value, *, query_rope, input_layout, actual_seq_kvlen, **options):
    out, sums = like(query), new(*query.shape[:-1], 1, dtype=torch.float32)
    if input_layout.endswith(("_NTD", "_NBSD")):
        out = new(query.shape[1], query.shape[0], query.shape[-1])
    elif input_layout == "BSND":
        sums = like(sums.transpose(1, 2))
    lengths = [int(length) for length in actual_seq_kvlen]
    if options.get("block_table") is None:  # Running sums.
        lengths = torch.tensor([0, *lengths]).diff().tolist()
    width = query.shape[-1] + query_rope.shape[-1]
    return Work((out, sums), **_latent(query, out, len(lengths), sum(lengths), width))


@kernel("cann_ops_transformer.ops.flash_mla_metadata")
def flash_mla_metadata(cache_seqlens, **options):
    return new(1, dtype=torch.int32)


@kernel("cann_ops_transformer.ops.flash_mla")
def flash_mla(q, cache, *, cache_seqlens, head_dim_v, return_softmax_lse, **options):
    tokens, heads, width = q.shape
    out, sums = new(heads, tokens, head_dim_v), new(heads, tokens * return_softmax_lse, dtype=torch.float32)
    requests = max(int(cache_seqlens.count_nonzero()), 1)
    return Work((out, sums), **_latent(q, out, requests, int(cache_seqlens.sum()), width))


@kernel("torch_npu.npu_attention_update")
def attention_update(lse, local_out, update_type):
    return like(local_out[0]), like(lse[0])


@kernel("torch_npu.npu_scatter_pa_kv_cache")
def scatter_cache(*, key, value, **options):
    return Work(None, bytes=2 * size_of(key, value))


@kernel("torch_npu.npu_kv_rmsnorm_rope_cache")
def kv_rmsnorm_rope_cache(kv, gamma, cos, sin, index, k_cache, ckv_cache, **options):
    rope, latent = (new(*kv.shape[:-1], width) for width in (kv.shape[-1] - len(gamma), len(gamma)))
    return Work((k_cache, ckv_cache, rope, latent), operands=describe(kv), bytes=2 * kv.nbytes)


@kernel("torch_npu.npu_mla_prolog_v3", "cann_ops_transformer.mla_prolog")
def mla_prolog(*, token_x, weight_dq, weight_uq_qr, weight_uk, weight_dkv_kr, **options):
    (heads, nope, rank), tokens = weight_uk.shape, token_x.shape[:-1]
    weights = weight_dq, weight_uq_qr, weight_dkv_kr, weight_uk
    rope = weight_uq_qr.numel() // options["rmsnorm_gamma_cq"].numel() // heads - nope
    result = new(*tokens, heads, rank), new(*tokens, heads, rope), None, None, None
    # A multiply-add on a weight of two bytes counts two.
    return Work(result, operations=tokens.numel() * size_of(weights))


def install():
    from vllm_ascend.ops.fused_moe import moe_utils

    libraries.DEFINITIONS.update(DEFINITIONS)
    casts = dict.fromkeys(("torch_npu.npu_format_cast", "torch_npu._npu_format_cast"), unseen(_format_cast))
    libraries.DEFINITIONS.update(casts)
    # Our kernels ask only about tensors on an NPU.
    libraries.DEFINITIONS["torch_npu.get_npu_format"] = our_weights._hidden_format = _format_of
    torch_npu.Format.ND = FRACTAL_ND
    moe_utils.load_cann_mega_moe_ops = _mega_moe_functions
    torch.histc = unseen(_histogram)
