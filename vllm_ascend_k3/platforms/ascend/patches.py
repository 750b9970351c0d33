"""The places where the plugin leans on vllm-ascend's private parts, each with its reason.

`tests/ascend/test_patches.py` fails when one of them moves. vllm-ascend has no hook for a layer's core, and
the public methods around these hold its projections, streams and collectives, which should stay as they are.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm_ascend.attention.mla_v1 import AscendMLAImpl
from vllm_ascend.models.kimi_k3 import recoverssm_metadata
from vllm_ascend.models.kimi_k3.kimi_k3 import AscendKimiK3DeltaAttention
from vllm_ascend.models.kimi_k3.model_state import AscendKimiModelState
from vllm_ascend.ops.fused_moe.router.fused_topk_router import AscendFusedTopKRouter
from vllm_ascend.ops.tilelang import HAS_TILELANG

from vllm_ascend_k3.patching import patched


def swap_class(layer: Any, subclass: type) -> None:
    """Turns a built layer into our subclass of it.

    vllm-ascend's constructors name their layers directly, and a layer cannot be built twice under one name.
    """
    if not issubclass(subclass, type(layer)):
        raise TypeError(f"{subclass.__name__} does not extend {type(layer).__name__}")
    layer.__class__ = subclass


def extend(layer: Any, subclass: type) -> None:
    """The same for a layer that may already be another of our subclasses, which it then stays."""
    if not issubclass(subclass, type(layer)):
        subclass = type(subclass.__name__, (subclass, type(layer)), {"__module__": subclass.__module__})
    swap_class(layer, subclass)


def replace_operator(name: str, function: Callable[..., object]) -> None:
    """Puts `function` in place of one of vllm-ascend's C++ operators, for this whole process.

    Its K3 calls the attention residual by name in five places, amid its sequence and pipeline parallelism.
    """
    getattr(torch.ops._C_ascend, name)  # Raises if it has gone.
    setattr(torch.ops._C_ascend, name, function)


def replacing_residual(proj_weight: Tensor, function: Callable[..., object]) -> AbstractContextManager[None]:
    """Within a `with` block, `function` computes the attention residual that has this weight.

    A decoder layer calls that operator by name, in the middle of its method. It runs on one thread, since
    vllm-ascend turns micro-batches off.
    """
    others = torch.ops._C_ascend.attn_res_fwd

    def choose(*arguments: Any, **options: Any) -> object:
        return (function if arguments[3] is proj_weight else others)(*arguments, **options)

    return patched(torch.ops._C_ascend, attn_res_fwd=choose)


def replace_commit(context: type) -> None:
    """Has `context` fold accepted drafts into the states under replay, for this whole process.

    The metadata builder names that class directly. A subclass of the builder would make K3.1 wait for the
    device at each step, since vllm-ascend spares it that by the builder's exact type.
    """
    recoverssm_metadata.KDARecoverSSMCommitContext = context


def replace_routing(
    router: AscendFusedTopKRouter, route: Callable[[Tensor], tuple[Tensor, Tensor] | None]
) -> None:
    """Has `route` turn logits into weights and experts, beneath what records or overrides that choice.

    Where it gives None, the router chooses as it did before. The router keeps its class, since only that very
    class gets a stream beside the latent projection.
    """
    before = router._compute_native_routing

    def compute(
        hidden_states: Tensor,
        router_logits: Tensor,
        indices_type: torch.dtype | None,
        *,
        input_ids: Tensor | None = None,
        input_ids_are_local: bool = False,
    ) -> tuple[Tensor, Tensor]:
        if (choice := route(router_logits)) is None:
            ids = {"input_ids": input_ids, "input_ids_are_local": input_ids_are_local}
            choice = before(hidden_states, router_logits, indices_type, **ids)
        weights, experts = choice
        return weights.to(router_logits.dtype), experts.to(indices_type or torch.int32)

    router._compute_native_routing = compute


class WholeKdaCore(AscendKimiK3DeltaAttention):
    """Hands all that lies between the projections to `attend`.

    Where q, k and v are quantised, `project_gates` and `split_gates` give the others, on a second stream.
    """

    # The runner would compile kernels that copy each prefill's state out of the pool and back.
    _requires_kda_state_copy = False

    def attend(self, qkv: Tensor, gate: Tensor, beta: Tensor, output_gate: Tensor, out: Tensor) -> None:
        raise NotImplementedError

    def project_gates(self, hidden: Tensor) -> Tensor:
        projected: Tensor = super()._project_bfg(hidden)
        return projected

    def split_gates(self, projected: Tensor) -> tuple[Tensor, ...]:
        return tuple(projected.split(self._fused_bfg_output_sizes, dim=-1))

    @eager_break_during_capture
    def _forward(
        self,
        mixed_qkv: Tensor,
        g1: Tensor,
        g2: Tensor,
        beta: Tensor,
        core_attn_out: Tensor,
        *,
        beta_is_preprocessed: bool = False,
    ) -> None:
        self.attend(mixed_qkv, g1[0], beta[0], g2, core_attn_out[0])

    def _project_bfg(self, hidden_states: Tensor) -> Tensor:
        return self.project_gates(hidden_states)

    def _postprocess_bfg(self, fused_bfg: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Our kernels take the raw beta and strided gates, so nothing is cast or copied."""
        beta, gate, output_gate = self.split_gates(fused_bfg)
        heads = (self.local_num_heads, self.head_dim)
        return beta[None], gate.unflatten(-1, heads)[None], output_gate.unflatten(-1, heads)


class ChunkKdaOnly(AscendKimiK3DeltaAttention):
    """Hands the prefills' recurrence to `prefill`, and keeps vllm-ascend's convolution, decode and norm."""

    # No copies are needed, but the runner also finds the layers for its TileLang kernels by this mark.
    _requires_kda_state_copy = HAS_TILELANG

    def prefill(
        self, tokens: tuple[Tensor, ...], cu_seqlens: list[int], slots: Tensor, has_initial_state: Tensor
    ) -> Tensor:
        raise NotImplementedError

    def _run_prefill(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        raw_gate: Tensor,
        beta: Tensor,
        recurrent_state: Tensor,
        state_indices: Tensor,
        has_initial_state: Tensor,
        prebuilt_metadata: Any,
    ) -> Tensor:
        cu_seqlens = list(prebuilt_metadata.cu_seqlens_host)
        return self.prefill((q, k, v, raw_gate, beta), cu_seqlens, state_indices, has_initial_state)


class OpenMlaImpl(AscendMLAImpl):
    """Hands a step's way to attention to `preprocess`, and each call of CANN's prolog to `absorb`."""

    def preprocess(self, name: str, hidden: Tensor, cache: Any, batch: Any) -> tuple[Any, Any, Tensor | None]:
        raise NotImplementedError

    def absorb(self, hidden: Tensor, angles: Any, cache: Any, slots: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def project_down(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The query's latent, the key and the output gate, if that shares their matmul."""
        query, key, gate = self._split_fused_qkv_lora(self.fused_qkv_a_proj(hidden)[0])
        return query, key, gate

    def needs_every_new_key(self, batch: Any) -> bool:
        """With context parallelism a rank caches only its share of the keys, but drafts see each other."""
        return bool(self._decode_requires_current_kv(batch))

    def _mla_preprocess(
        self, layer_name: str, hidden_states: Tensor, kv_cache: Any, attn_metadata: Any
    ) -> tuple[Any, Any, Tensor | None]:
        return self.preprocess(layer_name, hidden_states, kv_cache, attn_metadata)

    # The other three serve drafts on a strided cache, for prompts too.

    def _run_prolog_v3(
        self,
        hidden_states: Tensor,
        cos: Tensor,
        sin: Tensor,
        kv_cache: Any,
        slots: Tensor,
        *,
        quantize_query: bool,
        quantize_kv: bool | None = None,
    ) -> tuple[Tensor, Tensor, None]:
        return *self.absorb(hidden_states, (sin, cos), kv_cache, slots), None

    def _unpack_prolog_decode_q(
        self, q_nope: Tensor, q_rope: Tensor, num_tokens: int
    ) -> tuple[Tensor, Tensor]:
        """CANN's prolog has its heads padded to a power of two. Ours does not."""
        return q_nope, q_rope

    def _prepare_prolog_v3_weights_after_loading(self) -> None:
        """Spares the copy of the weights that CANN's prolog would need."""


class OpenMlaDecode(AscendMLAImpl):
    """Hands the decode tokens' absorbed attention to `attend`."""

    def attend(self, query: Tensor, query_rope: Tensor, cache: tuple[Tensor, Tensor], batch: Any) -> Tensor:
        raise NotImplementedError

    def _forward_decode(self, decode_preprocess_res: Any, block_size: int, attn_metadata: Any) -> Tensor:
        given = decode_preprocess_res
        query, query_rope = (x.view(len(x), self.num_heads, -1) for x in (given.ql_nope, given.q_pe))
        latents = self.attend(query, query_rope, (given.k_nope, given.k_pe), attn_metadata)
        return self._v_up_proj_batch_major(latents)


class OpenModelState(AscendKimiModelState):
    """Hands the two copies of prefix caching to methods. vllm-ascend still says when, as after a KV load."""

    def copy_before_step(
        self, count: int, new: Tensor, old: Tensor, drafts: Tensor, requests: Tensor
    ) -> None:
        raise NotImplementedError

    def copy_after_step(
        self, count: int, accepted: Tensor, columns: Tensor, computed: Tensor, requests: Tensor
    ) -> None:
        raise NotImplementedError

    def _ensure_align_ctx(self, kv_cache_config: Any, mamba_group_ids: list[int], block_tables: Any) -> Any:
        context = super()._ensure_align_ctx(kv_cache_config, mamba_group_ids, block_tables)
        if not isinstance(context, _CopyContext):
            context = self._mamba_ctx = _CopyContext(context, self)
        return context


class _CopyContext:
    """vLLM's description of the pools, whose class has slots and so takes no other methods."""

    def __init__(self, stock: Any, state: OpenModelState) -> None:
        self.stock = stock
        self.run_fused_precopy = state.copy_before_step
        self.run_fused_postprocess_align = state.copy_after_step

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)
