"""Our attention residual, under the signatures of vllm-ascend's two operators."""

from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv
from vllm_ascend.utils import enable_custom_op

from vllm_ascend_k3 import ops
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
    out, total = ops.npu_attn_res_fwd(
        prefix_sum, addend, block_residual, proj_weight, norm_weight, norm_eps, num_valid_blocks,
        output_norm_weight, output_norm_eps, block_write_idx,
    )  # fmt: skip
    return out, total, out


def attn_res_fwd_with_expert_add(
    prefix_sum: Tensor, shared: Tensor, routed: Tensor, *others: Any
) -> tuple[Tensor, Tensor]:
    return ops.npu_attn_res_fwd(prefix_sum, shared, *others, second_addend=routed)


def bank_entries(model: Any) -> int:
    """Of this stage of the pipeline."""
    return int(cdiv(model.model.end_layer, model.config.attn_res_block_size))


def install(model: Any, config: VllmConfig) -> rules.Outcome:
    """Puts ours in if it applies, and says so."""
    device = next(model.parameters()).device.type
    spec = {
        "dtype": config.model_config.dtype,
        "width": model.config.hidden_size,
        "bank_entries": bank_entries(model),
    }
    if reason := backends.fallback_reason(config, device, {"attn_res_fwd": spec}, breaks_graphs=False):
        return rules.stock(reason)
    enable_custom_op()
    for function in (attn_res_fwd, attn_res_fwd_with_expert_add):
        patches.replace_operator(function.__name__, function)
    return rules.OURS
