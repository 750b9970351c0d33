"""The interpreter accepts code that Triton's compiler refuses, so each kernel is also compiled for Hopper."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from vllm_ascend_k3.ops.triton import settings

HOPPER = SimpleNamespace(shared_memory_per_block_optin=227 * 1024, multi_processor_count=132)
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
    # Only a GPU has other tiles for many heads.
    for case in cases_of(CHOSEN | {"chunk_kda_fwd": [*CHOSEN["chunk_kda_fwd"], "h96_t8192"]}):
        launch(case, settings.settings_for(torch.device("cuda")))
    json.dump(shared, sys.stdout)


def test_every_kernel_compiles_for_hopper_and_fits_its_shared_memory():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", "from tests.ut.ops.test_triton_compiles import *; compile_kernels()"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shared = json.loads(done.stdout)
    assert {name for name, _ in shared} == {
        *("prepare", "summarise", "scan", "recur", "decode", "convolve_chunks", "normalise", "mix"),
        *("activate", "route", "count", "place", "combine", "move", "share_out", "merge"),
    }
    assert max(size for _, size in shared) <= HOPPER.shared_memory_per_block_optin
