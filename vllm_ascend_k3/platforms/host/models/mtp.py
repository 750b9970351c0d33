"""The MTP draft: one more MLA layer, which ships inside the target's checkpoint."""

from vllm.config import VllmConfig
from vllm.models.kimi_k3.amd.mtp import KimiK3MTP

from vllm_ascend_k3.checkpoint.manifest import mtp_manifest
from vllm_ascend_k3.platforms.host.loading import Weights, format_of, load_checked
from vllm_ascend_k3.platforms.host.models.text import our_layers

SHARED_WITH_TARGET = ("embed_tokens.weight", "shared_head.head.weight")


class K3MTP(KimiK3MTP):
    # vLLM then gives it the target's, whether or not the checkpoint has copies.
    has_own_embed_tokens = False
    has_own_lm_head = False

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        with our_layers():
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.manifest = mtp_manifest(vllm_config.model_config.hf_config, format_of(self.quant_config))

    def load_weights(self, weights: Weights) -> set[str]:
        load_plain = super().load_weights
        shared = {name for name, _ in self.named_parameters() if name.endswith(SHARED_WITH_TARGET)}
        own = ((name, tensor) for name, tensor in weights if name in self.manifest.fields)
        return load_checked(self, self.manifest, own, lambda plain: load_plain(plain) | shared)
