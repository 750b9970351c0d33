"""Deployments of the demo model in float32, and handoffs made by hand where a router would hide them."""

import os
import pydoc_data.topics
import re
import shutil
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file

from tests.support.k3_reference import ReferenceK3
from tests.support.serving import complete, user_environment
from vllm_ascend_k3.deploy.topology import Role, deployed
from vllm_ascend_k3.fixtures import MODEL
from vllm_ascend_k3.platforms.host import launch_counts

BLOCK = 128  # At TP1. A TP2 rank has half the state, and blocks of 64.
ARGUMENTS = [
    *launch_counts.SERVE_ARGUMENTS,
    "--worker-cls=tests.support.hostile_worker.HostileWorker",
    "--served-model-name=k3",
    "--dtype=float32",
    "--enable-prompt-tokens-details",
    "--max-model-len=2048",
    "--max-num-seqs=16",
    "--kv-cache-memory-bytes=128M",
]
ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[2]), "VLLM_ASCEND_K3_BACKEND": "torch"}
_TEXT = pydoc_data.topics.topics["specialnames"].encode("ascii", "ignore")  # What the model recites.
_used = 0


def role(kind, *arguments, model=None, **settings):
    return Role(kind, [*ARGUMENTS, *arguments], settings, model)


@contextmanager
def deploy(*roles, store=False):
    with (
        patch.dict(os.environ, user_environment(), clear=True),
        deployed(MODEL, roles, ENVIRONMENT, store=store) as deployment,
    ):
        yield deployment


def fine_tuned(model, folder):
    """A copy under the same name, in which one small KDA matrix differs."""
    copy = shutil.copytree(model, folder / model.name)
    weights = load_file(model / "model.safetensors")
    weights["model.layers.1.self_attn.b_proj.weight"] *= -1
    save_file(weights, copy / "model.safetensors", {"format": "pt"})
    return copy


def send(server, signum):
    os.killpg(server.process.pid, signum)


def block_of(server):
    return int(re.search(r"kv lcm block sizes (\d+)", server.log())[1])


def new_prompt(length):
    """Tokens that no server has cached."""
    global _used
    _used += 13
    return list(_TEXT[_used : _used + length])


def offer(prefill, prompt, **options):
    body = {"prompt": prompt, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    return prefill.call("/v1/completions", body | options)["kv_transfer_params"]


def hand_over(prefill, decode, prompt, max_tokens=4):
    return complete(decode, prompt, max_tokens, kv_transfer_params=offer(prefill, prompt))


@cache
def _reference():
    return ReferenceK3(MODEL)


def assert_right(*completions):
    """Every token is the float64 reference's choice, with its log probability."""
    for done in completions:
        expected = _reference().logprobs(done.prompt + done.tokens[:-1])[-len(done.tokens) :]
        errors = expected.max(dim=-1).values - torch.tensor(done.logprobs)
        chosen = expected[range(len(done.tokens)), done.tokens] - torch.tensor(done.logprobs)
        assert max(errors.abs().max(), chosen.abs().max()) < 1e-3, f"a prompt of {len(done.prompt)} tokens"


@dataclass
class Counts:
    transferred: float
    computed: float
    fallbacks: float

    @classmethod
    def of(cls, *decodes, **reason):
        def total(name, **labels):
            return sum(server.metric(f"vllm:{name}_total", **labels) for server in decodes)

        computed = total("prompt_tokens_by_source", source="local_compute")
        return cls(total("k3_transfer_tokens"), computed, total("k3_transfer_fallbacks", **reason))

    def __sub__(self, other):
        return Counts(*(ours - vars(other)[name] for name, ours in vars(self).items()))


def wait_for(condition, what, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)


def assert_all_free(*servers, seconds=20):
    """Well within the default lease, so only a release can have done it."""
    for server in servers:
        wait_for(lambda s=server: s.metric("vllm:kv_cache_usage_perc") == 0, "the pool is free", seconds)
