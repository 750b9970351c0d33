"""The interpreter accepts code that Triton's compiler refuses, so each kernel is also compiled for Hopper."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from vllm_ascend_k3.bench.cases import CASES, Tensors
from vllm_ascend_k3.ops import dispatch
from vllm_ascend_k3.ops.backends import triton as backend
from vllm_ascend_k3.ops.backends.triton import settings

HOPPER = SimpleNamespace(shared_memory_per_block_optin=227 * 1024, multi_processor_count=132)
FORMS = ("b32_h6_t8", "b32_h6_t8_replay", "h96_t8192", "w7168_t8192_add", "t8192")


def compile_kernels():
    """Prints the shared memory that each takes, in an operator's first case and in its other FORMS."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    torch.cuda.get_device_properties = lambda device: HOPPER
    settings.INTERPRETER = settings.settings_for(torch.device("cuda"))  # The tensors lie on the CPU.
    dispatch.launch = lambda operator, device, needs, *operands: getattr(backend, operator)(*operands)
    run, shared, seen = triton.JITFunction.run, [], set()

    def compile_only(kernel, *arguments, **options):
        shared.append(
            (kernel.__name__, run(kernel, *arguments, **options | {"warmup": True}).metadata.shared)
        )

    triton.JITFunction.run = compile_only
    for case in CASES:
        if hasattr(backend, case.op) and (case.op not in seen or case.name in FORMS):
            seen.add(case.op)
            work = case.work(Tensors("cpu", filled=False))
            work.function(**work.arguments)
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
