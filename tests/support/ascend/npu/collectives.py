"""Definitions in torch of the device's operators that exchange tokens between ranks, over gloo.

They follow the API pages of Ascend's op-plugin, for equal batches on all ranks.
"""

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group

from tests.support.ascend.npu.libraries import define
from tests.support.ascend.npu.operators import quantize_as


def _gathered(x, group):
    parts = [torch.empty_like(x) for _ in range(group.size())]
    dist.all_gather(parts, x.contiguous(), group=group)
    return torch.cat(parts)


def _summed_share(x, group):
    dist.all_reduce(x, group=group)
    return x.chunk(group.size())[group.rank()]


@define("torch_npu.npu_moe_distribute_dispatch_v2")
def dispatch(*, x, expert_ids, group_ep, moe_expert_num, x_active_mask, expert_token_nums_type, **more):
    """The third result is only for `combine`. Here it is the row of each token's every choice, or -1."""
    assert (more["global_bs"], more["shared_expert_rank_num"]) == (0, 0)
    group = _resolve_process_group(group_ep)
    local, top_k = moe_expert_num // group.size(), expert_ids.shape[1]
    if x_active_mask is not None:
        assert x_active_mask.shape == (len(x),) and not (x_active_mask.int().diff() > 0).any()
        expert_ids = expert_ids.where(x_active_mask[:, None], -1)
    tokens, experts = _gathered(x, group), _gathered(expert_ids, group).flatten() - group.rank() * local
    ours = (experts >= 0) & (experts < local)
    order = experts.where(ours, local).argsort(stable=True)
    received = tokens[order[: len(tokens) * min(local, top_k)] // top_k]
    received[ours.sum() :] = torch.nan
    counts = torch.bincount(experts[ours], minlength=local)
    counts = counts if expert_token_nums_type else counts.cumsum(0)
    received, scales = quantize_as({0: None, 2: "int8", 4: "mxfp8"}[more["quant_mode"]], received)
    return received, scales, order.argsort().where(ours, -1).int(), counts, counts.int(), None, None


@define("torch_npu.npu_moe_distribute_combine_v2")
def combine(*, expand_x, assist_info_for_combine, expert_scales, group_ep, comm_quant_mode, **unused):
    assert comm_quant_mode == 0
    rows = assist_info_for_combine.long()
    choices = expand_x[rows].float().where(rows[:, None] >= 0, 0)
    choices = _summed_share(choices, _resolve_process_group(group_ep)).unflatten(0, expert_scales.shape)
    return (choices * expert_scales[..., None]).sum(1).to(expand_x.dtype)


@define("torch_npu.npu_quant_mm_reduce_scatter")
def matmul_and_reduce_scatter(x, weight, hcom, world_size, *, reduce_op, comm_mode):
    assert reduce_op == "sum" and len(x) % world_size == 0
    return _summed_share(x.float() @ weight.float(), _resolve_process_group(hcom)).to(x.dtype), None
