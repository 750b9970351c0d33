"""A script that compiles each Triton kernel for Hopper, without a GPU."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from vllm_ascend_k3.ops.triton import settings

HOPPER = SimpleNamespace(major=9, shared_memory_per_block_optin=227 * 1024, multi_processor_count=132)
BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


def compile_kernels():
    """Prints the shared memory that each takes."""
    sys.path.insert(0, str(BENCHMARKS))
    from triton_launches import CHOSEN, cases_of, launch

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    torch.cuda.get_device_properties = lambda device: HOPPER
    run, shared = triton.JITFunction.run, []

    def compile_only(kernel, *arguments, **options):
        shared.append(
            (kernel.__name__, run(kernel, *arguments, **options | {"warmup": True}).metadata.shared)
        )

    triton.JITFunction.run = compile_only
    hopper = settings.settings_for(torch.device("cuda"))
    # Only a GPU has the fused prefill, other tiles for many heads, and another form for 16 steps.
    more = {"chunk_kda_fwd": "h96_t8192", "kda_decode": "b32_h6_t16_replay"}
    for case in cases_of(CHOSEN | {op: [*CHOSEN[op], name] for op, name in more.items()}):
        launch(case, hopper)
        if case.name == more["chunk_kda_fwd"]:
            launch(case, replace(hopper, hopper=False))
    json.dump(shared, sys.stdout)


if __name__ == "__main__":
    compile_kernels()
