"""Chat requests with images, and replies that follow a script."""

import torch
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from tests.support.serving import Completion
from vllm_ascend_k3.fixtures.multimodal import image_part


def user(*parts):
    """A message of texts and PIL images."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else image_part(part) for part in parts
    ]
    return {"role": "user", "content": content}


def chat(server, *parts, max_tokens=8, **options):
    body = {"messages": [user(*parts)], "max_tokens": max_tokens, "temperature": 0, "logprobs": True}
    reply = server.call(
        "/v1/chat/completions", body | {"return_token_ids": True, "ignore_eos": True} | options
    )
    choice = reply["choices"][0]
    logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
    return Completion(reply["prompt_token_ids"], choice["token_ids"], logprobs, reply)


class Script(LogitsProcessor):
    """Makes the model write the tokens in a request's `vllm_xargs["script"]`."""

    def __init__(self, vllm_config, req_states):
        self.prompt_lengths, self.scripts = req_states.prompt_len, {}

    def add_request(self, req_idx, sampling_params):
        self.scripts[req_idx] = (sampling_params.extra_args or {}).get("script")
        return bool(self.scripts[req_idx])

    def apply(self, logits, ctx):
        for row, request, position in zip(logits, ctx.expanded_idx_mapping.tolist(), ctx.pos, strict=True):
            script, written = self.scripts[request], position + 1 - self.prompt_lengths.np[request]
            if script and 0 <= written < len(script):
                row.masked_fill_(torch.arange(len(row)) != script[written], -torch.inf)
        return logits
