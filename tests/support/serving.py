"""Servers for the tests, and completions with their distance from the reference."""

import os
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import torch

from vllm_ascend_k3 import envs
from vllm_ascend_k3.deploy.server import serve
from vllm_ascend_k3.platforms import host

CHECKS = "VLLM_ASCEND_K3_TWIN_CHECKS"


def user_environment():
    """This process's environment, less what the tests and an in-process vLLM have added."""
    added = ("VLLM_", "TRITON_", "CUDA_VISIBLE_DEVICES", "OMP_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(added)}
    if not host.is_wanted():  # There is a GPU, or vllm-ascend.
        environment |= {envs.PLATFORM: "host", "VLLM_PLUGINS": host.PLUGIN_NAME}
    return environment | {CHECKS: os.environ[CHECKS]}


@contextmanager
def running(model, *arguments, forked=True, **environment):
    with (
        patch.dict(os.environ, user_environment(), clear=True),
        serve(model, arguments, environment, forked=forked) as server,
    ):
        server.wait_until_ready()
        yield server


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        return reply.read().decode()


@dataclass
class Completion:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]  # Of the prompt from its second token, if asked for, then of `tokens`.
    reply: dict

    @property
    def text(self):
        return self.reply["choices"][0]["text"]

    @property
    def cached_tokens(self):
        return self.reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def errors(self, reference):
        sequence = self.prompt + self.tokens
        expected = reference.logprobs(sequence[:-1])[range(len(sequence) - 1), sequence[1:]]
        return (expected[-len(self.logprobs) :] - torch.tensor(self.logprobs)).abs()


def complete(server, prompt, max_tokens=8, **options):
    prompt = list(prompt.encode()) if isinstance(prompt, str) else prompt
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "logprobs": 0}
    reply = server.call("/v1/completions", body | {"return_token_ids": True, "ignore_eos": True} | options)
    choice = reply["choices"][0]
    scored = zip(prompt[1:], (choice["prompt_logprobs"] or [])[1:], strict=False)
    logprobs = [row[str(token)]["logprob"] for token, row in scored] + choice["logprobs"]["token_logprobs"]
    return Completion(prompt, choice["token_ids"], logprobs, reply)


def complete_together(server, requests):
    """Each request is a prompt and a number of tokens."""
    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(lambda request: complete(server, *request), requests))
