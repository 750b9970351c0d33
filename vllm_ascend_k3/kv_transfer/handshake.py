"""What two servers must agree on before a state computed by one means anything to the other."""

import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta, Struct

from vllm_ascend_k3.kv_transfer.plan import Positive
from vllm_ascend_k3.kv_transfer.settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

PROTOCOL = 3
SAMPLES, SAMPLE_BYTES = 16, 4096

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
        model_id = Settings.of(config).model_id
        return cls(
            model=model_id or fingerprint(config.model_config),
            layout=layout,
            state_dtype=f"KDA {state}, conv {conv}, MLA {latents}".replace("torch.", ""),
            draft=_draft(config, model_id),
            ranks=config.parallel_config.tensor_parallel_size,
        )

    def refusal(self, prefill: "Identity") -> tuple[str, str] | None:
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


def fingerprint(model: Any) -> str:
    """A digest of the config and of samples of the weights, which tells fine-tunes apart in any folder."""
    folder = Path(model.model)
    overrides = model.hf_overrides if isinstance(model.hf_overrides, dict) else {}
    digest = hashlib.sha256(json.dumps(overrides, sort_keys=True, default=str).encode())
    if not (folder / "config.json").is_file():
        digest.update(f"{model.model}@{getattr(model.hf_config, '_commit_hash', model.revision)}".encode())
        return digest.hexdigest()[:16]
    digest.update(json.dumps(json.loads((folder / "config.json").read_bytes()), sort_keys=True).encode())
    for path in sorted(folder.glob("*.safetensors")):
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(SAMPLES):
                file.seek(size * sample // SAMPLES)
                digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def _draft(config: "VllmConfig", model_id: str | None) -> str | None:
    speculation = config.speculative_config
    if speculation is None or speculation.draft_model_config in (None, speculation.target_model_config):
        return None
    return f"{speculation.method} {model_id or fingerprint(speculation.draft_model_config)}"
