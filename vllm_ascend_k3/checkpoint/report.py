"""What `checkpoint inspect` finds in a folder."""

from collections import Counter
from dataclasses import dataclass

from vllm_ascend_k3.checkpoint import download
from vllm_ascend_k3.checkpoint.errors import CheckpointError
from vllm_ascend_k3.checkpoint.folder import Checkpoint
from vllm_ascend_k3.checkpoint.footprint import Sharding, bytes_per_rank
from vllm_ascend_k3.checkpoint.layout import head_counts, is_kda_layer, is_moe_layer, text_config, text_prefix
from vllm_ascend_k3.checkpoint.schemes.base import Field

VERSION = 1


@dataclass(frozen=True)
class Report:
    """Its fields are the keys of `inspect --json`."""

    format: str
    weights: dict[str, int]  # How many have each scheme.
    kda_layers: int
    mla_layers: int
    moe_layers: int
    mtp_layers: int
    experts: int  # in each MoE layer
    vision_tower: bool
    cache_scales: bool
    tensors: int
    stored_bytes: int
    tp: int
    ep: int
    bytes_per_rank: dict[str, int]
    checksum_mismatches: int | None  # None unless they were checked.
    faults: list[str]


def inspect(checkpoint: Checkpoint, tp: int = 1, ep: int = 1, *, checksums: bool = False) -> Report:
    text, weights = text_config(checkpoint.config), checkpoint.manifest.layout
    per_rank = _stored_bytes_per_rank(checkpoint, tp, ep)
    layers = range(text["num_hidden_layers"])
    kda = sum(is_kda_layer(text, index) for index in layers)
    schemes = Counter(checkpoint.format.scheme(name.removesuffix(".weight")).name for name in weights)
    mismatches = list(download.checksum_faults(checkpoint.path)) if checksums else []
    return Report(
        format=checkpoint.format.name,
        weights=dict(schemes.most_common()),
        kda_layers=kda,
        mla_layers=len(layers) - kda,
        moe_layers=sum(is_moe_layer(text, index) for index in layers),
        mtp_layers=sum(name.endswith(".eh_proj.weight") for name in weights),
        experts=text["num_experts"],
        vision_tower=bool(text_prefix(checkpoint.config)),
        cache_scales=bool(checkpoint.format.cache_scales),
        tensors=len(checkpoint.tensors),
        stored_bytes=sum(tensor.header.nbytes for tensor in checkpoint.tensors.values()),
        tp=tp,
        ep=ep,
        bytes_per_rank=per_rank,
        checksum_mismatches=len(mismatches) if checksums else None,
        faults=checkpoint.faults() + download.companion_faults(checkpoint) + mismatches,
    )


def _stored_bytes_per_rank(checkpoint: Checkpoint, tp: int, ep: int) -> dict[str, int]:
    text = text_config(checkpoint.config)
    for heads in head_counts(text).values():
        if heads % tp:
            raise CheckpointError(f"--tp {tp} does not divide the {heads} heads")
    experts = text["num_experts"]
    if ep > experts or (ep > 1 and ep % tp):
        raise CheckpointError(f"--ep must be 1, or a multiple of --tp up to the {experts} experts; got {ep}")

    def stored_dtype(name: str, field: Field) -> str:
        return stored.header.dtype if (stored := checkpoint.tensors.get(name)) else field.dtypes[0]

    sharding = Sharding(tp, ep, expert_tp=tp if ep == 1 else 1, shared_expert_tp=tp)
    return bytes_per_rank(checkpoint.manifest, experts, sharding, stored_dtype)
