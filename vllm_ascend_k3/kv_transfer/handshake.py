"""What two servers must agree on before a state computed by one means anything to the other."""

import hashlib
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

from vllm_ascend_k3.kv_transfer.model_id import model_id
from vllm_ascend_k3.kv_transfer.plan import Positive

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

PROTOCOL = 3
# Of the store's entries. Raise it whenever the bytes of a block change their meaning.
STORE_FORMAT = 2

Text = Annotated[str, Meta(max_length=500)]


class Identity(Struct, frozen=True):
    model: Text
    layout: Text
    state_dtype: Text
    draft: Text | None  # A draft model has cache layers of its own.
    ranks: Positive
    protocol: int = PROTOCOL

    @classmethod
    def of(cls, config: "VllmConfig", cache: "KVCacheConfig", layout: str) -> "Identity":
        from vllm.v1.kv_cache_interface import MambaSpec

        specs = [spec for group in cache.kv_cache_groups for spec in group.distinct_specs]
        states = {spec.dtypes[:2] for spec in specs if isinstance(spec, MambaSpec)}
        if len(states) != 1 or not getattr(config.model_config.hf_text_config, "linear_attn_config", None):
            raise ValueError("K3's connectors are for models with KDA layers; use a stock Mooncake connector")
        [(conv, state)] = states
        latents = config.cache_config.cache_dtype
        latents = config.model_config.dtype if latents == "auto" else latents
        return cls(
            model=model_id(config, config.model_config, config.load_config),
            layout=layout,
            state_dtype=f"KDA {state}, conv {conv}, MLA {latents}".replace("torch.", ""),
            draft=_draft(config),
            ranks=config.parallel_config.tensor_parallel_size,
        )

    def key_prefix(self, *geometry: object) -> str:
        """For the store. `geometry` is whatever else decides how the bytes of a block lie."""
        facts = self.model, self.layout, self.state_dtype, self.draft, self.ranks, geometry
        return f"k3-v{STORE_FORMAT}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"

    def mismatch(self, prefill: "Identity") -> tuple[str, str] | None:
        """Why this server cannot decode from that one's cache: the reason's name, and a sentence."""
        for name in ("protocol", "model", "layout", "state_dtype", "draft"):
            ours, theirs = getattr(self, name), getattr(prefill, name)
            if ours is not None and ours != theirs:
                return name, f"the peer's {name.replace('_', ' ')} is {theirs!r}, and ours is {ours!r}"
        if max(self.ranks, prefill.ranks) % min(self.ranks, prefill.ranks):
            return (
                "ranks",
                f"the peer has {prefill.ranks} ranks and we {self.ranks}: neither divides the other",
            )
        return None


def _draft(config: "VllmConfig") -> str | None:
    speculation = config.speculative_config
    if speculation is None or speculation.draft_model_config in (None, speculation.target_model_config):
        return None
    load = speculation.draft_load_config or config.load_config
    return f"{speculation.method} {model_id(config, speculation.draft_model_config, load)}"
