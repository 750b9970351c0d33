"""vLLM's quantisation config on the host: the checkpoint's format says which layers are packed, and how."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase

from vllm_ascend_k3.checkpoint.errors import CheckpointError
from vllm_ascend_k3.checkpoint.folder import Checkpoint, has_safetensors
from vllm_ascend_k3.checkpoint.formats import DESCRIPTION, FP8_AT_LOAD, PLAIN_FORMAT, read_format, read_json
from vllm_ascend_k3.checkpoint.layout import LANGUAGE_MODEL
from vllm_ascend_k3.checkpoint.schemes.base import MX_BLOCK, PLAIN, Activations, Scheme
from vllm_ascend_k3.checkpoint.schemes.fp8 import Fp8Blocks, Mxfp8
from vllm_ascend_k3.checkpoint.schemes.mxfp4 import Mxfp4
from vllm_ascend_k3.platforms.host.layers.packed_experts import PackedExperts
from vllm_ascend_k3.platforms.host.layers.packed_linear import PackedLinear
from vllm_ascend_k3.platforms.host.support import DTYPES

# The key in --additional-config that rounds the inputs of MXFP4 experts, as an A5 does.
MXFP8_ACTIVATIONS = "mxfp8_activations"

_FUSED = {
    "in_proj_qkvgfab": ("q_proj", "k_proj", "v_proj", "g_proj", "f_a_proj", "b_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa", "g_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}


class HostQuantization(QuantizationConfig):
    NAME = "compressed-tensors"

    def __init__(self) -> None:
        super().__init__()
        self.format = PLAIN_FORMAT

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "HostQuantization":
        made = cls()
        made.format = read_format({"quantization_config": config})
        return made

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        prefix = prefix.removeprefix(LANGUAGE_MODEL)
        if isinstance(layer, RoutedExperts):
            return self._experts(layer, prefix)
        if not isinstance(layer, LinearBase):
            return None
        parent, _, leaf = prefix.rpartition(".")
        inputs = getattr(layer, "input_size_per_partition", layer.input_size)
        names = [f"{parent}.{part}" for part in _FUSED.get(leaf, [leaf])]
        schemes = {name: self.held_as(name, inputs) for name in names}
        # Attention absorbs kv_b_proj, and never multiplies by it.
        if leaf == "kv_b_proj" or set(schemes.values()) == {PLAIN}:
            return UnquantizedLinearMethod()
        return PackedLinear(schemes)

    def held_as(self, matrix: str, inputs: int) -> Scheme:
        """The scheme in memory, where a rank has this many of the matrix's inputs."""
        scheme = self.format.scheme(matrix)
        if isinstance(scheme, Mxfp4) and get_current_vllm_config().additional_config.get(MXFP8_ACTIVATIONS):
            return replace(scheme, activations=Activations.MXFP8)
        return scheme

    def _experts(self, layer: RoutedExperts, prefix: str) -> PackedExperts | None:
        moe = layer.moe_config
        inputs = {
            "w1": moe.hidden_dim,
            "w3": moe.hidden_dim,
            "w2": moe.intermediate_size_per_partition_unpadded,
        }
        scheme = self.held_as(f"{prefix}.0.w1", moe.hidden_dim)
        for expert in range(moe.num_experts):
            for name, count in inputs.items():
                if (other := self.held_as(matrix := f"{prefix}.{expert}.{name}", count)).name != scheme.name:
                    raise CheckpointError(f"{matrix} would be {other.name}, and {prefix}.0.w1 {scheme.name}")
        return None if scheme is PLAIN else PackedExperts(moe, prefix, scheme)

    def get_name(self) -> str:
        return self.NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return DTYPES

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []


class ReleasedQuantization(HostQuantization):
    """Claims the released format, whose `quant_method` vLLM turns into mxfp4 if there is a vision tower."""

    NAME = "k3_mxfp4"

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        asked = user_quant in (None, HostQuantization.NAME, "mxfp4", cls.NAME)
        return cls.NAME if asked and hf_quant_cfg.get("format") == "mxfp4-pack-quantized" else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "HostQuantization":
        return super().from_config(config | {"quant_method": HostQuantization.NAME})


class Fp8Quantization(HostQuantization):
    """Holds MXFP8, as vllm-ascend does by default. That is made from FP8 blocks or from plain weights."""

    NAME = "fp8"

    @staticmethod
    def get_config_filenames() -> list[str]:
        """Unless a file is named, vLLM serves a plain checkpoint with its CUDA config in place of this."""
        return ["/config.json"]  # It matches the ends of paths.

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "HostQuantization":
        return super().from_config(config) if "quant_method" in config else cls()

    def held_as(self, matrix: str, inputs: int) -> Scheme:
        scheme = (FP8_AT_LOAD if self.format == PLAIN_FORMAT else self.format).scheme(matrix)
        return Mxfp8() if isinstance(scheme, Fp8Blocks | Mxfp8) and inputs % MX_BLOCK == 0 else PLAIN


class ModelSlimQuantization(HostQuantization):
    NAME = "ascend"

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "HostQuantization":
        return cls()

    def maybe_update_config(self, model_name: str, *args: Any, **kwargs: Any) -> None:
        self.format = read_format({}, read_json(Path(model_name, DESCRIPTION)))


def register_formats() -> None:
    for config in (HostQuantization, ReleasedQuantization, Fp8Quantization, ModelSlimQuantization):
        register_quantization_config(config.NAME)(config)


def check_checkpoint(config: VllmConfig) -> None:
    """Recognises ModelSlim's folders, which vLLM cannot, and checks the headers before any weight is read."""
    model, folder = config.model_config, Path(config.model_config.model)
    if (folder / DESCRIPTION).is_file() and model.quantization != ModelSlimQuantization.NAME:
        if model.quantization:
            raise CheckpointError(
                f"{folder} has {DESCRIPTION}, so it cannot be served as {model.quantization}"
            )
        model.quantization = ModelSlimQuantization.NAME
        config.quant_config = VllmConfig.get_quantization_config(model, config.load_config)
    if model.quantization not in (None, "fp8") and config.quant_config.format == PLAIN_FORMAT:
        raise CheckpointError(f"{folder} is not quantised, so it cannot be served as {model.quantization}")
    if config.load_config.load_format in ("auto", "hf", "safetensors") and has_safetensors(folder):
        checkpoint = Checkpoint(folder)
        # Overrides change what the config implies, and the load checks each tensor again.
        checkpoint.require_sound(files_only=bool(model.hf_overrides))
