"""K3's shapes for the operators that have no AscendC kernel."""

from functools import partial
from itertools import accumulate
from typing import Any

import torch

from vllm_ascend_k3 import ops
from vllm_ascend_k3.bench.cases.work import Case, Tensors, Work, size_of

HIDDEN, LATENT, EXPERTS, TOP_K = 7168, 3584, 896, 16
EPSILON = 1e-5


def _gated_norm(heads: int, tokens: int, new: Tensors) -> Work:
    """The gate is a part of the layer's packed projection."""
    x, gate = new(tokens, heads, 128), new(tokens, 4, heads, 128)[:, 3]
    arguments = {"x": x, "weight": new(128, dtype=torch.float32), "epsilon": EPSILON, "gate": gate}
    return Work(ops.npu_rms_norm, arguments, size_of(*arguments.values(), x), 8 * x.numel())


def _add_norm(tokens: int, new: Tensors) -> Work:
    x, residual = new(tokens, HIDDEN), new(tokens, HIDDEN)
    arguments = {"x": x, "weight": new(HIDDEN), "epsilon": EPSILON, "residual": residual, "prenorm": True}
    return Work(ops.npu_rms_norm, arguments, size_of(*arguments.values(), x, x), 5 * x.numel())


def _attn_residual(blocks: int, tokens: int, new: Tensors) -> Work:
    total, bank = new(tokens, HIDDEN), new(tokens, 8, HIDDEN)
    arguments: dict[str, Any] = {"running_sum": total, "delta": new(tokens, HIDDEN), "epsilon": EPSILON}
    arguments |= {"norm_weight": new(HIDDEN), "proj_weight": new(HIDDEN), "out_weight": new(HIDDEN)}
    compulsory = size_of(*arguments.values(), total, total, bank[:, :blocks])
    arguments |= {"bank": bank, "blocks": blocks}
    return Work(ops.npu_attn_residual, arguments, compulsory, (6 * blocks + 11) * total.numel())


def _situ(width: int, tokens: int, new: Tensors) -> Work:
    x = new(tokens, 2 * width)
    return Work(ops.npu_situ_and_mul, {"x": x}, 3 * x.nbytes // 2, 9 * tokens * width)


def _route(tokens: int, new: Tensors) -> Work:
    logits, bias = new(tokens, EXPERTS, dtype=torch.float32), new(EXPERTS, dtype=torch.float32)
    arguments = {"logits": logits, "bias": bias, "top_k": TOP_K}
    return Work(ops.npu_moe_route, arguments, size_of(logits, bias) + 8 * tokens * TOP_K, 5 * logits.numel())


def _group(tokens: int, new: Tensors) -> Work:
    experts = torch.rand(tokens, EXPERTS, device=new.device).topk(TOP_K).indices.int()
    return Work(
        ops.npu_moe_group, {"experts": experts, "count": EXPERTS}, 3 * experts.nbytes + 4 * EXPERTS, 0
    )


def _combine(tokens: int, new: Tensors) -> Work:
    y, rows = new(tokens * TOP_K, LATENT), torch.randperm(tokens * TOP_K, device=new.device).int()
    arguments = {"y": y, "rows": rows.view(tokens, TOP_K), "norm_weight": new(LATENT)}
    arguments["weights"] = new(tokens, TOP_K, dtype=torch.float32)
    return Work(ops.npu_moe_combine, arguments, size_of(*arguments.values(), y[:tokens]), 2 * y.numel())


def _mla_decode(lengths: list[int], heads: int, new: Tensors, *, queries: int = 1) -> Work:
    """The pages lie in no order. The plan is made once a step, so it is given."""
    page, counts = 128, [length // 128 for length in lengths]
    kv, kr = new(sum(counts), page, 1, 576).split([512, 64], dim=-1)
    pages = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
    query, query_rope = new(len(lengths) * queries, heads, 512), new(len(lengths) * queries, heads, 64)
    arguments = {
        "query": query,
        "query_rope": query_rope,
        "kv_cache": kv,
        "kr_cache": kr,
        "block_table": torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True).to(new.device),
        "seq_lens": torch.tensor(lengths, dtype=torch.int32, device=new.device),
        "scale": 192**-0.5,
        "cu_seqlens_k": torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=new.device),
    }
    if queries > 1:
        arguments |= {"cu_seqlens_q": new.range(0, len(query) + 1, queries), "max_seqlen_q": queries}
    compulsory = size_of(query, query, query_rope, kv, kr)
    return Work(ops.npu_mla_decode, arguments, compulsory, 2 * sum(lengths) * queries * heads * (576 + 512))


_CONTEXTS = {"even": [2048] * 32, "uneven": [131072] + [2048] * 31, "long": [16384] * 32}
_WORKS = {
    "rms_norm": {
        **{f"h{h}_t8192_gated": partial(_gated_norm, h, 8192) for h in (12, 96)},
        "w7168_t8192_add": partial(_add_norm, 8192),
    },
    "attn_residual": {f"e{e}_t8192": partial(_attn_residual, e, 8192) for e in (1, 4, 8)},
    # The shared MLP is 768 wide at TP8.
    "situ_and_mul": {f"w{w}_t{t}": partial(_situ, w, t) for w, t in ((768, 16), (3072, 8192), (6144, 8192))},
    "moe_route": {f"t{t}": partial(_route, t) for t in (1, 32, 8192)},
    "moe_group": {f"t{t}": partial(_group, t) for t in (1, 32, 8192)},
    "moe_combine": {f"t{t}": partial(_combine, t) for t in (32, 8192)},
    "mla_decode": {
        f"b32_h{h}{f'_t{t}' * (t > 1)}_{name}": partial(_mla_decode, lengths, h, queries=t)
        for h, t in ((12, 1), (12, 4), (12, 8), (6, 8))
        for name, lengths in _CONTEXTS.items()
    },
}
CASES = [Case(op, name, work) for op, works in _WORKS.items() for name, work in works.items()]
