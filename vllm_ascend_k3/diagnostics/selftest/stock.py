"""What vllm-ascend runs for the work of one of our operators, on that operator's arguments.

Weights are converted before the clock starts. Its prefill's copies of the state are left out, in its favour.
"""

import importlib
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.functional import linear, pad

from vllm_ascend_k3 import ops
from vllm_ascend_k3.diagnostics.selftest import stock_experts
from vllm_ascend_k3.ops.ascendc.weights import ACL_FRACTAL_NZ
from vllm_ascend_k3.ops.mla.fractal_nz import as_matrix

Run = Callable[[], Any]
LOWER_BOUND = -5.0


def load() -> None:
    """What a worker of vllm-ascend's does before it takes a device.

    CANN reads its search path once, at the first use of a device. vllm-ascend and fla_npu each add their
    operators to it only when they are loaded, and CANN finds no kernel of a package that comes later.
    """
    torch.get_device_module("npu").config.allow_internal_format = True  # For the prolog's NZ weights.
    importlib.import_module("vllm_ascend.utils").bootstrap_custom_op_env()
    importlib.import_module("fla_npu.ops.ascendc")


def prepare(operator: str, arguments: Mapping[str, Any]) -> Run | None:
    """After `load`. None if vllm-ascend has no operator of its own for this work."""
    if operator not in OPERATORS or "record_pool" in arguments:  # Its replay needs its runner.
        return None
    importlib.import_module("vllm_ascend.utils").enable_custom_op()
    importlib.import_module("vllm_ascend.ops.triton.triton_utils").init_device_properties_triton()
    return OPERATORS[operator](SimpleNamespace(**arguments))


def _in_nz(weight: torch.Tensor) -> Any:
    """In torch_npu's hidden FRACTAL_NZ, whether or not `pack_nz` has packed it."""
    import torch_npu

    return torch_npu.npu_format_cast(as_matrix(weight).contiguous(), ACL_FRACTAL_NZ)


def _chunk_kda_fwd(a: Any) -> Run:
    from vllm_ascend.ops.kda import KDA_CHUNK_SIZE, run_chunk_kda
    from vllm_ascend.ops.triton.kda.kda import rms_norm_gated

    tokens = len(a.q)  # Of one sequence.
    chunks = [index for chunk in range(-(-tokens // KDA_CHUNK_SIZE)) for index in (0, chunk)]
    convolve = None
    if hasattr(a, "conv_weight"):
        packed = torch.stack([a.q, a.k, a.v], 1).flatten(1)
        convolve = _causal_conv1d(SimpleNamespace(**vars(a), x=packed, weight=a.conv_weight))

    def run() -> object:
        qkv = convolve().view(tokens, 3, *a.q.shape[1:]).unbind(1) if convolve else (a.q, a.k, a.v)
        inputs = [x[None] for x in (*qkv, a.g)]
        o, state = run_chunk_kda(
            *inputs, a.beta[None].float().sigmoid(), a.state_pool, [0, tokens], chunks, a.A_log, a.dt_bias,
            lower_bound=LOWER_BOUND,
        )  # fmt: skip
        if hasattr(a, "output_gate"):
            o = rms_norm_gated(o, a.output_gate, a.norm_weight, None, "sigmoid", eps=1e-5)
        return o, state

    return run


def _recurrent_kda(a: Any) -> Run:
    from vllm_ascend.ops.kda import run_recurrent_kda

    inputs = [x[None] for x in (a.query, a.key, a.value, a.gate)]
    return lambda: run_recurrent_kda(
        *inputs, a.beta[None].float().sigmoid(), a.initial_state, a.cu_seqlens, a.ssm_state_indices, a.A_log,
        a.dt_bias, lower_bound=LOWER_BOUND,
    )  # fmt: skip


def _causal_conv1d(a: Any) -> Run:
    from fla_npu.ops.ascendc import causal_conv1d_fn

    return partial(
        causal_conv1d_fn, a.x, a.weight.to(a.x.dtype), None, conv_states=a.conv_pool,
        query_start_loc=a.cu_seqlens, cache_indices=a.state_indices, has_initial_state=a.state_indices >= 0,
        activation="silu", pad_slot_id=-1, null_block_id=len(a.conv_pool),
    )  # fmt: skip


def _kda_decode(a: Any) -> Run:
    from fla_npu.ops.ascendc import causal_conv1d_update
    from vllm_ascend.ops.kda import run_recurrent_kda
    from vllm_ascend.ops.triton.kda.kda import rms_norm_gated

    steps, weight = a.state_indices.shape[1], a.conv_weight.to(a.qkv.dtype)
    first_slots = a.state_indices[:, 0].contiguous()
    slots, accepted = (a.state_indices, a.num_accepted_tokens) if steps > 1 else (first_slots, None)

    def run() -> object:
        qkv = causal_conv1d_update(
            a.qkv, a.conv_pool, weight, bias=None, activation="silu", conv_state_indices=first_slots,
            num_accepted_tokens=accepted, query_start_loc=a.cu_seqlens, max_query_len=steps,
            null_block_id=len(a.conv_pool), out=torch.empty_like(a.qkv),
        )  # fmt: skip
        out = run_recurrent_kda(
            *qkv.view(1, -1, 3, *a.gate.shape[1:]).unbind(2), a.gate[None], a.beta[None].float().sigmoid(),
            a.state_pool, a.cu_seqlens, slots, a.A_log, a.dt_bias, lower_bound=LOWER_BOUND,
            num_accepted_tokens=accepted,
        )  # fmt: skip
        return rms_norm_gated(out, a.output_gate, a.norm_weight, None, "sigmoid", eps=1e-5)

    return run


def _kda_sublayer(a: Any) -> Run:
    """Its projections around our decode, which is what runs without that layer."""
    import torch_npu

    decode, heads = dict(vars(a)), len(a.b_weight)
    names = "x", "qkv_weight", "g_weight", "f_a_weight", "f_b_weight", "b_weight", "o_weight"
    x, qkv, g, f_a, f_b, b, o = (decode.pop(name) for name in names)
    scales = decode.pop("qkv_scales", None)
    plain = [g, f_a, b] if scales is not None else [g, f_a, b, qkv]
    packed, widths = torch.cat(plain), [len(weight) for weight in plain]
    if scales is not None:
        qkv = _in_nz(qkv)

    def run() -> object:
        output_gate, low_rank, beta, *rest = linear(x, packed).split(widths, dim=1)
        if scales is not None:
            integers, steps = torch_npu.npu_dynamic_quant(x)
            rest = [
                torch_npu.npu_quant_matmul(integers, qkv, scales, pertoken_scale=steps, output_dtype=x.dtype)
            ]
        gate, output_gate = (each.unflatten(1, (heads, -1)) for each in (linear(low_rank, f_b), output_gate))
        return linear(ops.npu_kda_decode(rest[0], gate, beta, output_gate, **decode).flatten(1), o)

    return run


def _rms_norm(a: Any) -> Run:
    from vllm_ascend.ops.triton.kda.kda import rms_norm_gated

    x = a.x[None]
    return partial(
        rms_norm_gated, x, a.gate, a.weight, None, "sigmoid", eps=a.epsilon, out=torch.empty_like(x)
    )


def _state_copy(a: Any) -> Run:
    """Its copy before a step, which finds the pools through tables of their addresses and sizes."""
    from vllm_ascend.ops.triton.mamba.precopy import precopy_mamba_align_fused_kernel

    int32, int64 = (
        partial(torch.tensor, dtype=x, device=a.requests.device) for x in (torch.int32, torch.int64)
    )
    pools = [pool for pair in zip(a.conv_pools, a.state_pools, strict=True) for pool in pair]
    return partial(
        precopy_mamba_align_fused_kernel[len(a.requests), len(pools), 1],
        mamba_state_idx_ptr=a.target_columns,
        src_col_ptr=a.source_columns,
        token_bias_ptr=a.accepted_drafts,
        block_table_ptrs_ptr=int64([table.data_ptr() for table in a.block_tables]),
        block_table_stride_req=a.block_tables[0].stride(0),
        state_base_addrs_ptr=int64([x.data_ptr() for x in pools]),
        state_block_strides_ptr=int64([x.stride(0) * x.itemsize for x in pools]),
        state_elem_sizes_ptr=int32([x.itemsize for x in pools]),
        state_inner_sizes_ptr=int64([x.stride(1) if x.dim() == 3 else x[0].numel() for x in pools]),
        state_conv_widths_ptr=int32([x.shape[1] if x.dim() == 3 else 0 for x in pools]),
        state_group_indices_ptr=int32([index // 2 for index in range(len(pools))]),
        state_dim_row_count_ptr=int32([0] * len(pools)),
        state_dim_row_stride_ptr=int64([0] * len(pools)),
        idx_mapping_ptr=a.requests,
        num_reqs=len(a.requests),
        COPY_BLOCK_SIZE=1024,
        CONV_STATE_DIM_FIRST=False,
    )


def _mla_prolog_v3(a: Any) -> Run:
    """CANN's operator takes a power of two of heads, and always rotates."""
    import torch_npu

    heads, rope_dim = len(a.weight_uk), a.kr_cache.shape[-1]
    extra = (1 << (heads - 1).bit_length()) - heads
    columns = (0, extra * (a.weight_uk.shape[1] + rope_dim))
    arguments = vars(a) | {"weight_uk": pad(a.weight_uk, (0, 0, 0, 0, 0, extra))}
    for name in ("weight_dq", "weight_dkv_kr", "weight_uq_qr"):
        matrix = as_matrix(arguments[name])
        matrix = pad(matrix, columns) if name == "weight_uq_qr" else matrix
        arguments[name] = _in_nz(matrix)
    if a.dequant_scale_w_uq_qr is not None:
        arguments["dequant_scale_w_uq_qr"] = pad(a.dequant_scale_w_uq_qr, columns)
    sin = a.kr_cache.new_zeros(len(a.token_x), rope_dim)
    return partial(torch_npu.npu_mla_prolog_v3, **arguments | {"rope_sin": sin, "rope_cos": sin + 1})


def _attn_residual(a: Any) -> Callable[[], Any]:
    return partial(
        torch.ops._C_ascend.attn_res_fwd, a.running_sum, a.delta, a.bank, a.proj_weight[None], a.norm_weight,
        a.epsilon, a.blocks, a.out_weight, a.epsilon,
    )  # fmt: skip


def _attn_res_fwd(a: Any) -> Run:
    return partial(
        torch.ops._C_ascend.attn_res_fwd_with_expert_add, a.prefix_sum, a.addend, a.second_addend,
        a.block_residual, a.proj_weight, a.norm_weight, a.norm_eps, a.num_valid_blocks, a.output_norm_weight,
        a.norm_eps, -1,
    )  # fmt: skip


def _moe_route(a: Any) -> Run:
    import torch_npu

    return partial(
        torch_npu.npu_moe_gating_top_k, a.logits, k=a.top_k, k_group=1, group_count=1, group_select_mode=1,
        renorm=1, norm_type=1, out_flag=False, routed_scaling_factor=1.0, eps=1e-20, bias=a.bias,
    )  # fmt: skip


def _moe_front(a: Any) -> Run:
    import torch_npu

    is_int8 = a.down_weight.dtype == torch.int8
    if is_int8:
        down = _in_nz(a.down_weight)
        scales = a.down_scales.to(a.running_sum.dtype)
    mix = _attn_residual(SimpleNamespace(**vars(a), epsilon=1e-5))

    def run() -> object:
        hidden, total, _ = mix()
        logits = torch.mm(hidden, a.gate_weight.T, out_dtype=torch.float32)
        if is_int8:
            x, steps = torch_npu.npu_dynamic_quant(hidden)
            latent = torch_npu.npu_quant_matmul(
                x, down, scales, pertoken_scale=steps, output_dtype=hidden.dtype
            )
        else:
            latent = hidden @ a.down_weight
        choice = _moe_route(SimpleNamespace(logits=logits, top_k=a.top_k, bias=a.bias))()
        return total, hidden, latent, logits, choice

    return run


def _moe_tail(a: Any) -> Run:
    import torch_npu
    from vllm_ascend.device.hardware_profile import HardwareCapability, get_current_hardware_profile

    if a.weight.dtype != torch.int8:
        return lambda: torch_npu.npu_rms_norm(a.x, a.norm_weight, 1e-5)[0] @ a.weight
    up = _in_nz(a.weight)
    scales = a.weight_scale.to(a.x.dtype)
    fuses = get_current_hardware_profile().supports(HardwareCapability.RMS_NORM_DYNAMIC_QUANT)

    def run() -> object:
        if fuses:
            x, steps = torch.ops._C_ascend.npu_rms_norm_dynamic_quant(a.x, a.norm_weight, epsilon=1e-5)
        else:
            x, steps = torch_npu.npu_dynamic_quant(torch_npu.npu_rms_norm(a.x, a.norm_weight, 1e-5)[0])
        return torch_npu.npu_quant_matmul(x, up, scales, pertoken_scale=steps, output_dtype=a.x.dtype)

    return run


def _mla_decode(a: Any) -> Run:
    """CANN's operator takes a power of two of heads, two dense caches, and the lengths on the host."""
    import torch_npu

    heads, page = 1 << (a.query.shape[1] - 1).bit_length(), a.kv_cache.shape[1]
    query, query_rope = (pad(x, (0, 0, 0, heads - x.shape[1]))[:, :, None] for x in (a.query, a.query_rope))
    kv, kr = (x.contiguous().view(len(x), 1, page, -1) for x in (a.kv_cache, a.kr_cache))
    return partial(
        torch_npu.npu_fused_infer_attention_score_v2, query, kv, kv, query_rope=query_rope, key_rope=kr,
        num_query_heads=heads, num_key_value_heads=1, input_layout="BNSD_NBSD", sparse_mode=0,
        softmax_scale=a.scale, block_table=a.block_table, block_size=page, actual_seq_qlen=None,
        actual_seq_kvlen=a.seq_lens.tolist(),
    )  # fmt: skip


def _situ_and_mul(a: Any) -> Run:
    from vllm.model_executor.layers.activation import SituAndMul

    bounds: Any = SimpleNamespace(beta=4.0, linear_beta=25.0)
    return partial(SituAndMul.forward_native, bounds, a.x)


def _situ_mx_quant(a: Any) -> Run:
    from cann_ops_nn import situ_mx_quant

    return partial(situ_mx_quant, **vars(a), dst_type=36)


OPERATORS: dict[str, Callable[[Any], Run]] = {
    "chunk_kda_fwd": _chunk_kda_fwd,
    "recurrent_kda": _recurrent_kda,
    "causal_conv1d": _causal_conv1d,
    "kda_decode": _kda_decode,
    "kda_sublayer": _kda_sublayer,
    "rms_norm": _rms_norm,
    "state_copy": _state_copy,
    "mla_prolog_v3": _mla_prolog_v3,
    "attn_res_fwd": _attn_res_fwd,
    "attn_residual": _attn_residual,
    "expert_ffn": stock_experts.expert_ffn,
    "moe_route": _moe_route,
    "moe_front": _moe_front,
    "moe_tail": _moe_tail,
    "mla_decode": _mla_decode,
    "dequant_situ_quant": lambda a: partial(torch.ops._C_ascend.dequant_situ_quant, **vars(a)),
    "situ_and_mul": _situ_and_mul,
    "situ_mx_quant": _situ_mx_quant,
}
