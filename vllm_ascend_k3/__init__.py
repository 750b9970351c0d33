"""Kimi K3 on Ascend NPUs, as a vLLM plugin.

vLLM imports this module in each of its processes, on every platform, so it loads
neither torch nor vLLM until one of the two entry points below is called.
"""

from vllm_ascend_k3 import envs, npu_package

__version__ = "0.2.0.dev0"

npu_package.add_to_path_unless_off()


def select_platform() -> str | None:
    """The `vllm.platform_plugins` entry point: the host platform, where it applies."""
    from vllm_ascend_k3.platforms import host

    npu_package.remove_from_path_unless_used()
    return host.activate() if host.is_wanted() else None


def register() -> None:
    """The `vllm.general_plugins` entry point. Other platforms only gain connectors to choose from."""
    from vllm_ascend_k3 import kv_transfer
    from vllm_ascend_k3.platforms import ascend, host, vllm_fixes

    npu_package.remove_from_path_unless_used()
    envs.register()
    kv_transfer.register()
    vllm_fixes.register()
    if host.is_active():
        host.register()
    elif ascend.is_active():
        ascend.register()
