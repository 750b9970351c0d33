"""vllm-ascend's MLA layer, with its attention and cache, on our prolog."""

from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch.nn.functional import linear
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.offloader import NoopOffloader, get_offloader
from vllm_ascend.attention.mla_v1 import AscendMLAImpl, DecodeMLAPreprocessResult
from vllm_ascend.attention.utils import notify_kv_cache_written, wait_for_kv_layer_from_connector
from vllm_ascend.models.kimi_k3.kimi_k3 import AscendKimiMLAAttention
from vllm_ascend.quantization.methods.w8a8.w8a8_dynamic import AscendW8A8DynamicLinearMethod
from vllm_ascend.utils import ACL_FORMAT_FRACTAL_ND, is_internal_npu_format

from vllm_ascend_k3.layers.mla_prolog import MlaProlog
from vllm_ascend_k3.ops.mla.operands import PrologWidths
from vllm_ascend_k3.platforms.ascend import backends, patches


class MlaImpl(patches.OpenMlaImpl):
    """Decodes take the prolog. Prompts keep the layer's own matmuls, as their attention is not absorbed."""

    prolog: MlaProlog | None = None

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        super().process_weights_after_loading(act_dtype)
        down, up = self.fused_qkv_a_proj, self.q_proj
        widths = down.output_partition_sizes
        q_a, kv_a, *gate = _as_loaded(down.weight).split(widths)
        scales = (*down.weight_scale_fp32.split(widths), up.weight_scale_fp32) if _is_int8(up) else ()
        norms = self.q_a_layernorm, self.kv_a_layernorm
        packed = MlaProlog.pack(
            q_a, kv_a, _as_loaded(up.weight), _row_major(self.W_UK_T), *(norm.weight.data for norm in norms),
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
                angles = batch.decode.sin, batch.decode.cos
                queries = self.absorb(hidden[: batch.num_decode_tokens], angles, cache, batch.slot_mapping)
                decodes = DecodeMLAPreprocessResult(*queries, cache[0], cache[1])
            if batch.num_prefills:
                prefills = self.mla_preprocess_prefill(
                    self.q_a_layernorm(query), key.contiguous(), cache, batch
                )
        notify_kv_cache_written(name)
        return decodes, prefills, gate

    def absorb(self, hidden: Tensor, angles: Any, cache: Any, slots: Tensor) -> tuple[Tensor, Tensor]:
        assert self.prolog is not None
        tokens, scales = len(hidden), None
        sin, cos = (x.flatten(0, -2)[:tokens] for x in angles) if self.use_mla_rope else (None, None)
        if self.prolog.up_q_scales is not None:
            hidden, scales = torch_npu.npu_dynamic_quant(hidden)
        return self.prolog(hidden, cache[0], cache[1], slots[:tokens], hidden_scales=scales, sin=sin, cos=cos)


def _row_major(weight: Tensor) -> Tensor:
    """Our kernels read memory as it lies, so a weight must not be in one of torch_npu's hidden formats."""
    data = weight.data
    return torch_npu.npu_format_cast(data, ACL_FORMAT_FRACTAL_ND) if is_internal_npu_format(data) else data


def _as_loaded(weight: Tensor) -> Tensor:
    """[out, in]. vllm-ascend has transposed an int8 weight by now."""
    return _row_major(weight).T if weight.dtype == torch.int8 else _row_major(weight)


def _is_int8(layer: Any) -> bool:
    return type(getattr(layer.quant_method, "quant_method", None)) is AscendW8A8DynamicLinearMethod


def install(layer: AscendKimiMLAAttention, config: VllmConfig) -> backends.Outcome:
    """Puts in our prolog if it applies, and says so."""
    impl, transfer = layer.impl, config.kv_transfer_config
    if transfer is not None and not transfer.is_kv_consumer:
        return backends.Outcome("unused", "this server only prefills")
    if reason := _deployment_unsupported_reason(impl, config) or _layer_unsupported_reason(impl, config):
        return backends.stock(reason)
    impl.enable_mlapo = False  # CANN's prolog, which would pack a third copy of the weights.
    patches.swap_class(impl, MlaImpl)
    return backends.OURS


def cache_reasons(impl: Any) -> dict[str, object]:
    """What may keep a layer's cache from being the whole, plain one that our MLA operators take."""
    return {
        "context parallelism is on": type(impl) not in (AscendMLAImpl, MlaImpl)
        or impl.use_pcp
        or impl.use_dcp,
        "the cache is quantised": impl.fa_quant_layer,
        "FlashMLA is on": impl.use_flashmla,
        "enable_kv_nz is on": impl.enable_kv_nz,
    }


def _deployment_unsupported_reason(impl: Any, config: VllmConfig) -> str:
    reasons = {
        **cache_reasons(impl),
        "LoRA is on": config.lora_config is not None,
        "weights are offloaded": not isinstance(get_offloader(), NoopOffloader),
        "VLLM_BATCH_INVARIANT is on": envs.VLLM_BATCH_INVARIANT,
    }
    return backends.first(reasons)


def _layer_unsupported_reason(impl: Any, config: VllmConfig) -> str:
    if impl.q_lora_rank is None:
        return "the query has no latent"
    linears = down, _ = impl.fused_qkv_a_proj, impl.q_proj
    int8 = all(map(_is_int8, linears)) and not impl.qkv_a_gate_fused
    if not int8 and not all(isinstance(x.quant_method, UnquantizedLinearMethod) for x in linears):
        return "its projections are neither plain, nor dynamic int8 beside a plain gate"
    heads = impl.num_heads, impl.qk_nope_head_dim, impl.qk_rope_head_dim
    widths = PrologWidths(down.input_size, impl.q_lora_rank, impl.kv_lora_rank, *heads)
    spec = {"dtype": impl.dtype, "widths": widths, "weight_quant_mode": 2 if int8 else 0}
    return backends.fallback_reason(config, down.weight.device.type, {"mla_prolog_v3": spec})
