"""The plugin's series on `/metrics`: its version, who serves each layer, and the backends' fallbacks."""

import asyncio
import logging
import math
import time
from collections import Counter
from functools import cache
from importlib import metadata
from typing import Any

from prometheus_client import Gauge

from vllm_ascend_k3 import build_info

logger = logging.getLogger("vllm.ascend_k3")

# Asking the workers lets the engine's queue of steps run empty, and some routers scrape many times a second.
_REFRESH_SECONDS = 10
# An engine answers between two steps. After that long, a scrape gets the values that the last one got.
_WAIT_SECONDS = 1

_SERIES = {
    "info": ("The version of vllm-ascend-k3. Always 1.", ["version", "commit"]),
    "layer_info": (
        "Who serves each layer that vllm-ascend-k3 can replace. Always 1.",
        ["engine", "model", "layer", "served_by", "wanted"],
    ),
    "backend_fallbacks": (
        "Calls since the start that ran on this backend because a better one could not serve them.",
        ["engine", "operator", "backend"],
    ),
}


@cache
def _gauge(name: str) -> Gauge:
    """Gauges, because each of several API servers reads the same totals from the workers."""
    return Gauge(f"vllm:k3_{name}", *_SERIES[name], multiprocess_mode="mostrecent")


class Metrics:
    """Middleware, since vLLM's statistics have no room for a worker's own."""

    def __init__(self, app: Any) -> None:
        self.app = app
        self._refresh: asyncio.Task[None] | None = None
        self._refreshed_at = -math.inf
        _gauge("info").labels(metadata.version("vllm-ascend-k3"), build_info.commit() or "").set(1)

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "http" and scope["path"].rstrip("/").endswith("/metrics"):
            is_idle = self._refresh is None or self._refresh.done()
            if is_idle and time.monotonic() - self._refreshed_at > _REFRESH_SECONDS:
                self._refresh = asyncio.create_task(self._ask_workers(scope["app"].state))
                await asyncio.wait([self._refresh], timeout=_WAIT_SECONDS)
        await self.app(scope, receive, send)

    async def _ask_workers(self, state: Any) -> None:
        try:
            client = state.engine_client.engine_core
            engines = await client.call_utility_all_async("collective_rpc", "k3_status")
        except Exception as error:  # vLLM's own series must still be served.
            logger.debug("The workers did not give their status: %s", error)
            return
        finally:
            self._refreshed_at = time.monotonic()
        for engine, workers in zip(client.engine_ranks_managed, engines, strict=True):
            fallbacks: Counter[tuple[str, str]] = Counter()
            for worker in workers:
                for model, layer, served_by, wanted in worker["layers"]:
                    _gauge("layer_info").labels(engine, model, layer, served_by, str(wanted).lower()).set(1)
                for operator, backend, calls in worker["fallbacks"]:
                    fallbacks[operator, backend] += calls
            for labels, calls in fallbacks.items():
                _gauge("backend_fallbacks").labels(engine, *labels).set(calls)
