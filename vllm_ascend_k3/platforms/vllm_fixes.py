"""Faults of vLLM itself that a K3 server's clients meet. They are fixed whoever serves the layers."""

from functools import cache
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.platforms import current_platform

from vllm_ascend_k3 import envs
from vllm_ascend_k3.platforms import host
from vllm_ascend_k3.platforms.ascend import support
from vllm_ascend_k3.platforms.structured_outputs import constrain_plain_prompts
from vllm_ascend_k3.platforms.vllm_patches import add_middleware, after_config_check


@cache  # vLLM may call a plugin twice.
def register() -> None:
    """Both need private parts of vLLM, and nothing of vllm-ascend."""
    is_known = envs.skips_version_check() or not support.version_problem("vllm")
    if not is_known or not (host.is_active() or current_platform.device_type == "npu"):
        return
    constrain_plain_prompts()
    after_config_check(support.MODEL_TYPE, _close_scaling)


def _close_scaling(config: Any) -> None:
    if not config.parallel_config.enable_elastic_ep:
        add_middleware(f"{__name__}.{NoScaling.__name__}")


class NoScaling:
    """Closes the one route of a default server that administers it.

    vLLM offers it even if the server cannot scale. It then replaces its metrics with empty ones, for as many
    engines as the client has named, before it refuses.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # vLLM's pattern for a route also matches it before a newline.
        is_closed = scope["type"] == "http" and scope["path"].rstrip().endswith("/scale_elastic_ep")
        await (JSONResponse({"detail": "Not Found"}, 404) if is_closed else self.app)(scope, receive, send)
