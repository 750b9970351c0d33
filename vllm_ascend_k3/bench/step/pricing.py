"""A launch's time: in the twin, else from a published timing of its kernel, else at its limit."""

from collections import Counter
from typing import Literal, NamedTuple

from vllm_ascend_k3.bench.step.records import Kernel, Launches, Step

Source = Literal["twin", "twin, older version", "published, older version", "limit"]

# vllm-ascend takes these from a build of flash-linear-attention-npu that we have not run. The twin has the
# same kernels from vllm-ascend 0.27.1rc1, and the published timings are some months older than that build.
_OLDER = ("fla_npu.chunk_kda_fwd", "fla_npu.recurrent_kda")


class Published(NamedTuple):
    """A timing, and the work of its call in the unit that a `Kernel` has it in."""

    time_us: float
    work: Literal["bytes", "operations"]
    amount: int


_STATE = 128 * 128
# By chip and operator. Both calls are larger than K3's, so a share of their time favours stock.
PUBLISHED = {
    # flash-linear-attention-npu, pull request 596: the single kernel, with 32 heads and 11,264 tokens.
    ("a5", "fla_npu.chunk_kda_fwd"): Published(3231.4, "operations", 7 * 32 * 11264 * _STATE),
    # Dawn952/kimi-k31-a5-analysis, data/kda-streams-20261113.json: 4 sequences of 4 tokens, with 96 heads.
    ("a5", "fla_npu.recurrent_kda"): Published(62.9, "bytes", 96 * ((4 + 16) * 4 * _STATE + 16 * 5 * 256)),
}


class Price(NamedTuple):
    time_us: float
    source: Source


def is_collective(kernel: Kernel) -> bool:
    """One that only communicates. Where a kernel also computes, that part has a price."""
    return bool(kernel.sent) and not kernel.operations


def limit_us(kernel: Kernel, step: Step) -> float:
    launch_us, bytes_per_us, operations_per_us = step.peaks
    return launch_us + max(kernel.bytes / bytes_per_us, kernel.operations / operations_per_us)


def price(kernel: Kernel, step: Step, *, older_at_limit: bool = False) -> Price:
    limit, is_older = Price(limit_us(kernel, step), "limit"), kernel.operator in _OLDER
    if is_older and older_at_limit:
        return limit
    if kernel.twin_us is not None:
        return Price(kernel.twin_us, "twin, older version" if is_older else "twin")
    if timing := PUBLISHED.get((step.chip, kernel.operator)):
        # Never more than was measured: a larger call may use the chip better.
        time_us = timing.time_us * min(getattr(kernel, timing.work) / timing.amount, 1)
        return max(Price(time_us, "published, older version"), limit)
    return limit


def by_source(launches: Launches, step: Step, *, older_at_limit: bool = False) -> dict[Source, float]:
    """The microseconds from each source, the largest first."""
    times: dict[Source, float] = {}
    for kernel, count in launches.items():
        if not is_collective(kernel):
            time_us, source = price(kernel, step, older_at_limit=older_at_limit)
            times[source] = times.get(source, 0) + count * time_us
    return dict(sorted(times.items(), key=lambda item: -item[1]))


def total_us(launches: Launches, step: Step, *, older_at_limit: bool = False) -> float:
    return sum(by_source(launches, step, older_at_limit=older_at_limit).values())


def of_group(launches: Launches, group: str) -> Launches:
    return Counter({kernel: count for kernel, count in launches.items() if kernel.group == group})
