"""K3's shapes for the kernels of vllm-ascend that run in a step beside ours. `--peer` adds these cases."""

from dataclasses import replace
from functools import partial

from vllm_ascend_k3.bench.cases import triton
from vllm_ascend_k3.bench.cases.work import Case, Tensors, Work, size_of
from vllm_ascend_k3.bench.ops import ascend_peers

HEADS, HEAD_DIM, RANKS = 96, 128, 16


def _expert_add(blocks: int, tokens: int, new: Tensors) -> Work:
    work, routed = triton._attn_residual(blocks, tokens, new), new(tokens, triton.HIDDEN)
    return replace(
        work,
        function=ascend_peers.attn_residual,
        arguments=work.arguments | {"routed": routed},
        compulsory_bytes=work.compulsory_bytes + routed.nbytes,
    )


def _latent_norm(tokens: int, new: Tensors) -> Work:
    x, weight = new(tokens, triton.LATENT), new(triton.LATENT)
    arguments = {"x": x, "weight": weight, "epsilon": triton.EPSILON}
    compulsory = size_of(x, weight) + x.numel() + 4 * tokens
    return Work(ascend_peers.rms_norm_dynamic_quant, arguments, compulsory, 7 * x.numel())


def _packed_conv(sequences: int, tokens: int, new: Tensors) -> Work:
    """All heads of a rank's own sequences. Every token of the step before was accepted."""
    total, channels = sequences * tokens, 3 * HEADS * HEAD_DIM
    packed, weight = new(RANKS, total, (channels + HEADS) // RANKS), new(4, channels)
    pool, slots = new(sequences, tokens + 2, channels), new.range(sequences)
    arguments = {"packed": packed, "conv_pool": pool, "weight": weight, "slots": slots}
    arguments |= {"cu_seqlens": new.range(0, total + 1, tokens), "accepted": slots * 0 + tokens}
    compulsory = size_of(packed, packed, weight, pool, pool[:, :3])
    return Work(ascend_peers.packed_conv1d_update, arguments, compulsory, 11 * total * channels)


CASES = [
    *(Case("attn_residual", f"e{e}_t32", partial(triton._attn_residual, e, 32)) for e in (1, 4, 8)),
    *(Case("attn_residual_expert_add", f"e4_t{t}", partial(_expert_add, 4, t)) for t in (32, 8192)),
    Case("rms_norm", "h6_t32_gated", partial(triton._gated_norm, 6, 32)),
    *(Case("rms_norm_dynamic_quant", f"w3584_t{t}", partial(_latent_norm, t)) for t in (32, 8192)),
    Case("packed_conv1d_update", "b2_h96_t8", partial(_packed_conv, 2, 8)),
]
