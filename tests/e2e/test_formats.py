"""Served formats against a float64 model that rounds alike. `make formats` runs every pair."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.formats import SERVED, SHAPE, quantized
from tests.support.k3_reference import ReferenceK3
from tests.support.random_k3 import write_checkpoint
from tests.support.serving import complete, running
from vllm_ascend_k3.cli import main
from vllm_ascend_k3.fixtures import MODEL
from vllm_ascend_k3.platforms.host import launch_counts

# The arguments, and the ranks that share a dense matrix and a routed expert's.
PARALLEL = {
    "tp1": ([], 1, 1),
    "tp2": (["--tensor-parallel-size=2"], 2, 2),
    "ep2": (["--tensor-parallel-size=2", "--enable-expert-parallel"], 2, 1),
}
SMALL = ["--kv-cache-memory-bytes=50000000", "--max-model-len=256"]
# These cover each kind of activation and each way to share. The other pairs are marked `long`.
ALWAYS = ["w4a8-tp2", "w4a8-mxfp-quarot-ep2", "w8a8-in-part-tp1", "fp8-at-load-tp1"]
MATRIX = [
    pytest.param(format, parallel, marks=() if f"{format}-{parallel}" in ALWAYS else pytest.mark.long)
    for format in SERVED
    for parallel in PARALLEL
]


@pytest.mark.parametrize(("format", "parallel"), MATRIX)
def test_log_probabilities_match_the_definition(tmp_path, format, parallel):
    served, (arguments, ranks, expert_ranks) = SERVED[format], PARALLEL[parallel]
    model = served.write(write_checkpoint(tmp_path, mxfp4=False, **SHAPE), tmp_path / "quantized")
    prompts = [random.Random(seed).choices(range(256), k=4) for seed in range(48)]
    arguments = [*arguments, *served.arguments, *SMALL, "--dtype=float32"]
    with running(model, *arguments, VLLM_ASCEND_K3_BACKEND="torch") as server, ThreadPoolExecutor(48) as pool:
        completions = list(pool.map(lambda prompt: complete(server, prompt, 3, prompt_logprobs=0), prompts))

    reference = ReferenceK3(model, ranks=ranks, expert_ranks=expert_ranks, **served.reference)
    errors = torch.stack([completion.errors(reference) for completion in completions])
    if not any(reference.activations.values()):
        assert errors.max() < 1e-4
        return
    # Now and then float32 and float64 put an activation on two sides of a rounding boundary. The rest of
    # that sequence then differs as if it were rounded at random, so the sequences are many and short.
    assert (errors.amax(dim=1) < 1e-4).sum() >= 32
    reference.activations = {}
    unrounded = torch.stack([completion.errors(reference) for completion in completions])
    assert unrounded.amax(dim=1).min() > 1e-3
    assert errors.mean() < unrounded.mean() / 4


@pytest.mark.parametrize(
    ("format", "chip", "operators"),
    [("w4a8", "a3", {"dequant_situ_quant", "mla_prolog_v3"}), ("w4a8-mxfp", "a5", {"situ_mx_quant"})],
)
def test_the_rotated_demo_model_recites_through_the_kernels(tmp_path, format, chip, operators):
    model = quantized(MODEL, tmp_path / format, format, rotate=True)
    with running(model, *launch_counts.SERVE_ARGUMENTS, *SMALL, VLLM_ASCEND_K3_SOC=chip) as server:
        completion = complete(server, 'The "if" statement is used for', 16, prompt_logprobs=0)
        launches = server.call(launch_counts.PATH)
    assert completion.text == " conditional exe"
    assert completion.errors(ReferenceK3(model)).mean() < 0.03
    assert {row["operator"] for row in launches if row["backend"] == "ascendc"} >= operators


def test_a_shrunk_checkpoint_serves(tmp_path):
    source, small = quantized(MODEL, tmp_path / "w4a16", "w4a16"), tmp_path / "small"
    assert main(["checkpoint", "shrink", str(source), str(small), "--layers=2", "--experts=3"]) == 0
    with running(small, *SMALL, "--dtype=float32") as server:
        completion = complete(server, "The while statement", prompt_logprobs=0)
    assert completion.errors(ReferenceK3(small)).max() < 1e-3
