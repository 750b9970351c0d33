"""Definitions in torch of the device's operators that K3 needs beside ours, but for attention.

Each covers the options that vllm-ascend passes for K3, and fails on any other.
"""

from types import SimpleNamespace

import torch
from torch.nn.functional import rms_norm

from tests.support.ascend.npu import w4a8
from tests.support.ascend.npu.libraries import define
from tests.support.ascend.npu.mxfp4 import grouped_product
from tests.support.reference_formats import powers

FRACTAL_ND = 2


@define(
    "torch_npu.op_plugin.atb._atb_ops._register_atb_extensions",
    "torch_npu._npu_matmul_add_fp32",  # Only warms a library up.
)
def nothing(*args):
    pass


@define("torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options")
def group_options():
    return SimpleNamespace()


@define("torch_npu.npu_format_cast", "torch_npu._npu_format_cast")
def format_cast(x, acl_format, **dtypes):
    """A format is hidden in a tensor's metadata, and changes no value."""
    return x


@define("torch_npu.get_npu_format")
def get_format(x):
    return FRACTAL_ND


def _normed(x, weight, epsilon):
    return rms_norm(x.float(), weight.shape, weight.float(), epsilon)


@define("torch_npu.npu_rms_norm")
def norm(x, gamma, epsilon=1e-6):
    return _normed(x, gamma, epsilon).to(x.dtype), None


@define("_C_ascend.npu_add_rms_norm_bias")
def add_and_norm(x, residual, gamma, bias, epsilon):
    total = x + residual
    return (_normed(total, gamma, epsilon) + (0 if bias is None else bias)).to(x.dtype), None, total


@define("_C_ascend.attn_res_fwd")
def mix_residuals(
    prefix_sum,
    addend,
    block_residual,
    proj_weight,
    norm_weight,
    norm_eps,
    num_valid_blocks,
    output_norm_weight=None,
    output_norm_eps=1e-5,
    block_write_idx=-1,
    return_materialized=False,
    optimize_prefill=False,
):
    total = prefix_sum if addend is None else prefix_sum + addend
    entries = torch.cat([block_residual[:, :num_valid_blocks], total[:, None]], dim=1).float()
    scores = _normed(entries, norm_weight, norm_eps) @ proj_weight.float().flatten()
    mix = out = torch.einsum("te,ted->td", scores.softmax(1), entries)
    if block_write_idx >= 0:
        block_residual[:, block_write_idx] = total
    if output_norm_weight is not None:
        out = _normed(mix, output_norm_weight, output_norm_eps)
    return out.to(total.dtype), total, mix.to(total.dtype)


@define("_C_ascend.attn_res_fwd_with_expert_add")
def add_experts_and_mix(prefix_sum, shared, routed, *others):
    return mix_residuals(prefix_sum, shared + routed, *others)[:2]


@define("torch_npu.npu_swiglu")
def swiglu(x):
    gate, up = x.float().chunk(2, dim=-1)
    return (torch.nn.functional.silu(gate) * up).to(x.dtype)


@define("torch_npu.npu_dynamic_quant")
def quantize_tokens(x, dst_type=torch.int8):
    assert dst_type == torch.int8
    scales = x.float().abs().amax(-1).clamp_min(1e-30) / 127
    return (x / scales[..., None]).round().to(torch.int8), scales


@define("_C_ascend.npu_rms_norm_dynamic_quant")
def norm_and_quantize(x, gamma, epsilon):
    return quantize_tokens(_normed(x, gamma, epsilon))


@define("torch_npu.npu_dynamic_mx_quant")
def quantize_blocks(x, *, dst_type, scale_alg=0):
    """As the OCP's specification has it. The scales are [tokens, blocks / 2, 2]."""
    assert (dst_type, scale_alg) == (torch.float8_e4m3fn, 0)
    blocks = x.float().unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1).log2().floor() - 8).clamp(min=-127)
    elements = (blocks / 2 ** exponents[..., None].double()).clamp(-448, 448).flatten(-2)
    return elements.to(dst_type), (exponents + 127).byte().unflatten(-1, (-1, 2))


def quantize_as(kind, x):
    """For the operators that quantise what they move. `kind` is "int8", "mxfp8" or None."""
    if kind == "mxfp8":
        elements, scales = quantize_blocks(x, dst_type=torch.float8_e4m3fn)
        return elements, scales.flatten(1)
    return quantize_tokens(x) if kind else (x, None)


def _mx_matmul(x, x_scales, weight, weight_scales):
    """The weight is [K, N], and its scales are [K / 64, N, 2]."""
    x, weight = (
        elements.double() * powers(scales.flatten(1))
        for elements, scales in ((x, x_scales), (weight.T, weight_scales.transpose(0, 1)))
    )
    return x @ weight.T


@define("torch_npu.npu_quant_matmul")
def quantized_matmul(x, weight, scale, *, pertoken_scale, output_dtype, bias=None, **mx):
    if mx:
        assert mx["group_sizes"] == [1, 1, 32] and bias is None
        if weight.ndim == 3:  # Laid out for the grouped product, with one group.
            return _mx_matmul(x, pertoken_scale, weight[0], scale[0]).to(output_dtype)[None]
        return _mx_matmul(x, pertoken_scale, weight, scale).to(output_dtype)
    if weight.dtype == torch.int32:  # Eight of int4 each, in one group.
        weight, scale = w4a8.integers(weight[0]), scale.int().view(torch.float32)
    if output_dtype == torch.int32:
        assert pertoken_scale is None and bias is None
        return (x.double() @ weight.double()).int()
    out = (x.float() @ weight.float()) * scale.float() * pertoken_scale[..., None]
    return (out if bias is None else out + bias).to(output_dtype)


@define("torch_npu.npu_transpose_batchmatmul")
def batch_matmul(x, weight, *, perm_x1=(0, 1, 2), perm_x2=(0, 1, 2), perm_y):
    weight = weight.permute(perm_x2)
    return (x.permute(perm_x1).float() @ weight.float()).permute(perm_y).to(x.dtype).contiguous()


@define("torch_npu.npu_moe_gating_top_k")
def route(logits, *, k, bias, group_count, renorm, norm_type, routed_scaling_factor, eps, **unused):
    assert (group_count, norm_type) == (1, 1)
    scores = logits.float().sigmoid()
    experts = (scores + bias).topk(k).indices
    weights = scores.gather(1, experts)
    weights = weights / (weights.sum(1, keepdim=True) + eps) * routed_scaling_factor
    return weights.to(logits.dtype), experts.int(), None


@define("torch_npu.npu_moe_init_routing_v2")
def sort_by_expert(
    x, experts, *, active_expert_range, expert_tokens_num_type=0, quant_mode=-1, scale=None, **unused
):
    """`scale` has those of tokens that are already quantised."""
    quantize = {-1: None, 1: "int8", 3: "mxfp8"}[quant_mode]
    first, end = active_expert_range
    flat = experts.flatten().long()
    ours = (flat >= first) & (flat < end)
    order = flat.where(ours, end).argsort(stable=True)
    rows = order.argsort().where(ours, -1)
    counts = torch.bincount(flat[ours] - first, minlength=end - first)
    tokens, scales = quantize_as(quantize, x[order // experts.shape[1]])
    scales = scales if scale is None else scale[order // experts.shape[1]]
    return tokens, rows.int(), counts if expert_tokens_num_type else counts.cumsum(0), scales


@define("torch_npu.npu_grouped_matmul")
def grouped_matmul(*, x, weight, group_list, split_item, group_type, group_list_type=0, bias=None, **mx):
    assert (split_item, group_type) == (2, 0)
    if weight[0].dtype == torch.int32 and "scale" in mx:
        assert group_list_type == 1
        operands = x, mx["per_token_scale"], weight, mx["scale"], bias
        return [w4a8.grouped_product(*(each for (each,) in operands), group_list).to(mx["output_dtype"])]
    assert bias is None
    if mx.get("antiquant_scale"):
        weights, scales = weight[0].transpose(1, 2), mx["antiquant_scale"][0].transpose(1, 2)
        out = grouped_product(x[0], mx["per_token_scale"][0], weights, scales, group_list, group_list_type)
        return [out.to(mx["output_dtype"])]
    if mx:
        assert group_list.tolist() == [len(x[0])]
        return [
            _mx_matmul(x[0], mx["per_token_scale"][0], weight[0][0], mx["scale"][0][0]).to(mx["output_dtype"])
        ]
    if group_list_type == 0:  # Running sums.
        group_list = group_list.diff(prepend=group_list.new_zeros(1))
    (x,), (weights,), counts = x, weight, group_list.tolist()
    out = x.new_zeros(len(x), weights.shape[2])
    groups = x[: sum(counts)].float().split(counts)
    out[: sum(counts)] = torch.cat([rows @ w.float() for rows, w in zip(groups, weights, strict=True)])
    return [out]


@define("torch_npu.npu_moe_token_permute")
def sort_choices(tokens, indices, num_out_tokens=None):
    assert num_out_tokens in (None, indices.numel())
    order = indices.flatten().argsort(stable=True)
    return tokens[order // (indices.shape[1] if indices.ndim == 2 else 1)], order.argsort().int()


@define("torch_npu.npu_moe_token_unpermute")
def combine_experts(permuted_tokens, sorted_indices, probs=None, restore_shape=None):
    """`restore_shape` counts only in a mode that is not used."""
    probs = torch.ones(len(sorted_indices), 1) if probs is None else probs
    rows = permuted_tokens[sorted_indices.long()].unflatten(0, probs.shape).float()
    return (rows * probs[..., None]).sum(1).to(permuted_tokens.dtype)


@define("torch_npu.npu_top_k_top_p")
def top_k_top_p(logits, k, p):
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    return apply_top_k_top_p_pytorch(logits, k, p)
