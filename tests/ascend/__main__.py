"""Runs pytest on a mocked NPU: `python -m tests.ascend a3|a5 [--pinned] [pytest's arguments]`.

With --pinned, torch and transformers have the versions that vllm-ascend pins.
"""

import os
import sys

from tests.support.ascend import environment

if len(sys.argv) < 2 or sys.argv[1] not in environment.CHIPS:
    sys.exit(__doc__)
chip, *arguments = sys.argv[1:]
if "--pinned" in arguments:
    arguments.remove("--pinned")
    os.environ[environment.PINNED_VARIABLE] = "1"
command = [sys.executable, "-m", "pytest", "-o", "testpaths=tests/ascend", *arguments]
os.execve(sys.executable, command, environment.variables(chip))
