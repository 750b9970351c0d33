"""Definitions in torch of A5's products of MXFP8 tokens with MXFP4 experts."""

import torch

from tests.support.ascend.npu.libraries import define
from tests.support.reference_formats import powers, unpack_mxfp4


def grouped_product(x, x_scales, weights, scales, group_list, group_list_type):
    """The weights are [experts, N, K / 2], and their scales [experts, N, K / 64, 2]."""
    counts = group_list if group_list_type else group_list.diff(prepend=group_list.new_zeros(1))
    rows = (x.double() * powers(x_scales.view(torch.uint8).flatten(1)))[: counts.sum()]
    out = torch.zeros(len(x), weights.shape[1], dtype=torch.float64)
    experts = zip(
        rows.split(counts.tolist()), weights.view(torch.uint8), scales.view(torch.uint8), strict=True
    )
    out[: len(rows)] = torch.cat([each @ unpack_mxfp4(w, scale.flatten(1)).T for each, w, scale in experts])
    return out


@define("_C_ascend.grouped_matmul_situ_quant_weight_nz")
def product_and_situ(
    *, x, weight, weight_scale, x_scale, group_list, group_list_type, beta, linear_beta, **modes
):
    from tests.support.ascend.npu.operators import quantize_blocks

    assert (modes["dequant_mode"], modes["quant_mode"], modes["bias"]) == (1, 1, None) and linear_beta
    gate, up = grouped_product(x, x_scale, weight, weight_scale, group_list, group_list_type).chunk(2, dim=-1)
    values = beta * (gate / beta).tanh() * gate.sigmoid() * linear_beta * (up / linear_beta).tanh()
    return quantize_blocks(values, dst_type=torch.float8_e4m3fn)
