"""The interpreter accepts code that Triton's compiler refuses, so each kernel is also compiled for Hopper."""

import json
import os
import subprocess
import sys

from tests.support.ops import hopper


def test_every_kernel_compiles_for_hopper_and_fits_its_shared_memory():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", hopper.__name__]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shared = json.loads(done.stdout)
    assert {name for name, _ in shared} == {
        *("plan", "fused", "prepare", "summarise", "scan"),
        *("recur", "decode", "convolve_chunks", "normalise", "mix"),
        *("activate", "route", "count", "place", "combine", "move", "share_out", "merge"),
        *("replay", "share_out_wide"),
    }
    assert max(size for _, size in shared) <= hopper.HOPPER.shared_memory_per_block_optin
    # Two programs share a multiprocessor's 228 KiB, of which the driver takes 1 KiB for each.
    assert max(size for name, size in shared if name == "replay") <= 113 * 1024
