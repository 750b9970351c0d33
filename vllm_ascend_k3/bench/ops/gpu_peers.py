"""What others run on a CUDA GPU, behind the keywords of our operators. They serve the benchmarks' cases only:
sequence n has slot n, the gate is bounded, and every activation is fused.
"""

import functools
import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_k3.bench.ops import compiled_peers
from vllm_ascend_k3.bench.ops.measure import MOST_CALLS

_FUSED = ("use_gate_in_kernel", "use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel")
_FLA_KEYWORDS = ("A_log", "dt_bias", "lower_bound", "scale", "cu_seqlens", *_FUSED)


def installed() -> dict[str, dict[str, Callable[..., object]]]:
    """By peer and operator, a function. KDA's return the output and the final states.

    One that has no counterpart for a case raises NotImplementedError.
    """
    peers: dict[str, dict[str, Callable[..., object]]] = {}
    if _load("_flashkda_C"):
        peers["FlashKDA"] = {"chunk_kda_fwd": _flashkda}
    if _load("_flashmla_C"):
        peers["FlashMLA"] = {"mla_decode": _flashmla}
    if find_spec("fla"):
        # Or fla would hand its prefill to FlashKDA, where that is installed.
        os.environ["FLA_FLASH_KDA"] = "0"
        peers["fla"] = {
            "chunk_kda_fwd": _fla_chunk,
            "recurrent_kda": _fla_recurrent,
            "kda_decode": _fla_decode,
        }
    peers["state-copy"] = {"recurrent_kda": _copy_states, "kda_decode": _copy_states}
    peers["compiled"] = compiled_peers.functions()
    return peers


@functools.cache
def _load(name: str) -> bool:
    """vLLM's wheel for CUDA holds it, and it loads without vLLM."""
    spec = find_spec("vllm")
    for folder in (spec and spec.submodule_search_locations) or ():
        for library in Path(folder).glob(f"{name}.*so"):
            torch.ops.load_library(str(library))
            return True
    return False


def _flashkda(state_pool: Tensor, **given: Any) -> tuple[Tensor, Tensor]:
    q, k, v, g, beta = (given[name][None] for name in ("q", "k", "v", "g", "beta"))
    _, tokens, heads, width = q.shape
    size = torch.ops._flashkda_C.get_workspace_size(tokens, heads, len(state_pool))
    out, final = torch.empty_like(v), torch.empty_like(state_pool)
    torch.ops._flashkda_C.fwd(
        q, k, v, g, beta, given["scale"], out, q.new_empty(size, dtype=torch.uint8), given["A_log"],
        given["dt_bias"].view(heads, width), given["lower_bound"], given["cu_seqlens"], state_pool, final,
    )  # fmt: skip
    return out[0], final


@functools.lru_cache(MOST_CALLS)
def _flashmla_call(
    query: Tensor, query_rope: Tensor, kv_cache: Tensor, block_table: Tensor, seq_lens: Tensor, scale: float
) -> tuple[Any, ...]:
    """Its arguments, made once: whole queries and keys, pages of 64 tokens, and the plan of a first call."""
    queries = torch.cat([query, query_rope], -1).unflatten(0, (len(seq_lens), -1))
    halves, width = kv_cache.shape[1] // 64, queries.shape[-1]
    keys = kv_cache.as_strided((len(kv_cache) * halves, 64, 1, width), (64 * width, width, width, 1))
    table = torch.stack([block_table * halves + half for half in range(halves)], -1).flatten(1)
    arguments = queries, keys, query.shape[-1], seq_lens, table, scale, True
    return *arguments, *torch.ops._flashmla_C.dense_decode_fwd(*arguments, None, None, None)[2:], None


def _flashmla(**given: Any) -> Tensor:
    names = "query", "query_rope", "kv_cache", "block_table", "seq_lens", "scale"
    out, *_ = torch.ops._flashmla_C.dense_decode_fwd(*_flashmla_call(*(given[name] for name in names)))
    return out.flatten(0, 1)


@torch.no_grad()
def _fla_chunk(state_pool: Tensor, **given: Any) -> tuple[Tensor, Tensor]:
    from fla.ops.kda import chunk_kda

    out, final = chunk_kda(
        *(given[name][None] for name in ("q", "k", "v", "g", "beta")),
        initial_state=state_pool,
        output_final_state=True,
        state_v_first=True,
        safe_gate=True,
        **{name: given[name] for name in _FLA_KEYWORDS},
    )
    return out[0], final


def _fla_recurrent(initial_state: Tensor, ssm_state_indices: Tensor, **given: Any) -> tuple[Tensor, Tensor]:
    from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd

    out, final = fused_recurrent_kda_fwd(
        *(given[name][None] for name in ("query", "key", "value", "gate", "beta")),
        initial_state=initial_state,
        ssm_state_indices=ssm_state_indices.view(len(given["cu_seqlens"]) - 1, -1),
        state_v_first=True,
        out=given["value"].new_empty(1, *given["value"].shape),  # spares it a launch that zeroes the output
        **{name: given[name] for name in _FLA_KEYWORDS},
    )
    return out[0], final


@functools.lru_cache(MOST_CALLS)
def _fla_conv_operands(weight: Tensor, conv_pool: Tensor) -> list[tuple[Tensor, Tensor]]:
    """For q, k and v, in its own layouts and made once. Its conv state has a column for each tap."""
    parts = zip(weight.T.chunk(3), torch.nn.functional.pad(conv_pool.mT, (1, 0)).chunk(3, 1), strict=True)
    return [(taps.contiguous(), conv_state.contiguous()) for taps, conv_state in parts]


@functools.lru_cache(1)
def _retune_fla_conv(shape: torch.Size) -> None:
    """It would keep the tile that it chose for the first batch, however slow that is for a larger one."""
    from fla.modules.causal_conv1d.ops import causal_conv1d_update_kernel

    tuner = causal_conv1d_update_kernel.fn
    tuner.cache_results = False
    tuner.cache.clear()


@torch.no_grad()
def _fla_decode(qkv: Tensor, gate: Tensor, state_pool: Tensor, **given: Any) -> tuple[Tensor, Tensor]:
    """As in fla's own layer: a convolution each for q, k and v, the recurrence, and the gated norm."""
    from fla.modules.causal_conv1d import causal_conv1d_update
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    if given["conv_pool"].shape[1] >= len(given["conv_weight"]):
        raise NotImplementedError("fla's convolution takes no drafts")
    _retune_fla_conv(qkv.shape)
    operands = _fla_conv_operands(given["conv_weight"], given["conv_pool"])
    q, k, v = (
        causal_conv1d_update(x, conv_state, weight=taps, activation="silu")[0].view_as(gate)
        for x, (taps, conv_state) in zip(qkv.chunk(3, 1), operands, strict=True)
    )
    options = dict.fromkeys(_FUSED, True) | dict(lower_bound=-5.0, scale=q.shape[-1] ** -0.5)
    out, final = _fla_recurrent(
        state_pool, given["state_indices"], query=q, key=k, value=v, gate=gate, **given, **options
    )
    return rms_norm_gated(out, given["output_gate"], given["norm_weight"], None, "sigmoid", eps=1e-5), final


def _copy_states(**given: Any) -> tuple[None, Tensor]:
    """With one token in each sequence, this is the recurrence's traffic alone."""
    return None, given["state_pool" if "state_pool" in given else "initial_state"].clone()
