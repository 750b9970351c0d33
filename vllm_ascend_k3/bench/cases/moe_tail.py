"""K3's shapes for `npu_moe_tail`. Under sequence parallelism, a decode step has 1 to 32 rows on a rank."""

from functools import partial

import torch

from vllm_ascend_k3 import ops
from vllm_ascend_k3.bench.cases.triton import HIDDEN, LATENT
from vllm_ascend_k3.bench.cases.work import Case, Tensors, Work, size_of


def work(tokens: int, int8: bool, new: Tensors) -> Work:
    arguments = {"x": new(tokens, LATENT), "norm_weight": new(LATENT)}
    if int8:
        weight = (
            (25 * new(LATENT, HIDDEN)).to(torch.int8) if new.filled else new(LATENT, HIDDEN, dtype=torch.int8)
        )
        arguments |= {"weight": ops.pack_nz(weight), "weight_scale": new(HIDDEN, dtype=torch.float32)}
    else:
        arguments["weight"] = new(HIDDEN, LATENT).T
    compulsory = size_of(*arguments.values()) + 2 * tokens * HIDDEN
    # The cube takes twice as many int8 in a cycle.
    return Work(ops.npu_moe_tail, arguments, compulsory, tokens * size_of(arguments["weight"]))


# Int8 is the W4A8 checkpoint's, and bfloat16 the released one's.
CASES = [
    *(Case("moe_tail", f"t{t}_int8", partial(work, t, True)) for t in (8, 32, 512)),
    *(Case("moe_tail", f"t{t}", partial(work, t, False)) for t in (2, 32)),
]
