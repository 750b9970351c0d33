"""CANN's MegaMoE for the mocked A3, with unquantised experts, by the way that vllm-ascend calls it.

It is one operator for the exchange of tokens, the experts and the weighted sum.
"""

from importlib import import_module
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.support.ascend.npu.libraries import define

calls = []  # The number of tokens in each call of this rank.


@define("cann_ops_transformer.ops.mc2.common.comm_context.comm_context_op_builder.load")
def load():
    pass


@define("cann_ops_transformer.ops.get_symm_buffer_for_mega_moe")
def buffer(group, num_experts, num_max_tokens_per_rank, num_topk, **unused):
    return SimpleNamespace(group=group, experts=num_experts, tokens=num_max_tokens_per_rank)


def mega_moe(x, ids, weights, w1, w2, buffer, *, x_active_mask, activation, activation_params, **more):
    assert activation == "situglu" and all(value is None for value in more.values())
    group, beta, linear_beta = buffer.group, activation_params["beta"], activation_params["linear_beta"]
    assert len(x) <= buffer.tokens and len(w1) * group.size() == buffer.experts
    calls.append(len(x))
    if x_active_mask is not None:
        ids = ids.where(x_active_mask.bool()[:, None], -1)
    dist.all_gather_object(parts := [None] * group.size(), (x.clone(), ids, weights.clone()), group=group)
    tokens, ids, weights = map(torch.cat, zip(*parts, strict=True))

    out, counts = torch.zeros_like(tokens, dtype=torch.float32), []
    for expert, (first, second) in enumerate(zip(w1, w2, strict=True), group.rank() * len(w1)):
        rows, choices = (ids == expert).nonzero(as_tuple=True)
        gate, up = (tokens[rows].float() @ first.float()).chunk(2, -1)
        hidden = beta * (gate / beta).tanh() * gate.sigmoid() * linear_beta * (up / linear_beta).tanh()
        out.index_add_(0, rows, hidden.to(x.dtype).float() @ second.float() * weights[rows, choices, None])
        counts.append(len(rows))
    dist.all_reduce(out, group=group)
    own = out.split([len(part[0]) for part in parts])[group.rank()]
    return own.to(x.dtype), torch.tensor(counts, dtype=torch.int32)


def allow():
    """Lets the demo model take MegaMoE. Only the device's kernel depends on the widths."""
    from vllm_ascend.ascend_config import AscendConfig

    # Not through `define`, since vllm-ascend reads its signature.
    import_module("cann_ops_transformer.ops").mega_moe = mega_moe
    AscendConfig._is_megamoe_supported_by_config = staticmethod(lambda config: True)
