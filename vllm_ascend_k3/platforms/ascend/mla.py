"""vllm-ascend's MLA layer, with its attention and cache, on our prolog."""

from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch.nn.functional import linear
from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv
from vllm_ascend.attention.context_parallel.mla_cp import AscendMlaDCPImpl
from vllm_ascend.attention.mla_v1 import DecodeMLAPreprocessResult
from vllm_ascend.attention.utils import notify_kv_cache_written, wait_for_kv_layer_from_connector
from vllm_ascend.device.device_op import DeviceOperator
from vllm_ascend.models.kimi_k3.kimi_k3 import AscendKimiMLAAttention
from vllm_ascend.utils import ACL_FORMAT_FRACTAL_ND, is_internal_npu_format

from vllm_ascend_k3.checkpoint.schemes.rounding import from_mx_blocks
from vllm_ascend_k3.layers.mla_prolog import MlaProlog
from vllm_ascend_k3.ops.mla.operands import PrologWidths
from vllm_ascend_k3.platforms.ascend import backends, patches, rules
from vllm_ascend_k3.platforms.ascend.features import features_of
from vllm_ascend_k3.platforms.ascend.linear import weight_kind


class MlaImpl(patches.OpenMlaImpl):
    """Decodes take the prolog. Prompts keep the layer's own matmuls, as their attention is not absorbed."""

    prolog: MlaProlog | None = None

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        super().process_weights_after_loading(act_dtype)
        down, up = self.fused_qkv_a_proj, self.q_proj
        widths = down.output_partition_sizes
        q_a, kv_a, *gate = _as_loaded(down).split(widths)
        scales = (*_scales(down).split(widths), _scales(up)) if _is_int8(up) else ()
        norms = self.q_a_layernorm, self.kv_a_layernorm
        packed = MlaProlog.pack(
            q_a, kv_a, _as_loaded(up), _row_major(self.W_UK_T), *(norm.weight.data for norm in norms),
            self.q_a_layernorm.variance_epsilon, *scales,
        )  # fmt: skip
        if self.prolog is None:
            self.prolog, self.gate_weight = packed, gate[0] if gate else None
            return
        # New weights for a running server: its graphs hold the old addresses.
        held = (*vars(self.prolog).values(), self.gate_weight)
        for old, new in zip(held, (*vars(packed).values(), *gate), strict=False):
            if isinstance(old, Tensor):
                old.copy_(new)

    def preprocess(self, name: str, hidden: Tensor, cache: Any, batch: Any) -> tuple[Any, Any, Tensor | None]:
        decodes = prefills = None
        if batch.num_prefills:
            query, key, gate = self.project_down(hidden)
        else:
            gate = None if self.gate_weight is None else linear(hidden, self.gate_weight)

        wait_for_kv_layer_from_connector(name)
        if batch.num_actual_tokens:
            if self.layerwise_kv_cache_hook is not None:
                self.layerwise_kv_cache_hook.wait_for_layer(name)
            if batch.num_decodes:
                decodes = self.preprocess_decodes(hidden[: batch.num_decode_tokens], cache, batch)
            if batch.num_prefills:
                prefills = self.mla_preprocess_prefill(
                    self.q_a_layernorm(query), key.contiguous(), cache, batch
                )
        notify_kv_cache_written(name)
        return decodes, prefills, gate

    def preprocess_decodes(self, hidden: Tensor, cache: Any, batch: Any) -> DecodeMLAPreprocessResult:
        tokens, angles, flash = len(hidden), (batch.decode.sin, batch.decode.cos), batch.external_flashmla
        slots = batch.slot_mapping[:tokens] if flash is None else flash.slots
        if self.use_flashmla and not self.use_dcp:
            # In one piece, which spares two copies into FlashMLA's buffer.
            return DecodeMLAPreprocessResult(packed_query=self.absorb(hidden, angles, cache, slots, True)[0])
        latent = rope = None
        if self.needs_every_new_key(batch):
            pages = [x.new_empty(cdiv(tokens, x.shape[1]), *x.shape[1:]) for x in cache[:2]]
            queries = self.absorb(hidden, angles, pages, torch.arange(tokens, device=slots.device))
            latent, rope = (x.flatten(0, 1)[:tokens] for x in pages)
            DeviceOperator.reshape_and_cache(latent, rope, cache[0], cache[1], slots)
        else:
            queries = self.absorb(hidden, angles, cache, slots)
        queries = self.reorg_decode_q(*queries)  # With context parallelism, a rank attends for all heads.
        return DecodeMLAPreprocessResult(*queries, *cache[:2], current_k_nope=latent, current_k_pe=rope)

    def absorb(
        self, hidden: Tensor, angles: Any, cache: Any, slots: Tensor, packed: bool = False
    ) -> tuple[Tensor, Tensor]:
        assert self.prolog is not None
        tokens, scales = len(hidden), None
        sin, cos = (x.flatten(0, -2)[:tokens] for x in angles) if self.use_mla_rope else (None, None)
        if self.prolog.up_q_scales is not None:
            hidden, scales = torch_npu.npu_dynamic_quant(hidden)
        options = {"hidden_scales": scales, "sin": sin, "cos": cos}
        return self.prolog(hidden, cache[0], cache[1], slots[:tokens], packed=packed, **options)


class ContextParallelMlaImpl(AscendMlaDCPImpl, MlaImpl):
    """In this order, since Python changes an object's class only to one whose first base is as before."""


def _row_major(weight: Tensor, **options: Any) -> Tensor:
    """Our kernels read memory as it lies, so a weight must not be in one of torch_npu's hidden formats."""
    data = weight.data
    if not is_internal_npu_format(data):
        return data
    plain: Tensor = torch_npu.npu_format_cast(data, ACL_FORMAT_FRACTAL_ND, **options)
    return plain


def _as_loaded(layer: Any) -> Tensor:
    """[out, in]. vllm-ascend has transposed an 8-bit weight by now."""
    if weight_kind(layer) != "mxfp8":
        return _row_major(layer.weight).T if _is_int8(layer) else _row_major(layer.weight)
    # Each MXFP8 value is also a bfloat16. The scales lie as [in / 64, out, 2].
    elements = _row_major(layer.weight, customize_dtype=layer.weight.dtype).cpu().T
    scales = layer.weight_scale.data.cpu().transpose(0, 1).flatten(1)
    return from_mx_blocks(elements, scales).to(layer.weight.device, torch.bfloat16)


def _scales(layer: Any) -> Tensor:
    """In a reload in kernel format, `weight_scale_fp32` is refilled only after the prolog is packed."""
    scales: Tensor = layer.weight_scale.data.float()
    return scales


def _is_int8(layer: Any) -> bool:
    return weight_kind(layer) == "int8"


def install(layer: AscendKimiMLAAttention, config: VllmConfig) -> rules.Outcome:
    """Puts in our prolog if it applies, and says so."""
    impl = layer.impl
    if (ruled := rules.outcome("mla_prolog", features(impl, config))) != rules.OURS:
        return ruled
    if reason := _unsupported_reason(impl, config):
        return rules.stock(reason)
    impl.enable_mlapo = False  # CANN's prolog, which would pack a third copy of the weights.
    patches.swap_class(impl, ContextParallelMlaImpl if impl.use_dcp else MlaImpl)
    return rules.OURS


def features(impl: Any, config: VllmConfig) -> rules.Features:
    return features_of(
        config,
        prefill_context_parallel=impl.use_pcp,
        decode_context_parallel=impl.use_dcp,
        flash_mla=impl.use_flashmla,
        quantized_cache=impl.fa_quant_layer,
        nz_cache=impl.enable_kv_nz,
        mla_projections=_projections(impl),
    )


def _projections(impl: Any) -> str:
    kinds = {weight_kind(x) for x in (impl.fused_qkv_a_proj, impl.q_proj) if x is not None}
    if kinds <= {"plain"}:
        return "plain"
    # A draft rotates, and has CANN's prolog beside FlashMLA too.
    if len(kinds) > 1 or impl.qkv_a_gate_fused or (kinds == {"mxfp8"} and impl.use_mla_rope):
        return "other"
    return kinds.pop()


def _unsupported_reason(impl: Any, config: VllmConfig) -> str:
    if impl.q_lora_rank is None:
        return "the query has no latent"
    down, int8 = impl.fused_qkv_a_proj, _is_int8(impl.q_proj)
    heads = impl.num_heads, impl.qk_nope_head_dim, impl.qk_rope_head_dim
    widths = PrologWidths(down.input_size, impl.q_lora_rank, impl.kv_lora_rank, *heads)
    spec = {"dtype": impl.dtype, "widths": widths, "weight_quant_mode": 2 if int8 else 0}
    return backends.fallback_reason(config, down.weight.device.type, {"mla_prolog_v3": spec})
