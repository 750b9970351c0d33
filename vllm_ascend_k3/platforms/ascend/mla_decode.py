"""vllm-ascend's MLA layer, with our attention for its decode tokens.

CANN's attention takes the lengths as a list, so the host must update each layer of a graph at every step.
Ours reads them on the device.
"""

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm_ascend.attention.mla_v1 import AscendMLABackend
from vllm_ascend.models.kimi_k3.kimi_k3 import AscendKimiMLAAttention

from vllm_ascend_k3 import ops
from vllm_ascend_k3.ops.operands import AttentionNeeds
from vllm_ascend_k3.platforms.ascend import backends, mla, seams


class MlaImpl(seams.OpenMlaDecode):
    def attend(self, query: Tensor, query_rope: Tensor, cache: tuple[Tensor, Tensor], batch: Any) -> Tensor:
        tokens, decode = len(query), batch.decode
        # Positions and slots lie in the runner's own buffers, which a graph follows. Padding has slot -1.
        lengths = (decode.input_positions[:tokens] + 1) * (batch.slot_mapping[:tokens] >= 0)
        return ops.npu_mla_decode(query, query_rope, *cache, decode.block_table[:tokens], lengths, self.scale)


def install(layer: AscendKimiMLAAttention, config: VllmConfig) -> backends.Outcome:
    """Puts ours in if it applies, and says so."""
    impl, device = layer.impl, next(layer.parameters()).device
    reasons = {
        "a step with drafts has several tokens a request": config.speculative_config is not None,
        **mla.cache_reasons(impl),
        "VLLM_BATCH_INVARIANT is on": envs.VLLM_BATCH_INVARIANT,
    }
    [page] = AscendMLABackend.get_supported_kernel_block_sizes()
    needs = AttentionNeeds(impl.dtype, (impl.kv_lora_rank, impl.qk_rope_head_dim), page)
    if reason := backends.first(reasons) or backends.refusal(config, device.type, {"mla_decode": needs}):
        return backends.stock(reason)
    seams.extend(impl, MlaImpl)
    return backends.OURS
