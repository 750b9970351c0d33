"""K3's shapes for SiTU with a quantised result."""

from functools import partial
from typing import Any

import torch

from vllm_ascend_k3 import ops
from vllm_ascend_k3.bench.cases.work import Case, Tensors, Work, size_of

SITU = {"beta": 4.0, "linear_beta": 25.0, "activate_left": True}
# For each result: SiTU's three functions and six products, then its size, the maximum and the scaling.
SITU_OPERATIONS = 12


def dequant_situ_quant(width: int, tokens: int, groups: int, new: Tensors) -> Work:
    """With `groups`, x is a matmul's int32 sums."""
    x = new(tokens, 2 * width, dtype=torch.float32 if groups else torch.bfloat16)
    arguments: dict[str, Any] = {"x": x, **SITU}
    if groups:
        arguments |= {
            "x": x.int() if new.filled else x.view(torch.int32),
            "weight_scale": new(groups, 2 * width, dtype=torch.float32),
            "activation_scale": new(tokens, dtype=torch.float32),
            "group_index": torch.full((groups,), tokens // groups, device=new.device),
        }
    compulsory = size_of(*arguments.values()) + tokens * (width + 4)
    operations = (SITU_OPERATIONS + (4 if groups else 0)) * tokens * width
    return Work(ops.npu_dequant_situ_quant, arguments, compulsory, operations)


def situ_mx_quant(width: int, tokens: int, new: Tensors) -> Work:
    x = new(tokens, 2 * width)
    compulsory = x.nbytes + tokens * (width + width // 32)
    return Work(ops.npu_situ_mx_quant, {"x": x, **SITU}, compulsory, SITU_OPERATIONS * tokens * width)


CASES = [
    # An expert is 3072 wide, and the shared MLP 384 at TP16.
    *(
        Case("dequant_situ_quant", f"w3072_t{t}", partial(dequant_situ_quant, 3072, t, 0))
        for t in (128, 8192)
    ),
    Case("dequant_situ_quant", "w3072_t8192_g16", partial(dequant_situ_quant, 3072, 8192, 16)),
    *(
        Case("dequant_situ_quant", f"w384_t{t}_g1", partial(dequant_situ_quant, 384, t, 1))
        for t in (128, 8192)
    ),
    *(Case("situ_mx_quant", f"w3072_t{t}", partial(situ_mx_quant, 3072, t)) for t in (128, 8192)),
]
