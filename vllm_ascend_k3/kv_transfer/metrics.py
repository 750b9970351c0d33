"""Transfers and fallbacks in vLLM's log and Prometheus metrics, under the same names on every platform."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

PREFIX = "vllm:k3_transfer_"
FALLBACK_REASONS = (
    *("protocol", "model", "layout", "state_dtype", "draft", "ranks"),
    *("offer", "peer", "prompt", "transfer"),
)
_COUNTERS = {
    "tokens": "Prompt tokens whose state came from a prefill server.",
    "bytes": "Bytes read from prefill servers, over all ranks.",
    "failures": "Transfers between two ranks that failed or timed out.",
    "expired_leases": "Leases that ran out on this prefill server before decode had finished reading.",
}
_SECONDS_BUCKETS = [0.001 * 2**power for power in range(16)]


@dataclass
class Stats(KVConnectorStats):
    """`data` has the values of each event, by its name."""

    def reset(self) -> None:
        self.data.clear()

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> "Stats":
        for name, values in other.data.items():
            self.data[name] = [*self.data.get(name, ()), *values]
        return self

    def reduce(self) -> dict[str, int | float]:
        return {name: round(sum(values), 3) for name, values in self.data.items()}


class Events:
    """What has happened since vLLM last asked. Any thread may add to it."""

    def __init__(self) -> None:
        self._events: deque[tuple[str, float]] = deque()

    def add(self, name: str, value: float = 1) -> None:
        self._events.append((name, value))

    @contextmanager
    def reading(self, nbytes: int) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.add("seconds", time.perf_counter() - started)
        self.add("bytes", nbytes)

    def take(self) -> Stats | None:
        data: dict[str, list[float]] = {}
        while self._events:
            name, value = self._events.popleft()
            data.setdefault(name, []).append(value)
        return Stats(data) if data else None


class Metrics(KVConnectorPromMetrics):
    def __init__(self, config: Any, types: Any, labels: list[str], engines: dict[int, list[object]]) -> None:
        super().__init__(config, types, labels, engines)
        counters = {name: self._counter_cls(PREFIX + name, text, labels) for name, text in _COUNTERS.items()}
        fallbacks = self._counter_cls(
            PREFIX + "fallbacks", "Handoffs that decode prefilled by itself.", [*labels, "reason"]
        )
        seconds = self._histogram_cls(
            PREFIX + "seconds", "Time of one rank's read from another.", labels, buckets=_SECONDS_BUCKETS
        )
        self._record = {
            engine: {
                "seconds": seconds.labels(*values).observe,
                **{name: counter.labels(*values).inc for name, counter in counters.items()},
                **{f"fallbacks_{why}": fallbacks.labels(*values, why).inc for why in FALLBACK_REASONS},
            }
            for engine, values in engines.items()
        }

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, values in transfer_stats_data.items():
            for value in values:
                self._record[engine_idx][name](value)
