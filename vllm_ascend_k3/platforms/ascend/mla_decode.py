"""vllm-ascend's MLA layer, with our attention for its decode tokens.

CANN's attention takes the lengths as a list, so the host must update each layer of a graph at every step.
Ours reads them on the device.
"""

from typing import Any

from torch import Tensor
from torch.nn.functional import pad
from vllm.compilation import backends as compilation
from vllm.config import VllmConfig
from vllm_ascend.attention.mla_v1 import AscendMLABackend
from vllm_ascend.models.kimi_k3.kimi_k3 import AscendKimiMLAAttention

from vllm_ascend_k3 import ops
from vllm_ascend_k3.platforms.ascend import backends, mla, patches, rules


class MlaImpl(patches.OpenMlaDecode):
    def attend(self, query: Tensor, query_rope: Tensor, cache: tuple[Tensor, Tensor], batch: Any) -> Tensor:
        # A warm-up and the capture after it may share their metadata, so the first layer always plans anew.
        if vars(batch.decode).setdefault("k3_first_layer", self) is self:
            drafts = self.speculative_config.num_speculative_tokens if self.speculative_config else 0
            batch.decode.k3_plan = _plan(batch, len(query), 1 + drafts)
        return ops.npu_mla_decode(query, query_rope, *cache, scale=self.scale, **batch.decode.k3_plan)


def _plan(batch: Any, tokens: int, max_seqlen_q: int) -> dict[str, Any]:
    """What all layers of a step share. It comes from the runner's own buffers, which a graph follows."""
    positions, slots = batch.decode.input_positions[:tokens], batch.slot_mapping[:tokens]
    starts, counts = None, 1
    if max_seqlen_q > 1:
        starts = batch.query_start_loc[: batch.num_decodes + 1]
        first, counts = starts[:-1].clamp(max=tokens - 1), starts[1:] - starts[:-1]
        positions, slots = positions[first], slots[first]
    lengths = (positions + counts) * (slots >= 0)  # Padding has slot -1.
    return {
        "block_table": batch.decode.block_table[: len(lengths)],
        "seq_lens": lengths,
        "cu_seqlens_q": starts,
        "max_seqlen_q": max_seqlen_q,
        "cu_seqlens_k": pad(lengths.cumsum(0), (1, 0)),
    }


def install(layer: AscendKimiMLAAttention, config: VllmConfig) -> rules.Outcome:
    """Puts ours in if it applies, and says so."""
    impl, device = layer.impl, next(layer.parameters()).device
    # A draft's tokens may see each other. DSpark's layers are marked only by the loader's tag.
    if impl.is_draft_model or compilation.model_tag != "backbone":
        return rules.stock("it is a draft model's")
    if (ruled := rules.outcome("mla_decode", mla.features(impl, config))) != rules.OURS:
        return ruled
    [page] = AscendMLABackend.get_supported_kernel_block_sizes()
    spec = {"dtype": impl.dtype, "widths": (impl.kv_lora_rank, impl.qk_rope_head_dim), "page_size": page}
    if reason := backends.fallback_reason(config, device.type, {"mla_decode": spec}):
        return rules.stock(reason)
    patches.extend(impl, MlaImpl)
    return rules.OURS
