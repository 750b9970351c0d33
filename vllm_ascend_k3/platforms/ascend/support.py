"""What the plugin supports on Ascend, and which of its layers are wanted. Loads neither torch nor vLLM."""

from collections.abc import Sequence
from importlib import metadata
from typing import Any

from vllm_ascend_k3 import envs, npu_package

# Exact, because `patches` overrides private methods.
VERSIONS = {"vllm": "0.35.0", "vllm-ascend": "0.35.0rc1"}
CHIPS = ("A3", "A5")
MODEL_TYPE = "kimi_linear"
_PACKAGES = ("vllm", "vllm-ascend", "torch", "torch-npu", "triton", "triton-ascend", "transformers")

OFF_SWITCH = f"{envs.LAYERS}=none"
DEFAULT_LAYERS = (
    "kda",
    "mla_prolog",
    "state_copy",
    "kda_sublayer",
    "attn_residual",
    "moe_front",
    "shared_experts",
    "moe_tail",
)
# vllm-ascend has fused operators for the others, so they are ours only when asked for.
LAYERS = (*DEFAULT_LAYERS, "situ", "expert_ffn", "router", "mla_decode")


def is_off() -> bool:
    return envs.get(envs.LAYERS).strip() == "none"


def wanted_layers() -> tuple[str, ...]:
    return parse_layers(envs.get(envs.LAYERS))


def parse_layers(setting: str) -> tuple[str, ...]:
    """Raises ValueError for a misspelt setting."""
    setting = setting.strip()
    if setting in ("none", "stock"):
        return ()
    listed, added, removed = _entries(setting)
    if not listed | added | removed <= set(LAYERS) or (listed and added | removed) or added & removed:
        expected = (
            f"stock, none, some of {','.join(LAYERS)}, or changes to the defaults, such as +router,-moe_tail,"
            " in which each name has one sign"
        )
        raise ValueError(f"{envs.LAYERS}: got {setting!r}, expected {expected}")
    names = listed or {*DEFAULT_LAYERS, *added} - removed
    # In one order and once each, since two of them change the same module.
    return tuple(name for name in LAYERS if name in names)


def _entries(setting: str) -> tuple[set[str], set[str], set[str]]:
    """The names with no sign, with a plus and with a minus."""
    entries = {entry.strip() for entry in setting.split(",")} - {""}
    added, removed = ({entry[1:] for entry in entries if entry[0] == sign} for sign in "+-")
    return {entry for entry in entries if entry[0] not in "+-"}, added, removed


def added_layers(setting: str) -> set[str]:
    """Those with a plus. They run where a default would be left out, and may still fall back."""
    return _entries(setting)[1]


def listed_layers(setting: str) -> tuple[str, ...]:
    """Those of a plain list."""
    return parse_layers(setting) if _entries(setting)[0] else ()


def named_layers() -> tuple[str, ...]:
    """Those that the user has listed, and which therefore may not fall back."""
    return listed_layers(envs.get(envs.LAYERS))


def cannot_serve(layers: Sequence[str], reason: str) -> ValueError:
    return ValueError(
        f"{envs.LAYERS} names {', '.join(layers)}, which vllm-ascend-k3 cannot serve, because {reason}."
        " Take that out of the list, or unset the variable, and vllm-ascend serves it."
    )


def installed_versions() -> dict[str, str | None]:
    versions = {package: installed_version(package) for package in ("vllm-ascend-k3", *_PACKAGES)}
    return versions | {"CANN": npu_package.cann_version(), "driver": npu_package.driver_version()}


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def version_problem(*packages: str) -> str:
    for package in packages or VERSIONS:
        found = installed_version(package)
        # vLLM's builds for other devices end in a tag such as +empty.
        if found is None or found.partition("+")[0] != VERSIONS[package]:
            return f"the plugin is tested with {package} {VERSIONS[package]}, and found {found or 'none'}"
    return ""


def built_chip() -> str:
    """The chip that vllm-ascend is built for. Its workers refuse any other, and asking starts no device."""
    from vllm_ascend.device.device_config import get_ascend_device_type

    return str(get_ascend_device_type().name).lstrip("_")


def chip_problem(chip: str) -> str:
    if chip in CHIPS:
        return ""
    return f"the plugin runs on {' and '.join(CHIPS)}, and this vllm-ascend is built for {chip}"


def other_model(text_config: Any) -> str:
    """Why this is neither K3 nor K3.1, or "". Their relatives share its architectures' names."""
    if text_config.model_type != MODEL_TYPE:
        return f"this is a {text_config.model_type} model"
    if getattr(text_config, "attn_res_block_size", None) is None:
        return "this is Kimi Linear"
    return ""


def is_k31(text_config: Any) -> bool:
    return getattr(text_config, "dsa_config", None) is not None or getattr(text_config, "is_kimi_k31", False)
