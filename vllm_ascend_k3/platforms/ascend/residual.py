"""Our attention residual, under the signatures of vllm-ascend's two operators."""

from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm_ascend.utils import enable_custom_op

from vllm_ascend_k3.layers.attn_residual import attn_res
from vllm_ascend_k3.platforms.ascend import backends, patches, rules


def attn_res_fwd(
    prefix_sum: Tensor,
    addend: Tensor | None,
    block_residual: Tensor,
    proj_weight: Tensor,
    norm_weight: Tensor,
    norm_eps: float,
    num_valid_blocks: int,
    output_norm_weight: Tensor | None = None,
    output_norm_eps: float = 1e-5,
    block_write_idx: int = -1,
    return_materialized: bool = False,
    optimize_prefill: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the running sum, and the mix before its norm, which is only read where there is none."""
    if return_materialized and output_norm_weight is not None:
        raise NotImplementedError("The attention residual gives its mix or that mix's norm, and not both")
    out = attn_res(
        prefix_sum, addend, block_residual, norm_weight, proj_weight[0], output_norm_weight, num_valid_blocks,
        block_write_idx, norm_eps, output_norm_eps,
    )  # fmt: skip
    return out, prefix_sum, out


def attn_res_fwd_with_expert_add(
    prefix_sum: Tensor, shared: Tensor, routed: Tensor, *others: Any
) -> tuple[Tensor, Tensor]:
    return attn_res_fwd(prefix_sum, shared + routed, *others)[:2]


def install(model: Any, config: VllmConfig) -> rules.Outcome:
    """Puts ours in if it applies, and says so."""
    device, spec = next(model.parameters()).device.type, {"width": model.config.hidden_size}
    if reason := backends.fallback_reason(config, device, {"attn_residual": spec}, breaks_graphs=False):
        return rules.stock(reason)
    enable_custom_op()
    for function in (attn_res_fwd, attn_res_fwd_with_expert_add):
        patches.replace_operator(function.__name__, function)
    return rules.OURS
