"""The bytes of weights that one rank holds."""

from collections import Counter
from math import prod

from vllm_ascend_k3.quantization.checkpoint.folder import Checkpoint
from vllm_ascend_k3.quantization.checkpoint.headers import ITEMSIZE
from vllm_ascend_k3.quantization.errors import CheckpointError
from vllm_ascend_k3.quantization.formats import EXPERTS, any_of
from vllm_ascend_k3.quantization.layout import section, size, text_config

_ROUTED = any_of(EXPERTS + r"\.weight")
_GROUPS = {
    "vision": ("vision_tower.", "mm_projector."),
    "attention": (".self_attn.",),
    "other FFN weights": (".mlp.", ".block_sparse_moe."),
    "embedding and head": ("embed_tokens.", "head."),
}


def bytes_per_rank(checkpoint: Checkpoint, tp: int = 1, ep: int = 1) -> dict[str, int]:
    """By kind of weight, as stored, on the fullest rank. With `ep` above 1, experts are dealt out whole."""
    text, manifest = text_config(checkpoint.config), checkpoint.manifest
    for heads in (size(text, "num_attention_heads"), size(section(text, "linear_attn_config"), "num_heads")):
        if heads % tp:
            raise CheckpointError(f"--tp {tp} does not divide the {heads} heads")
    experts = size(text, "num_experts")
    if ep > experts or (ep > 1 and ep % tp):
        raise CheckpointError(f"--ep must be 1, or a multiple of --tp up to the {experts} experts; got {ep}")

    totals: Counter[str] = Counter()
    for name, weight in manifest.layout.items():
        routed = bool(_ROUTED.search(name))
        if routed and int(name.split(".")[-3]) % ep:
            continue
        shape = list(weight.shape)
        if weight.split is not None and not (routed and ep > 1):
            if shape[weight.split] % tp and not name.endswith(("embed_tokens.weight", "head.weight")):
                raise CheckpointError(f"--tp {tp} does not divide {name}, which is {shape}")
            parts = getattr(checkpoint.format.scheme(name.removesuffix(".weight")), "bias_parts", 1)
            if not routed and parts > 1 and parts % tp:
                raise CheckpointError(f"--tp {tp} does not divide the {parts} parts of the bias of {name}")
            shape[weight.split] = -(-shape[weight.split] // tp)
        for tensor, field in manifest.fields_of(name, tuple(shape)).items():
            stored = checkpoint.tensors.get(tensor)
            dtype = stored.header.dtype if stored else field.dtypes[0]
            totals["routed experts" if routed else _group(name)] += prod(field.shape) * ITEMSIZE[dtype]
    return dict(totals.most_common())


def _group(name: str) -> str:
    return next(
        (group for group, marks in _GROUPS.items() if any(m in name for m in marks)), "norms and mixes"
    )
