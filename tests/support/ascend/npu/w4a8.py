"""Definitions in torch of A3's products of int8 tokens with int4 weights.

A weight is int32 [groups, K, N / 8], with the first output in the lowest bits. A scale is the bits of a
float32 in an int64.
"""

import torch

from tests.support.ascend.npu.libraries import define
from tests.support.ops.situ_case import situ
from tests.support.reference_formats import unpack_w4a8


def integers(weight):
    """[K, N], from one group."""
    return unpack_w4a8(weight.view(torch.int8).T).T


def grouped_product(x, x_scale, weight, scale, scale_bias, counts):
    """The device takes 8 from each token's low four bits, and the bias makes up for that.

    It leaves the rows after the last group's as it finds them.
    """
    scale = scale.int().view(torch.float32).view(len(weight), -1)
    live = int(counts.sum())
    groups = zip((x[:live].double() - 8).split(counts.tolist()), weight, scale, scale_bias, strict=True)
    out = torch.zeros(len(x), scale.shape[1], dtype=torch.float64)
    out[:live] = (
        torch.cat([rows @ integers(w) * s + bias for rows, w, s, bias in groups]) * x_scale[:live, None]
    )
    return out


def _quantized(values):
    from tests.support.ascend.npu.operators import quantize_tokens

    return quantize_tokens(values)


@define("_C_ascend.gmm1_situ_quant", "_C_ascend.gmm1_situ_quant_weight_nz")
def product_and_situ(*, x, x_scale, weight, weight_scale, weight_assist_matrix, group_list, **options):
    assert (options["group_list_type"], options["dequant_mode"], options["quant_mode"]) == (1, 0, 0)
    gate_up = grouped_product(x, x_scale, weight, weight_scale, weight_assist_matrix, group_list)
    return _quantized(situ(gate_up, options["beta"], options["linear_beta"], True))


@define("_C_ascend.dequant_situ_quant")
def sums_to_situ(*, x, weight_scale, activation_scale, beta, linear_beta, activate_left, **others):
    assert others.pop("quant_mode") == "dynamic" and set(others.values()) == {None}
    return _quantized(
        situ(x.double() * weight_scale * activation_scale[:, None], beta, linear_beta, activate_left)
    )
