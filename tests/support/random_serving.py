"""A server for a checkpoint of random weights, beside the float64 reference for it."""

import random
import re
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.support.k3_reference import ReferenceK3
from tests.support.random_k3 import PROLOG_SHAPE, write_checkpoint
from tests.support.serving import running
from vllm_ascend_k3.deploy.server import Server
from vllm_ascend_k3.platforms.host import launch_counts

SETUPS = {
    # Plain weights, the softplus gate and a channel-first conv state, to 1e-3 at every token.
    "torch": {
        "checkpoint": {"mxfp4": False, "kda": {"head_dim": 40, "gate_lower_bound": None}},
        "arguments": ["--dtype=float32"],
        "environment": {"VLLM_ASCEND_K3_BACKEND": "torch", "VLLM_SSM_CONV_STATE_LAYOUT": "DS"},
    },
    # MXFP4 on the twin. In bfloat16 a token may go to another expert, so the mean error is bounded.
    "ascendc": {
        "checkpoint": {"mxfp4": True, "kda": {"head_dim": 128, "short_conv_kernel_size": 4}, **PROLOG_SHAPE},
        "arguments": [],
        "environment": {},
    },
}


@dataclass
class Deployment:
    backend: str
    server: Server
    reference: ReferenceK3
    block: int

    def assert_right(self, *completions):
        errors = [completion.errors(self.reference) for completion in completions]
        if self.backend == "torch":
            assert torch.cat(errors).max() < 1e-3
        else:
            assert torch.cat(errors).mean() < 0.03
            assert max(error.median() for error in errors) < 0.05

    def launch_rows(self):
        return self.server.call(launch_counts.PATH)

    def launches(self):
        return {(row["operator"], row["backend"]) for row in self.launch_rows()}


@contextmanager
def deploy(folder, backend, arguments, shape=(), **environment):
    setup = SETUPS[backend]
    write_checkpoint(folder, **setup["checkpoint"] | dict(shape))
    arguments = [
        *launch_counts.SERVE_ARGUMENTS,
        "--enable-prompt-tokens-details",
        *setup["arguments"],
        *arguments,
    ]
    environment |= {"PYTHONPATH": str(Path(__file__).parents[2]), **setup["environment"]}
    with running(folder, *arguments, **environment) as server:
        block = int(re.search(r"kv lcm block sizes (\d+)", server.log())[1])
        yield Deployment(backend, server, ReferenceK3(folder), block)


def tokens(length, seed):
    return random.Random(f"{length} {seed}").choices(range(256), k=length)
