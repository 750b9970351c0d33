"""A draft beside a QuaRot target.

The draft was trained in the plain basis, and stays there. What it takes from the target is rotated back: the
hidden states at each step, and the embedding and the head once, as copies. The target is left as it is.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from vllm.logger import init_logger
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_ascend_k3.quantization.formats import GLOBAL_ROTATION
from vllm_ascend_k3.quantization.quarot import FINAL_NORM
from vllm_ascend_k3.vllm_seams import transform_drafter_inputs

# vLLM prints only the loggers below its own.
logger = init_logger("vllm.ascend_k3")


def keep_draft_in_plain_basis(speculator: Any, target: nn.Module, rotation_file: Path) -> None:
    """Call it when both models are loaded."""
    target = getattr(target, "language_model", target)
    tensors = load_file(rotation_file, device=str(next(target.parameters()).device))
    inverse = tensors[GLOBAL_ROTATION].float().T

    def plain(rows: Tensor) -> Tensor:
        return rows.float() @ inverse

    transform_drafter_inputs(speculator, lambda hidden: plain(hidden).to(hidden.dtype))

    def plain_head(rows: Tensor) -> Tensor:
        """The target's last norm is folded into its head, and the draft has a norm of its own."""
        if FINAL_NORM not in tensors:
            logger.warning(
                "%s lacks the final norm's weight, so the draft's head keeps it. Outputs are unaffected, "
                "but fewer draft tokens may be accepted.",
                rotation_file.name,
            )
            return plain(rows)
        return plain(rows) / tensors[FINAL_NORM].where(tensors[FINAL_NORM] != 0, 1)

    for name, restore in (("model.embed_tokens", plain), ("lm_head", plain_head)):
        shared = target.get_submodule(name)
        places = [at for at, m in speculator.model.named_modules(remove_duplicate=False) if m is shared]
        if places:  # A draft may have its own.
            own = _like(shared, restore(shared.get_parameter("weight")))
            for at in places:
                speculator.model.set_submodule(at, own)


def _like(layer: VocabParallelEmbedding, weight: Tensor) -> nn.Module:
    with torch.device(weight.device):
        copy: nn.Module = type(layer)(
            layer.num_embeddings, layer.embedding_dim, params_dtype=layer.weight.dtype
        )
    copy.get_parameter("weight").data.copy_(weight)
    return copy
