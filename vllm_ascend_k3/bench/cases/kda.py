"""K3's shapes for the KDA operators. A rank holds 6 heads at TP16, 12 at TP8 and 96 alone."""

import random
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_k3 import ops
from vllm_ascend_k3.bench.cases import triton
from vllm_ascend_k3.bench.cases.work import Case, Tensors, Work, size_of
from vllm_ascend_k3.ops.kda.commit import RecordPools

HEAD_DIM = 128
CHUNK = 64
KDA_LAYERS = 69


def _gate(new: Tensors, heads: int) -> dict[str, Any]:
    return {
        "A_log": new(heads, dtype=torch.float32),
        "dt_bias": new(heads * HEAD_DIM, dtype=torch.float32),
        "use_gate_in_kernel": True,
        "safe_gate": True,
        "lower_bound": -5.0,
    }


def _kda(new: Tensors, names: str, sequences: int, tokens: int, heads: int) -> tuple[dict[str, Any], int]:
    """What both forms take, with the norms, the gate and the sigmoid fused; and the operations."""
    total = sequences * tokens
    arguments = {name: new(total, heads, HEAD_DIM) for name in names.split()} | _gate(new, heads)
    arguments |= {
        "beta": new(total, heads),
        "cu_seqlens": new.range(0, total + 1, tokens),
        "scale": HEAD_DIM**-0.5,
        "use_qk_l2norm_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
    }
    # Each element of the state is decayed, then takes part in S·k, the update and S·q.
    return arguments, 7 * total * heads * HEAD_DIM**2


def chunk_kda_fwd(heads: int, tokens: int, new: Tensors) -> Work:
    return prompts(heads, [tokens], new)


def chunk_kda_fwd_with_norm(heads: int, tokens: int, new: Tensors) -> Work:
    """The output gate is a part of the packed projection."""
    work, gate = chunk_kda_fwd(heads, tokens, new), new(tokens, 4, heads, HEAD_DIM)[:, 3]
    norm = {"output_gate": gate, "norm_weight": new(HEAD_DIM, dtype=torch.float32)}
    compulsory = work.compulsory_bytes + size_of(*norm.values())
    return Work(work.function, work.arguments | norm, compulsory, work.operations + 8 * gate.numel())


def chunk_kda_fwd_with_conv(heads: int, sequences: int, tokens: int, new: Tensors) -> Work:
    """As a layer calls it. q, k, v and the output gate are parts of the packed projection."""
    work, channels = prompts(heads, [tokens] * sequences, new), 3 * heads * HEAD_DIM
    q, k, v, gate = new(sequences * tokens, 4, heads, HEAD_DIM).unbind(1)
    more = {"output_gate": gate, "norm_weight": new(HEAD_DIM, dtype=torch.float32)}
    more |= {
        "conv_weight": new(4, channels, dtype=torch.float32),
        "conv_pool": new(sequences, 3, channels),
    }
    compulsory = work.compulsory_bytes + size_of(*more.values(), more["conv_pool"])
    arguments = work.arguments | more | {"q": q, "k": k, "v": v}
    return Work(work.function, arguments, compulsory, work.operations + (8 + 3 * 11) * gate.numel())


def prompts(heads: int, lengths: list[int], new: Tensors) -> Work:
    """Each sequence resumes from its state."""
    arguments, operations = _kda(new, "q k v g", 1, sum(lengths), heads)
    pool = new(len(lengths), heads, HEAD_DIM, HEAD_DIM, dtype=torch.float32)
    arguments |= {
        "cu_seqlens": torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=new.device),
        "chunk_size": CHUNK,
        "layout": "TND",
        "state_pool": pool,
        "state_indices": new.range(len(lengths)),
    }
    compulsory = size_of(*arguments.values()) + size_of(arguments["v"], pool)
    return Work(ops.npu_chunk_kda_fwd, arguments, compulsory, operations)


def _random_prompts(seed: int) -> tuple[str, int, list[int]]:
    """1 to 64 sequences, cut at random places from up to 16,384 tokens."""
    draw = random.Random(seed)
    heads, sequences = draw.choice((6, 12, 24, 48, 96)), draw.randint(1, 64)
    tokens = draw.randint(sequences, 16384)
    cuts = [0, *sorted(draw.sample(range(1, tokens), sequences - 1)), tokens]
    return f"b{sequences}_h{heads}_random{seed}", heads, [end - start for start, end in pairwise(cuts)]


# As many tokens as `t8192`, in the kinds of batch that a server sees.
_SERVED_BATCHES = [
    (name.format(heads), heads, lengths)
    for heads in (6, 12)
    for name, lengths in (
        ("b32_h{}_ragged", [6952] + [40] * 31),
        ("b8_h{}_t1024", [1024] * 8),
        ("b64_h{}_t128", [128] * 64),
    )
]
# Only a device times these, since the twin would take long.
_BATCHES = [
    ("h12_t512", 12, [512]),
    ("h24_t8192", 24, [8192]),
    ("h48_t8192", 48, [8192]),
    ("b7_h12_ragged", 12, [900, 44, 3000, 500, 2048, 200, 1500]),
    *map(_random_prompts, range(30)),
]


def recurrent_kda(sequences: int, heads: int, tokens: int, new: Tensors) -> Work:
    """Each sequence reads one state, and writes one for each token."""
    arguments, operations = _kda(new, "query key value gate", sequences, tokens, heads)
    pool = new(sequences * tokens, heads, HEAD_DIM, HEAD_DIM, dtype=torch.float32)
    arguments |= {"initial_state": pool, "ssm_state_indices": new.range(sequences * tokens)}
    compulsory = size_of(*arguments.values()) + size_of(arguments["value"], pool[:sequences])
    return Work(ops.npu_recurrent_kda, arguments, compulsory, operations)


def causal_conv1d(heads: int, lengths: list[int], new: Tensors) -> Work:
    channels = 3 * heads * HEAD_DIM
    x, pool = new(sum(lengths), channels), new(len(lengths), 3, channels)
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=new.device)
    arguments = {"x": x, "weight": new(4, channels, dtype=torch.float32), "conv_pool": pool}
    arguments |= {"cu_seqlens": offsets, "state_indices": new.range(len(lengths))}
    # Four taps, and the SiLU's three steps.
    return Work(ops.npu_causal_conv1d, arguments, size_of(*arguments.values(), x, pool), 11 * x.numel())


def kda_decode(sequences: int, heads: int, tokens: int, replay: bool, new: Tensors) -> Work:
    """Every token of the step before was accepted. In replay form, its records are folded in first."""
    total, channels = sequences * tokens, 3 * heads * HEAD_DIM
    slots = sequences if replay else total
    gate = _gate(new, heads)
    arguments = {
        "qkv": new(total, channels),
        "gate": new(total, heads, HEAD_DIM),
        "beta": new(total, heads),
        "output_gate": new(total, heads, HEAD_DIM),
        "conv_weight": new(4, channels, dtype=torch.float32),
        "norm_weight": new(HEAD_DIM, dtype=torch.float32),
        "A_log": gate["A_log"],
        "dt_bias": gate["dt_bias"],
        "state_pool": new(slots, heads, HEAD_DIM, HEAD_DIM, dtype=torch.float32),
        "cu_seqlens": new.range(0, total + 1, tokens),
        "state_indices": new.range(slots) if replay else new.range(slots).view(sequences, -1),
        "num_accepted_tokens": new.range(sequences) * 0 + tokens,
    }
    conv_pool = new(slots, tokens + 2, channels)
    again = [
        arguments["gate"],
        arguments["state_pool"][:sequences],
        conv_pool[:sequences],
        conv_pool[:sequences, :3],
    ]
    compulsory = size_of(*arguments.values(), *again)
    if replay:  # The records' form is our own choice, so their bytes do not count.
        arguments["record_pool"] = new(slots, heads, 3, tokens, HEAD_DIM, dtype=torch.float32)
    return Work(
        ops.npu_kda_decode, arguments | {"conv_pool": conv_pool}, compulsory, 7 * total * heads * HEAD_DIM**2
    )


def kda_sublayer(sequences: int, heads: int, tokens: int, int8: bool, new: Tensors) -> Work:
    """W4A8 checkpoints have q, k and v in int8, and the released one in bfloat16."""
    decode, channels = kda_decode(sequences, heads, tokens, False, new), heads * HEAD_DIM
    arguments = dict(decode.arguments)
    projected = [arguments.pop(name) for name in ("qkv", "gate", "beta", "output_gate")]

    def linear(outputs: int, inputs: int = triton.HIDDEN) -> Tensor:
        return new(outputs, inputs) * inputs**-0.5 if new.filled else new(outputs, inputs)

    weights = {"g_weight": linear(channels), "f_a_weight": linear(HEAD_DIM), "b_weight": linear(heads)}
    weights |= {"f_b_weight": linear(channels, HEAD_DIM), "o_weight": linear(triton.HIDDEN, channels)}
    x, qkv = new(sequences * tokens, triton.HIDDEN), linear(3 * channels)
    if int8:  # As `pack_nz` shapes it.
        qkv = (qkv * 2048).to(torch.int8) if new.filled else new(qkv.numel(), dtype=torch.int8)
        qkv = qkv.view(3 * channels // 32, -1, 16, 32)
        arguments["qkv_scales"] = new(3 * channels, dtype=torch.float32) / 2048
    weights["qkv_weight"] = qkv
    # The decode's tokens and its output are no longer moved.
    compulsory = (
        decode.compulsory_bytes - size_of(*projected, projected[1]) + size_of(x, x, *weights.values())
    )
    # The cube takes twice as many int8 in a cycle, so a multiply-add counts as many as the weight has bytes.
    operations = decode.operations + len(x) * size_of(*weights.values())
    return Work(ops.npu_kda_sublayer, arguments | weights | {"x": x}, compulsory, operations)


def kda_verify(sequences: int, heads: int, tokens: int, new: Tensors) -> Work:
    """Replay as a server calls it. The commit has folded the records in, so the state is only read."""
    work = kda_decode(sequences, heads, tokens, True, new)
    arguments = work.arguments | {"num_accepted_tokens": new.range(sequences) * 0}
    compulsory = work.compulsory_bytes - arguments["state_pool"].nbytes
    return Work(work.function, arguments, compulsory, work.operations * 4 // 7)


def kda_commit(sequences: int, heads: int, tokens: int, new: Tensors) -> Work:
    """The other half of replay in a server, for the layers of one of K3's three cache groups."""
    layers, rows = KDA_LAYERS // 3, new.range(sequences)
    convs = new(layers, sequences, tokens + 2, 3 * heads * HEAD_DIM)
    states = new(layers, sequences, heads, HEAD_DIM, HEAD_DIM, dtype=torch.float32)
    records = new(layers, sequences, heads, 3, tokens, HEAD_DIM, dtype=torch.float32)
    pools = RecordPools(list(convs), list(states), list(records), taps=4)
    arguments = {"slots": torch.stack([rows, rows], dim=1), "accepted": rows * 0 + tokens, "null_slot": -1}
    return Work(pools.commit, arguments, 2 * size_of(states, convs[:, :, :3]), 3 * tokens * states.numel())


def state_copy(requests: int, heads: int, new: Tensors, *, batch: int = 0) -> Work:
    """So many requests move on by a column. The rest of the `batch` stays, as all do in most steps."""
    slots, rows = 2 * max(requests, 1), new.range(batch or requests)
    convs = new(KDA_LAYERS, slots, 3, 3 * heads * HEAD_DIM)
    states = new(KDA_LAYERS, slots, heads, HEAD_DIM, HEAD_DIM, dtype=torch.float32)
    arguments = {
        "conv_pools": list(convs),
        "state_pools": list(states),
        "block_tables": [new.range(2 * len(rows)).view(-1, 2)] * KDA_LAYERS,
        "requests": rows,
        "source_columns": rows * 0,
        "target_columns": (rows < requests).int(),
        "accepted_drafts": rows * 0,
    }
    moved = size_of(convs[:, : 2 * requests], states[:, : 2 * requests])
    return Work(ops.npu_state_copy, arguments, moved + 4 * rows.nbytes, 0)


def kda_gate_cumsum(heads: int, tokens: int, new: Tensors) -> Work:
    g = new(1, tokens, heads, HEAD_DIM)
    arguments = {"g": g, "chunk_size": CHUNK, **_gate(new, heads)}
    # A bias, a rate, the sigmoid's three steps, the bound and the sum.
    return Work(
        ops.npu_kda_gate_cumsum, arguments, size_of(*arguments.values()) + 4 * g.numel(), 7 * g.numel()
    )


def kda_layout_swap12(heads: int, tokens: int, new: Tensors) -> Work:
    x = new(1, tokens, heads, HEAD_DIM)
    return Work(ops.npu_kda_layout_swap12, {"x": x}, 2 * x.nbytes, 0)


CASES = [
    *(Case("chunk_kda_fwd", f"h{h}_t8192", partial(chunk_kda_fwd, h, 8192)) for h in (6, 12, 96)),
    *(
        Case("chunk_kda_fwd", f"h{h}_t8192_norm", partial(chunk_kda_fwd_with_norm, h, 8192), has_peers=False)
        for h in (6, 12)
    ),
    *(
        Case("chunk_kda_fwd", name.format(h), partial(chunk_kda_fwd_with_conv, h, b, t), has_peers=False)
        for h in (6, 12)
        for name, b, t in (("h{}_t8192_conv", 1, 8192), ("b64_h{}_t128_conv", 64, 128))
    ),
    *(Case("chunk_kda_fwd", name, partial(prompts, h, lengths)) for name, h, lengths in _SERVED_BATCHES),
    *(Case("chunk_kda_fwd", name, partial(prompts, h, lengths), False) for name, h, lengths in _BATCHES),
    *(
        Case("recurrent_kda", f"b{b}_h{h}_t{t}", partial(recurrent_kda, b, h, t))
        for t in (1, 8)
        for h in (6, 12)
        for b in (1, 8, 32, 128)
    ),
    *(
        Case("kda_decode", f"b{b}_h{h}_t{t}", partial(kda_decode, b, h, t, False))
        for h in (6, 12)
        for t, batches in ((1, (1, 8, 32, 128)), (8, (4, 8, 16, 32)), (16, (32,)))
        for b in batches
    ),
    *(
        Case("kda_decode", f"b32_h{h}_t{t}_replay", partial(kda_decode, 32, h, t, True))
        for h in (6, 12)
        for t in (8, 16)
    ),
    *(
        Case("kda_decode", f"b{b}_h{h}_t8_{name}", partial(work, b, h, 8), has_peers=False)
        for h in (6, 12)
        for name, work, batches in (("verify", kda_verify, (4, 8, 16, 32)), ("commit", kda_commit, (8,)))
        for b in batches
    ),
    *(
        Case("kda_sublayer", f"b{b}_h{h}_t{t}{'_int8' * int8}", partial(kda_sublayer, b, h, t, int8))
        for int8, shapes in (
            (True, ((8, 6, 4), (4, 6, 8), (16, 6, 8), (32, 6, 8), (16, 6, 1))),
            (False, ((8, 6, 4), (1, 12, 1), (16, 12, 1))),
        )
        for b, h, t in shapes
    ),
    *(
        Case("causal_conv1d", name.format(h), partial(causal_conv1d, h, lengths))
        for h in (6, 12)
        for name, lengths in (
            ("h{}_t8192", [8192]),
            ("b32_h{}_ragged", [7200] + [32] * 31),
            ("b8_h{}_t1024", [1024] * 8),
            ("b64_h{}_t128", [128] * 64),
        )
    ),
    *(Case("state_copy", f"b{b}_h{h}", partial(state_copy, b, h)) for h in (6, 12) for b in (1, 8)),
    Case("state_copy", "b32_h6_idle", partial(state_copy, 0, 6, batch=32)),
    *(Case("kda_gate_cumsum", f"h{h}_t8192", partial(kda_gate_cumsum, h, 8192)) for h in (6, 12)),
    *(Case("kda_layout_swap12", f"h{h}_t8192", partial(kda_layout_swap12, h, 8192)) for h in (6, 12)),
]
