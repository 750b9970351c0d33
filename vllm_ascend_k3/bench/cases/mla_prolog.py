"""K3's shapes for `npu_mla_prolog_v3`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_k3 import ops
from vllm_ascend_k3.bench.cases.work import Case, Tensors, Work, size_of


def work(tokens: int, heads: int, int8: bool, new: Tensors) -> Work:
    """Without RoPE, as in K3. An int8 operation counts as half of one in 16 bits."""
    hidden, q_rank, kv_rank, nope_dim, rope_dim, page = 7168, 1536, 512, 128, 64, 128
    dtype = torch.int8 if int8 else torch.bfloat16

    def operand(*shape: int) -> Tensor:
        return new(*shape).to(dtype) if new.filled else new(*shape, dtype=dtype)

    arguments: dict[str, Any] = {
        "token_x": operand(tokens, hidden),
        "weight_uk": new(heads, nope_dim, kv_rank),
        "rmsnorm_gamma_cq": new(q_rank),
        "rmsnorm_gamma_ckv": new(kv_rank),
        "cache_index": new.range(tokens).long(),
        "dequant_scale_x": new(tokens, 1, dtype=torch.float32) if int8 else None,
    }
    for name, depth, width in (
        ("dq", hidden, q_rank),
        ("dkv_kr", hidden, kv_rank + rope_dim),
        ("uq_qr", q_rank, heads * (nope_dim + rope_dim)),
    ):
        arguments[f"weight_{name}"] = ops.pack_nz(operand(depth, width))
        arguments[f"dequant_scale_w_{name}"] = new(1, width, dtype=torch.float32) if int8 else None
    # A multiply-add on a weight of two bytes counts two.
    operations = tokens * size_of(*(x for name, x in arguments.items() if name.startswith("weight")))
    compulsory = size_of(*arguments.values()) + 2 * tokens * (heads + 1) * (kv_rank + rope_dim)
    arguments |= {
        "rope_sin": None,
        "rope_cos": None,
        "kv_cache": new(tokens // page + 1, page, 1, kv_rank),
        "kr_cache": new(tokens // page + 1, page, 1, rope_dim),
        "weight_quant_mode": 2 if int8 else 0,
    }
    return Work(ops.npu_mla_prolog_v3, arguments, compulsory, operations)


CASES = [
    Case("mla_prolog_v3", f"t{t}_h{h}{'_int8' * int8}", partial(work, t, h, int8))
    for int8 in (False, True)
    for t, h in ((1, 6), (32, 6), (32, 12), (32, 96), (128, 6), (128, 12), (256, 6), (8192, 6))
]
