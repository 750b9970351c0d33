"""What vllm-ascend runs for the routed experts in W4A8, on the arguments of `npu_expert_ffn`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_k3.ops.ascendc.weights import ACL_FRACTAL_NZ
from vllm_ascend_k3.ops.experts.int4 import as_matrix


def _weight(packed: Tensor) -> Tensor:
    """As int32 [E, K, N / 8], in FRACTAL_NZ."""
    import torch_npu

    matrices = (as_matrix(expert).T for expert in packed.cpu())
    pairs = torch.stack([x[:, 0::2] & 15 | x[:, 1::2] << 4 for x in matrices]).contiguous()
    cast: Tensor = torch_npu.npu_format_cast(pairs.to(packed.device), ACL_FRACTAL_NZ)
    return cast.view(torch.int32)


def _bits(scale: Tensor) -> Tensor:
    return (scale.cpu().view(torch.int32).long() & 0xFFFFFFFF).to(scale.device)


def expert_ffn(a: Any) -> Callable[[], object]:
    import torch_npu

    w13, w13_scale, w2, w2_scale = (
        _weight(a.w13),
        _bits(a.w13_scale),
        _weight(a.w2),
        _bits(a.w2_scale[:, None]),
    )
    groups = {"group_list": a.group_list, "group_list_type": 1}

    def run() -> object:
        h, h_scale = torch.ops._C_ascend.gmm1_situ_quant_weight_nz(
            x=a.x, weight=w13, weight_scale=w13_scale, weight_assist_matrix=a.w13_scale_bias, bias=None,
            x_scale=a.x_scale, smooth_scale=None, dequant_mode=0, dequant_dtype=0, quant_mode=0,
            tuning_config=None, beta=4.0, linear_beta=25.0, **groups,
        )  # fmt: skip
        return torch_npu.npu_grouped_matmul(
            x=[h], weight=[w2], scale=[w2_scale], bias=[a.w2_scale_bias], per_token_scale=[h_scale],
            split_item=2, group_type=0, output_dtype=torch.bfloat16, **groups,
        )  # fmt: skip

    return run
