"""Small valid calls of every public operator, and other values for each of their arguments."""

import torch

from tests.support.ops import expert_case, prolog_case
from tests.support.ops.front_case import front_case, residual_case
from tests.support.ops.kda_case import Case, K, int32, offsets


def bf16(*shape):
    return torch.randn(shape).bfloat16()


# Each function returns its operator's calls, and the values to try. Flags, floats and tensors of floats are
# varied without being listed.


def _kda(names):
    """A call for each form of the gate."""
    cases = [Case.random(4, 1, form) for form in ("bounded", "softplus", "given")]
    calls = [dict(zip(names, case.inputs, strict=True), **case.options) for case in cases]
    for call, case in zip(calls[1:], cases[1:], strict=True):
        q, k, _, _, beta = case.activated()
        call |= {names[0]: q.bfloat16() / 2, names[1]: k.bfloat16() / 2, "beta": beta.float()}
        call |= dict(use_qk_l2norm_in_kernel=False, use_beta_sigmoid_in_kernel=False)
    values = dict(A_log=[cases[0].A_log], dt_bias=[cases[0].dt_bias], lower_bound=[-1.0])
    return calls, values | dict(cu_seqlens=[offsets([1, 3])], null_slot=[0], out=[bf16(4, 1, K)])


def _prefill_values():
    return dict(
        cu_seqlens=[offsets([1, 3])],
        state_indices=[int32([1, 0])],
        has_initial_state=[torch.tensor([False, True])],
        null_slot=[0],
        checkpoint_offsets=[int32([0, 2])],
        checkpoint_indices=[int32([3, 2])],
    )


def _prefill():
    return dict(
        cu_seqlens=offsets([2, 2]),
        state_indices=int32([0, 1]),
        checkpoint_offsets=int32([2, 2]),
        checkpoint_indices=int32([2, 3]),
    )


def npu_chunk_kda_fwd():
    (bounded, softplus, given), values = _kda(("q", "k", "v", "g", "beta"))
    pool, states = torch.randn(4, 1, K, K), torch.randn(2, 1, K, K)
    norm = dict(output_gate=bf16(4, 1, K), norm_weight=torch.randn(K))
    conv = dict(conv_weight=torch.randn(4, 3 * K), conv_pool=bf16(4, 3, 3 * K))
    common = dict(scale=0.1, chunk_size=64, layout="TND", cu_seqlens=[0, 2, 4])
    calls = [
        common | bounded | _prefill() | dict(state_pool=pool),
        common | softplus | dict(initial_state=states, output_final_state=True, state_v_first=True),
        common | given | norm,
        common | bounded | _prefill() | dict(state_pool=pool.clone()) | conv,
    ]
    return calls, values | _prefill_values() | dict(
        chunk_size=[128],
        layout=["NTD"],
        initial_state=[states],
        state_pool=[pool],
        chunk_indices=[[1, 0, 0, 0], int32([1, 0, 0, 0])],
        safe_gate=[True],
        state_v_first=[False],
        epsilon=[0.5],
    )


def npu_recurrent_kda():
    calls, values = _kda(("query", "key", "value", "gate", "beta"))
    common = dict(
        initial_state=torch.randn(4, 1, K, K), cu_seqlens=offsets([2, 2]), ssm_state_indices=int32(range(4))
    )
    values |= dict(ssm_state_indices=[int32([3, 2, 1, 0])], num_accepted_tokens=[int32([2, 1])])
    return [common | call for call in calls], values


def npu_kda_gate_cumsum():
    raw = dict(use_gate_in_kernel=True, A_log=torch.randn(2), dt_bias=torch.randn(2, K))
    given = dict(g=bf16(1, 40, 2, K), chunk_size=32)
    values = dict(chunk_size=[64], cu_seqlens=[[0, 7, 40]], layout=["BNSD"], out=[torch.randn(1, 40, 2, K)])
    values |= dict(A_log=[raw["A_log"]], dt_bias=[raw["dt_bias"]])
    return [given, given | raw, given | raw | dict(safe_gate=True)], values


def npu_kda_layout_swap12():
    return [dict(x=bf16(2, 3, 16))], dict(dependency=[bf16(3, 2, 16)], out=[bf16(3, 2, 16)])


def npu_causal_conv1d():
    call = dict(x=bf16(4, 64), weight=torch.randn(4, 64), conv_pool=bf16(4, 3, 64))
    return [call | _prefill()], _prefill_values() | dict(out=[bf16(4, 64)])


def npu_kda_sublayer():
    (call, _), values = npu_kda_decode()
    call = {name: x for name, x in call.items() if name not in ("qkv", "gate", "beta", "output_gate")}
    shapes = dict(qkv=(3 * K, 32), g=(K, 32), f_a=(K, 32), f_b=(K, K), b=(1, 32), o=(32, K))
    call |= {f"{name}_weight": bf16(*shape) / 8 for name, shape in shapes.items()} | dict(x=bf16(3, 32))
    integers = torch.randint(-127, 128, (2, 32, 3 * K), dtype=torch.int8)
    int8 = dict(qkv_weight=integers[0], qkv_scales=torch.rand(3 * K) / 500, lower_bound=None)
    return [call, call | int8], values | dict(qkv_weight=[integers[1]])


def npu_kda_decode():
    call = dict(
        qkv=bf16(3, 3 * K),
        gate=bf16(3, 1, K),
        beta=bf16(3, 1),
        output_gate=bf16(3, 1, K),
        conv_weight=torch.randn(4, 3 * K),
        norm_weight=torch.randn(K),
        A_log=torch.randn(1),
        dt_bias=torch.randn(K),
        conv_pool=bf16(4, 4, 3 * K),
        state_pool=torch.randn(4, 1, K, K),
        cu_seqlens=offsets([1, 2]),
        state_indices=int32([[0, 1], [2, 3]]),
    )
    records = torch.rand(4, 1, 3, 2, K)
    replay = dict(state_indices=int32([0, 2]), record_pool=records, num_accepted_tokens=int32([1, 1]))
    return [call, call | replay | dict(lower_bound=None)], dict(
        cu_seqlens=[offsets([2, 1])],
        state_indices=[int32([[2, 3], [0, 1]])],
        num_accepted_tokens=[int32([2, 1])],
        record_pool=[records],
        lower_bound=[-1.0],
        epsilon=[0.5],
        null_slot=[0],
        out=[bf16(3, 1, K)],
    )


def npu_state_copy():
    table = int32([[0, 1, 2], [3, 4, 5]])
    call = dict(
        conv_pools=[bf16(6, 4, 64)],
        state_pools=[torch.randn(6, 1, 16, 16)],
        block_tables=[table],
        requests=int32([0, 1]),
        source_columns=int32([0, 0]),
        target_columns=int32([2, 0]),
        accepted_drafts=int32([1, 1]),
    )
    return [call], dict(
        conv_pools=[[bf16(6, 4, 64)]],
        state_pools=[[torch.randn(6, 1, 16, 16)]],
        block_tables=[[table.flip(1)]],
        requests=[int32([1])],
        source_columns=[int32([1, 1])],
        target_columns=[int32([1, 1])],
        accepted_drafts=[int32([0, 0])],
        null_slot=[0],
    )


def npu_mla_prolog_v3():
    widths, scales = (32, 32, 48, 1, 16, 16), torch.ones(1)
    calls = [prolog_case.inputs(2, widths, mode=mode, rope=mode != 1) for mode in range(3)]
    for call in calls:
        call["kv_cache"].zero_(), call["kr_cache"].zero_()
    values = {name: [x] for name, x in calls[2].items() if name.startswith(("dequant", "rope"))}
    values |= {name: [calls[2][name].flip(0)] for name in ("token_x", *prolog_case.PACKED)}
    values |= {f"{name}_mode": [1] for name in ("kv_cache_quant", "query_quant", "ckvkr_repo")}
    values |= {name: [scales] for name in ("quant_scale_ckv", "quant_scale_ckr", "k_nope_clip_alpha")}
    return calls, values | dict(
        cache_index=[int32([0, 1])],
        smooth_scales_cq=[torch.rand(32)],
        actual_seq_len=[int32([2])],
        rmsnorm_epsilon_cq=[0.5],
        rmsnorm_epsilon_ckv=[0.5],
        cache_mode=["PA_NZ"],
        weight_quant_mode=[0, 1, 2],
        quant_scale_repo_mode=[1],
        tile_size=[64],
    )


def npu_mla_decode():
    call = dict(
        query=bf16(1, 2, 32),
        query_rope=bf16(1, 2, 16),
        kv_cache=bf16(2, 16, 1, 32),
        kr_cache=bf16(2, 16, 1, 16),
        block_table=int32([[0, 1]]),
        seq_lens=int32([20]),
        scale=0.2,
    )
    return [call], dict(
        block_table=[int32([[1, 0]])],
        seq_lens=[int32([19])],
        cu_seqlens_q=[int32([0, 0])],
        max_seqlen_q=[2],
        cu_seqlens_k=[int32([0, 20])],
    )


def npu_dequant_situ_quant():
    sums = torch.randint(-9, 9, (4, 64), dtype=torch.int32)
    factors = dict(weight_scale=torch.rand(2, 64), activation_scale=torch.rand(4), bias=torch.randn(2, 64))
    calls = [dict(x=bf16(4, 64)), dict(x=sums, group_index=int32([2, 2]), **factors)]
    return calls, {name: [x] for name, x in factors.items()} | dict(
        x=[sums.flip(0)],
        group_index=[int32([1, 2])],
        quant_scale=[torch.ones(32)],
        quant_offset=[torch.ones(32)],
        quant_mode=["static"],
    )


def npu_situ_mx_quant():
    return [dict(x=4 * bf16(2, 128))], dict(linear_beta=[2.0], dst_type=[35])


def npu_expert_ffn():
    call, other = (expert_case.Case.random(counts).arguments() for counts in ([2, 1], [1, 2]))
    values = {name: [other[name]] for name in ("x", "group_list", "w13", "w2")}
    return [call], values | dict(linear_beta=[2.0], out=[bf16(3, 128)])


def npu_situ_and_mul():
    return [dict(x=4 * bf16(2, 64))], {}


def npu_rms_norm():
    plain = dict(x=bf16(2, 32), weight=None, epsilon=0.5)
    tensors = dict(weight=bf16(32), gate=bf16(2, 32), residual=bf16(2, 32))
    values = {name: [x] for name, x in tensors.items()} | dict(
        activation=["silu", "swish"], out=[bf16(2, 32)]
    )
    return [plain, plain | tensors | dict(prenorm=True)], values


def npu_attn_residual():
    plain = dict(
        running_sum=bf16(2, 32),
        bank=bf16(2, 3, 32),
        blocks=2,
        norm_weight=None,
        proj_weight=bf16(32) / 8,
        epsilon=0.5,
    )
    tensors = dict(norm_weight=bf16(32), delta=bf16(2, 32), out_weight=bf16(32))
    values = {name: [x] for name, x in tensors.items()} | dict(blocks=[1], write_index=[2], out_epsilon=[0.5])
    return [plain, plain | tensors], values


def npu_attn_res_fwd():
    full = residual_case(2, addends=2, norm_eps=0.5, output_norm_eps=0.5)
    full["block_residual"].nan_to_num_()
    return [full], dict(num_valid_blocks=[1], block_write_idx=[2], output_norm_eps=[2.0])


def npu_moe_route():
    return [dict(logits=torch.randn(3, 8), bias=None, top_k=2)], dict(bias=[torch.randn(8)], top_k=[3])


def npu_moe_front():
    sizes = dict(experts=8, latent=32, top_k=2, blocks=1, epsilon=0.5, out_epsilon=0.5)
    plain, int8 = front_case(2, **sizes), front_case(2, "int8 rows", **sizes)
    for call in (plain, int8):
        call["bank"].nan_to_num_()
        call["bias"] = torch.full((8,), 100.0)
    return [plain, int8], dict(blocks=[0], top_k=[3], down_weight=[-int8["down_weight"]])


def npu_moe_group():
    experts = int32([[0, 2], [3, 1]])
    return [dict(experts=experts, count=4)], dict(experts=[experts.flip(0)], count=[3], first=[1])


def npu_moe_combine():
    rows, norm_weight = int32([[0, 2], [3, 1]]), bf16(32)
    call = dict(y=bf16(4, 32), rows=rows, weights=torch.rand(2, 2))
    calls = [call | dict(norm_weight=norm_weight), call]
    return calls, dict(rows=[rows.flip(0)], norm_weight=[norm_weight], epsilon=[0.5])


def npu_moe_tail():
    integers = torch.randint(-128, 128, (32, 64), dtype=torch.int8)
    call = dict(x=bf16(2, 32), norm_weight=bf16(32), epsilon=0.5)
    calls = [call | dict(weight=bf16(32, 64)), call | dict(weight=integers, weight_scale=torch.rand(64))]
    return calls, {}
