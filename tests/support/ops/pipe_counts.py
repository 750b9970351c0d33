"""What each pipe did in the twin's last launch, summed over the cores."""

import ctypes
from collections import namedtuple

from vllm_ascend_k3.ops.ascendc import twin

PipeCount = namedtuple("PipeCount", "instructions bytes_read bytes_written")


def last_pipe_counts():
    counts = (ctypes.c_uint64 * 3 * len(twin.PIPES))()
    twin.open_runtime().twinLastTally(counts)
    return {pipe: PipeCount(*count) for pipe, count in zip(twin.PIPES, counts, strict=True)}
