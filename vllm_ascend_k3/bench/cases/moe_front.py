"""K3's shapes for `npu_attn_res_fwd` and `npu_moe_front`.

Under sequence parallelism, a rank has 1 to 32 rows in a decode step, and 512 or 1,024 of a prompt's 8,192.
"""

from functools import partial

import torch

from vllm_ascend_k3 import ops
from vllm_ascend_k3.bench.cases.triton import HIDDEN, LATENT
from vllm_ascend_k3.bench.cases.work import Case, Tensors, Work, size_of

EXPERTS, TOP_K, BANK_ENTRIES = 896, 16, 8


def _attn_res_fwd(tokens: int, blocks: int, addends: int, new: Tensors) -> Work:
    rows = {name: new(tokens, HIDDEN) for name in ("prefix_sum", "addend", "second_addend")[: 1 + addends]}
    weights = {"proj_weight": new(1, HIDDEN), "norm_weight": new(HIDDEN), "output_norm_weight": new(HIDDEN)}
    x, bank = rows["prefix_sum"], new(tokens, BANK_ENTRIES, HIDDEN)
    compulsory = size_of(*rows.values(), *weights.values(), bank[:, :blocks], x, x)
    arguments = rows | weights | {"block_residual": bank, "num_valid_blocks": blocks, "norm_eps": 1e-5}
    return Work(ops.npu_attn_res_fwd, arguments, compulsory, (6 * blocks + 10 + addends) * x.numel())


def _moe_front(tokens: int, blocks: int, int8: bool, new: Tensors) -> Work:
    rows = {name: new(tokens, HIDDEN) for name in ("running_sum", "delta")}
    weights = {name: new(HIDDEN) for name in ("norm_weight", "proj_weight", "out_weight")}
    # With biases so far apart, rounding cannot change the choice of experts.
    weights |= {"gate_weight": new(EXPERTS, HIDDEN), "bias": 2.0 * new.range(EXPERTS)}
    if new.filled:
        weights["gate_weight"] /= 128
    if int8:
        packed = torch.empty(LATENT // 32, HIDDEN // 16, 16, 32, dtype=torch.int8, device=new.device)
        weights["down_weight"] = packed.random_(-127, 128) if new.filled else packed
        weights["down_scales"] = new(LATENT, dtype=torch.float32)
    else:
        weights["down_weight"] = new(LATENT, HIDDEN).T
    bank = new(tokens, BANK_ENTRIES, HIDDEN)
    # The logits are not counted, since only the experts and their weights are needed.
    results = tokens * (2 * (2 * HIDDEN + LATENT) + 8 * TOP_K)
    compulsory = size_of(*rows.values(), *weights.values(), bank[:, :blocks]) + results
    arguments = rows | weights | {"bank": bank, "blocks": blocks, "top_k": TOP_K}
    # The cube takes twice as many int8 in a cycle.
    operations = tokens * HIDDEN * (2 * EXPERTS + (1 if int8 else 2) * LATENT)
    return Work(ops.npu_moe_front, arguments, compulsory, operations)


# The average layer mixes four or five of the bank's entries. Int8 is the W4A8 checkpoint's, and bfloat16 the
# released one's.
CASES = [
    *(Case("attn_res_fwd", f"e4_t{t}", partial(_attn_res_fwd, t, 4, 2)) for t in (8, 2, 32, 512, 1024)),
    *(Case("attn_res_fwd", f"e{e}_t{t}", partial(_attn_res_fwd, t, e, 2)) for e in (1, 8) for t in (8, 512)),
    *(Case("moe_front", f"t{t}_int8", partial(_moe_front, t, 4, True)) for t in (8, 1, 32, 128)),
    Case("moe_front", "t32_e8_int8", partial(_moe_front, 32, 8, True)),
    *(Case("moe_front", f"t{t}", partial(_moe_front, t, 4, False)) for t in (2, 32, 128)),
    Case("moe_front", "t32_e8", partial(_moe_front, 32, 8, False)),
]
