"""The K3 text model."""

from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.interfaces import SupportsEagle3, SupportsReplaySSM
from vllm.model_executor.models.utils import spec_decode_needs_target_embed
from vllm.models.kimi_k3.amd import linear
from vllm.models.kimi_k3.nvidia.gqa_draft import GQADraftKVCacheGrouping
from vllm.sequence import IntermediateTensors

from vllm_ascend_k3.checkpoint.manifest import tensor_manifest
from vllm_ascend_k3.platforms.host.layers.packed_linear import follow_checkpoint
from vllm_ascend_k3.platforms.host.loading import Weights, format_of, load_checked
from vllm_ascend_k3.platforms.host.models.kda import DeltaAttention
from vllm_ascend_k3.platforms.host.models.mla import LatentAttention
from vllm_ascend_k3.platforms.host.models.mlp import Mlp
from vllm_ascend_k3.platforms.host.models.state import K3ModelState
from vllm_ascend_k3.platforms.vllm_patches import k3_built_from


class LatentMoE(linear.KimiMoE):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The router computes in its weight's dtype, and bfloat16 scores tie too often.
        self.gate.weight.data = self.gate.weight.data.float()
        for projection in (self.routed_expert_down_proj, self.routed_expert_up_proj):
            follow_checkpoint(projection, self.experts.routed_experts.quant_config)
        norm, split = self.routed_expert_norm, self.experts.moe_config.moe_parallel_config
        if norm is not None and split.tp_size == split.ep_size == 1:
            # One rank has the experts' whole sum, so the operator that makes it normalises it too.
            self.routed_output_transform.norm = None
            self.experts.routed_experts.latent_norm = dict(
                norm_weight=norm.weight, epsilon=norm.variance_epsilon
            )

    def process_weights_after_loading(self) -> None:
        """The base merges weights for one AMD GPU, and fails while it looks for one."""


class Decoder(linear.KimiLinearModel):
    """Gives a draft on the last pipeline stage what it needs of the other stages, which the base does not."""

    supports_aux_hidden_states_over_pp = True

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        if spec_decode_needs_target_embed(vllm_config):
            sizes = self.config.vocab_size, self.config.hidden_size
            self.embed_tokens = VocabParallelEmbedding(*sizes, prefix=f"{prefix}.embed_tokens")

    def _maybe_add_hidden_state(self, aux_hidden_states: list[Tensor], *args: Any) -> list[Tensor]:
        self.taps: list[Tensor] = super()._maybe_add_hidden_state(aux_hidden_states, *args)
        return self.taps

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = super().forward(*args, **kwargs)
        if isinstance(output, IntermediateTensors):
            output.tensors |= self.pack_local_aux_hidden_states(self.taps)
            # A part of the workspace, which the next step may fill before this one has been sent.
            output["residual"] = output["residual"].clone()
        return output


def our_layers() -> AbstractContextManager[None]:
    return k3_built_from(
        KimiK3DeltaAttention=DeltaAttention,
        KimiK3MultiHeadLatentAttentionWrapper=LatentAttention,
        KimiLinearModel=Decoder,
        KimiMLP=Mlp,
        KimiMoE=LatentMoE,
        ROCmLatentMoERunner=None,  # Selects vLLM's ordinary MoE runner.
    )


class K3ForCausalLM(linear.KimiLinearForCausalLM, GQADraftKVCacheGrouping, SupportsEagle3, SupportsReplaySSM):
    @staticmethod
    def get_model_state_cls() -> type[K3ModelState]:
        return K3ModelState

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        with our_layers():
            super().__init__(vllm_config=vllm_config, prefix=prefix)

    def load_weights(self, weights: Weights) -> set[str]:
        manifest = tensor_manifest(self.config, format_of(self.quant_config))
        return load_checked(self, manifest, weights, super().load_weights)
