"""What each pipe did in the twin's last launch, summed over the cores."""

import ctypes
from collections import namedtuple

from vllm_ascend_k3.twin import runtime

PipeCount = namedtuple("PipeCount", "instructions bytes_read bytes_written")


def last_pipe_counts():
    counts = (ctypes.c_uint64 * 3 * len(runtime.PIPES))()
    runtime.library().twinLastTally(counts)
    return {pipe: PipeCount(*count) for pipe, count in zip(runtime.PIPES, counts, strict=True)}
