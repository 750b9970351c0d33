"""The bytes of weights that one rank holds."""

from collections import Counter
from collections.abc import Callable
from math import ceil, prod
from typing import NamedTuple

from vllm_ascend_k3.checkpoint.errors import CheckpointError
from vllm_ascend_k3.checkpoint.headers import ITEMSIZE
from vllm_ascend_k3.checkpoint.manifest import Manifest
from vllm_ascend_k3.checkpoint.schemes.base import Field

ROUTED_EXPERTS, VISION = "routed experts", "vision"
_GROUPS = {
    ROUTED_EXPERTS: (".experts.",),
    VISION: ("vision_tower.", "mm_projector."),
    "attention": (".self_attn.",),
    "other FFN weights": (".mlp.", ".block_sparse_moe."),
    "embedding and head": ("embed_tokens.", "head."),
}
# vLLM pads the vocabulary, so any number of ranks can share these.
_PADDED = ("embed_tokens.weight", "head.weight")


class Sharding(NamedTuple):
    """The numbers of ranks that share each kind of weight."""

    tp: int
    ep: int  # Routed experts are dealt out whole to these,
    expert_tp: int  # and each one is cut among these.
    shared_expert_tp: int


def bytes_per_rank(
    manifest: Manifest, experts: int, sharding: Sharding, dtype_of: Callable[[str, Field], str]
) -> dict[str, int]:
    """By kind of weight, on the fullest rank. A layer's first expert stands for all of its `experts`."""
    totals: Counter[str] = Counter()
    for name, weight in manifest.layout.items():
        copies, ranks = 1, sharding.shared_expert_tp if ".shared_experts." in name else sharding.tp
        if routed := ".experts." in name:
            if ".experts.0." not in name:
                continue
            copies, ranks = ceil(experts / sharding.ep), sharding.expert_tp
        shape = list(weight.shape)
        if weight.split is not None:
            if shape[weight.split] % ranks and not name.endswith(_PADDED):
                raise CheckpointError(f"{ranks} ranks cannot share {name}, which is {shape}")
            parts = getattr(manifest.format.scheme(name.removesuffix(".weight")), "bias_parts", 1)
            if not routed and parts > 1 and parts % ranks:
                raise CheckpointError(f"{ranks} ranks cannot share the {parts} parts of the bias of {name}")
            shape[weight.split] = ceil(shape[weight.split] / ranks)
        for tensor, field in manifest.fields_of(name, tuple(shape)).items():
            totals[_group(name)] += copies * prod(field.shape) * ITEMSIZE[dtype_of(tensor, field)]
    return dict(totals.most_common())


def _group(name: str) -> str:
    return next(
        (group for group, marks in _GROUPS.items() if any(m in name for m in marks)), "norms and mixes"
    )
