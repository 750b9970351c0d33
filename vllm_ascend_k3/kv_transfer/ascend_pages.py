"""Which of vllm-ascend's three layouts of an MLA page a server gets, and what it is called in a handshake.

Pages travel as raw bytes, and two of the layouts have the same length, so peers must compare them.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.kv_cache_interface import KVCacheConfig, MambaSpec
from vllm_ascend.ascend_config import get_ascend_config
from vllm_ascend.attention import utils as attention
from vllm_ascend.device.device_config import get_ascend_device_type
from vllm_ascend.device.hardware_profile import HardwareCapability, get_current_hardware_profile

from vllm_ascend_k3.kv_transfer import is_our_handoff
from vllm_ascend_k3.kv_transfer.settings import Settings

ADVICE = 'Set "flash_mla": false in kv_connector_extra_config on both sides'

_stock_supports = attention.supports_component_major_mla_pd


def allow_flash_mla() -> None:
    """Before a model is built. vllm-ascend allows it only with connectors that it knows by name."""
    attention.supports_component_major_mla_pd = _supports


def _supports(config: Any) -> bool:
    """A MultiConnector is left to vllm-ascend, which keeps FlashMLA off beside its store."""
    if not is_our_handoff(config.kv_transfer_config):
        return bool(_stock_supports(config))
    has_flash_mla = get_current_hardware_profile().supports(HardwareCapability.MLA_FLASH)
    return bool(has_flash_mla) and Settings.of(config).flash_mla


def device_layout() -> str:
    """The part of a layout's name that is known without a model."""
    order = "NZ" if get_ascend_config().enable_kv_nz else "ND"
    return f"vllm-ascend {get_ascend_device_type().name} {order}"


def page_layout(shapes: Sequence[Sequence[int]]) -> str:
    """From the shapes of a layer's views, as a worker describes them to its peers."""
    if len(shapes) > 1:
        return "separate"  # The latent and the rotary part lie in two tensors.
    # A flat page has all its latents, and then all its rotary parts. FlashMLA's has both, token by token.
    return "component-major" if len(shapes[0]) == 1 else "token-fused"


def target_layout(cache: KVCacheConfig, workers: Iterable[Any]) -> str:
    """That of the first MLA layer. A draft's layers come after the target's, and may have another."""
    shapes = {
        name: shapes
        for worker in workers
        for name, group, shapes in zip(
            worker.layer_names, worker.group_indices, worker.block_shapes, strict=True
        )
        if not isinstance(cache.kv_cache_groups[group].distinct_specs[0], MambaSpec)
    }
    return page_layout(shapes[min(shapes, key=extract_layer_index)])
