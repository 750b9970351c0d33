"""K3 with images: vLLM's vision tower and projector before our text model."""

from collections.abc import Iterator

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.models.interfaces import SupportsReplaySSM
from vllm.model_executor.models.utils import StageMissingLayer
from vllm.models.kimi_k3.amd.model import KimiK3ForConditionalGeneration
from vllm.models.kimi_k3.nvidia.gqa_draft import GQADraftKVCacheGrouping

from vllm_ascend_k3.checkpoint.layout import LANGUAGE_MODEL, vision_layout
from vllm_ascend_k3.checkpoint.manifest import Manifest
from vllm_ascend_k3.platforms.host.loading import Weights, format_of, load_checked


class K3ForConditionalGeneration(KimiK3ForConditionalGeneration, GQADraftKVCacheGrouping, SupportsReplaySSM):
    """The base takes its text model from vLLM's registry, and asks that one for its state class."""

    def __init__(self, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        if format_of(self.quant_config).rotation and not isinstance(self.mm_projector, StageMissingLayer):
            # QuaRot cannot be folded through the projector's last norm, so it ships one more matrix.
            self.mm_projector.rot_proj = nn.Linear(self.hidden_size, self.hidden_size, bias=False)
            self.mm_projector.register_forward_hook(lambda projector, _, x: projector.rot_proj(x))

    def load_weights(self, weights: Weights) -> set[str]:
        """Each half checks that it is complete, so each gets one stream however the shards mix them."""
        vision_weights = []

        def text_weights() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in weights:
                if name.startswith(LANGUAGE_MODEL):
                    yield name.removeprefix(LANGUAGE_MODEL), tensor
                else:
                    vision_weights.append((name, tensor))

        loaded = {LANGUAGE_MODEL + name for name in self.language_model.load_weights(text_weights())}
        format = format_of(self.quant_config)
        manifest = Manifest(vision_layout(self.config.to_dict(), rotated=bool(format.rotation)), format)
        vision = nn.ModuleDict({"vision_tower": self.vision_tower, "mm_projector": self.mm_projector})
        return loaded | load_checked(vision, manifest, vision_weights, super().load_weights)
