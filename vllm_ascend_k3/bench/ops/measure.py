"""Times work on a real device."""

import functools
import importlib
import importlib.util
import platform
import statistics
import time
from collections.abc import Callable, Sequence

import torch

REPEATS = 25
MOST_CALLS = 256
# Several times any device's L2.
_FLUSH_BYTES = 1 << 30
# A large product lowers a GPU's clock. On an H200 it was back within half of this.
_REST_SECONDS = 1.0
_GRAPHS = {"cuda": "CUDAGraph", "npu": "NPUGraph"}


@functools.cache
def accelerator() -> str | None:
    if importlib.util.find_spec("torch_npu"):
        importlib.import_module("torch_npu")
    return next(
        (name for name in _GRAPHS if hasattr(torch, name) and getattr(torch, name).is_available()), None
    )


def device_name(device: str) -> str:
    return f"{platform.machine()} CPU" if device == "cpu" else getattr(torch, device).get_device_name()


def median_us(run: Callable[[], object], device: str, *, graph: bool = True) -> float:
    """On an accelerator: between two events, with L2 emptied first and, if `graph`, as a graph's replay."""
    run()
    if device == "cpu":
        return statistics.median(_wall_us(run) for _ in range(3))
    module = getattr(torch, device)
    module.synchronize()
    if graph:
        captured = getattr(module, _GRAPHS[device])()
        with module.graph(captured):
            run()
        run = captured.replay
    # Reading leaves nothing to write back, and takes long enough for the host to queue what follows.
    flush = torch.zeros(_FLUSH_BYTES // 4, device=device)
    pairs = [(module.Event(enable_timing=True), module.Event(enable_timing=True)) for _ in range(REPEATS)]
    for start, end in pairs:
        flush.sum()
        start.record()
        run()
        end.record()
    module.synchronize()
    return 1000 * statistics.median(start.elapsed_time(end) for start, end in pairs)


def each_us(runs: Sequence[Callable[[], object]], device: str, *, graph: bool = True) -> float:
    """The share of one, run back to back. All results are held, so that none reuses another's memory."""
    return median_us(lambda: [run() for run in runs], device, graph=graph) / len(runs)


@functools.cache
def peaks(device: str, calls: int = 1) -> tuple[float, float, float]:
    """As the model's, but measured: by the smallest launch, a large copy and a large matrix product."""
    size, side, dtype = (1 << 27, 1024, torch.float32) if device == "cpu" else (1 << 30, 8192, torch.bfloat16)
    source, target = torch.ones(2, size // 4, device=device)
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    rates = (
        each_us([target[:1].zero_] * calls, device),
        # A kernel, since a graph runs a large `copy_` a fifth slower.
        2 * size / median_us(lambda: torch.neg(source, out=target), device),
        2 * side**3 / median_us(lambda: matrix @ matrix, device),
    )
    if device != "cpu":
        time.sleep(_REST_SECONDS)
    return rates


def _wall_us(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return 1e6 * (time.perf_counter() - start)
