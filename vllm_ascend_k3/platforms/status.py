"""What a worker reports of itself, for `/metrics` and `LaunchCounts`. It is the same on both platforms."""

from typing import Any

from vllm_ascend_k3.ops import dispatch

# On Ascend, by model and layer: who serves it, and whether it was wanted. Building a model fills this in.
layers: dict[tuple[str, str], tuple[str, bool]] = {}


class WorkerStatus:
    def launch_counts(self) -> list[dict[str, str | int]]:
        """How often each operator has run in this worker, by backend."""
        return [
            {"operator": operator, "backend": backend, "calls": calls}
            for (operator, backend), calls in dispatch.launch_counts().items()
        ]

    def k3_status(self) -> dict[str, list[Any]]:
        fallbacks = dispatch.fallback_counts()
        return {
            "layers": [[*key, *value] for key, value in layers.items()],
            "fallbacks": [[*key, fallbacks.get(key, 0)] for key in dispatch.launch_counts()],
        }
