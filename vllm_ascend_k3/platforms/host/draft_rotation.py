"""A draft beside a QuaRot target.

The draft was trained in the plain basis, and stays there. What it takes from the target is rotated back: the
hidden states at each step, and the embedding and the head as copies. The target is left as it is.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.utils import refill_derived

from vllm_ascend_k3.checkpoint.formats import GLOBAL_ROTATION
from vllm_ascend_k3.checkpoint.quarot import FINAL_NORM
from vllm_ascend_k3.logger import logger
from vllm_ascend_k3.platforms.vllm_patches import transform_drafter_inputs


class PlainBasis:
    """Make it when both models are loaded, and call `follow` then and after each reload of the target."""

    inverse: Tensor

    def __init__(self, speculator: Any, target: nn.Module) -> None:
        self.target = target = getattr(target, "language_model", target)
        transform_drafter_inputs(speculator, lambda hidden: self._plain(hidden).to(hidden.dtype))
        self.copies: dict[str, nn.Module] = {}
        for name in ("model.embed_tokens", "lm_head"):
            shared = target.get_submodule(name)
            places = [at for at, m in speculator.model.named_modules(remove_duplicate=False) if m is shared]
            if places:  # A draft may have its own.
                self.copies[name] = _like(shared)
                for at in places:
                    speculator.model.set_submodule(at, self.copies[name])

    def follow(self, rotation_file: Path) -> None:
        tensors = load_file(rotation_file, device=str(next(self.target.parameters()).device))
        # A copy, because the tensor may be mapped from a file that new weights will overwrite.
        refill_derived(self, "inverse", tensors[GLOBAL_ROTATION].T.to(torch.float32, copy=True))
        for name, copy in self.copies.items():
            weight = self._plain(self.target.get_parameter(f"{name}.weight"))
            # The target's last norm is folded into its head, and the draft has a norm of its own.
            if name == "lm_head" and FINAL_NORM in tensors:
                weight = weight / tensors[FINAL_NORM].where(tensors[FINAL_NORM] != 0, 1)
            elif name == "lm_head":
                logger.warning(
                    "%s lacks the final norm's weight, so the draft's head keeps it. Outputs are unaffected, "
                    "but fewer draft tokens may be accepted.",
                    rotation_file.name,
                )
            copy.get_parameter("weight").data.copy_(weight)

    def _plain(self, rows: Tensor) -> Tensor:
        return rows.float() @ self.inverse


def _like(layer: VocabParallelEmbedding) -> nn.Module:
    with torch.device(layer.weight.device):
        copy: nn.Module = type(layer)(
            layer.num_embeddings, layer.embedding_dim, params_dtype=layer.weight.dtype
        )
    return copy
