"""A checkpoint is inspected and sized where neither torch nor vLLM is installed."""

import subprocess
import sys

SCRIPT = """
import sys
heavy = "torch", "vllm", "numpy", "safetensors", "compressed_tensors", "filelock", "tqdm"
sys.modules.update(dict.fromkeys(heavy))
from vllm_ascend_k3.cli import main

out, *folders = sys.argv[1:]
for folder in folders:
    assert main(["checkpoint", "inspect", folder, "--checksums"]) == 0
    settings = f"model.path={folder}", "roles.both.tp=1", "options.max_model_len=1024"
    assert main(["recipe", "fit", "a3-1node", *(f"--set={setting}" for setting in settings)]) == 0
assert main(["recipe", "fit", "a3-4node-gqa"]) == 0
assert main(["checkpoint", "shrink", folder, out]) == 1
"""


def test_inspect_and_fit_take_every_scheme_without_torch(stored, tmp_path):
    folders = [stored("w4a8", rotate=True), *map(stored, ("w4a8-mxfp", "w4a16", "fp8"))]
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT, tmp_path / "out", *folders], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert "`shrink` needs torch" in run.stderr
