"""Runs a scaled-down recipe, and checks its outputs and that each of its features did its work."""

import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any, NamedTuple

from vllm_ascend_k3 import envs
from vllm_ascend_k3.deploy.server import Server, samples, serve
from vllm_ascend_k3.fixtures.multimodal import image_part, random_image
from vllm_ascend_k3.recipes.fit import fit
from vllm_ascend_k3.recipes.launching import Running, running
from vllm_ascend_k3.recipes.scale_down import SMALL, scaled_down
from vllm_ascend_k3.recipes.schema import Recipe
from vllm_ascend_k3.recipes.sizes import sizes_of

KNOWN = 'The "if" statement is used for', " conditional exe"
# Of the mean distance between log probabilities, in bfloat16.
TOLERANCE = 0.03

_TEXT = "\n".join(topics.values()).encode()  # What the demo model recites. A token is a byte.
_SHORT = [list(KNOWN[0].encode()), *(list(_TEXT[at : at + 60]) for at in range(5000, 300_000, 60_000))]


class Check(NamedTuple):
    passed: bool
    subject: str
    finding: str


class Rehearsal:
    def __init__(self, recipe: Recipe, deployment: Running, plain: Server) -> None:
        """`plain` has the same checkpoint in one process, with no draft and no cache."""
        self.recipe, self.deployment, self.plain = recipe, deployment, plain
        self.servers = [server for servers in deployment.servers.values() for server in servers]
        self.decoders = deployment.servers.get("decode") or self.servers
        self.prefills = deployment.servers.get("prefill") or self.servers

    def checks(self) -> Iterator[Check]:
        recipe, sizes = self.recipe, sizes_of(self.recipe)
        fits = {kind: fit(recipe, kind, sizes) for kind in recipe.roles}
        with ThreadPoolExecutor(len(_SHORT)) as pool:
            replies = list(pool.map(lambda prompt: self._complete(prompt, 16), _SHORT))
        yield Check(
            replies[0]["text"] == KNOWN[1], "known text", f"{KNOWN[0]!r} goes on {replies[0]['text']!r}"
        )
        yield self._agreement("a batch", _SHORT, replies)
        if recipe.draft and recipe.draft.kind != "ngram":
            yield self._drafts()

        # Past a block's end, and more often than there are engines, so that one of them sees it twice.
        first = recipe.roles.get("prefill") or recipe.roles["both"]
        long = list(_TEXT[9000:][: max(found.hit_tokens for found in fits.values()) + 30])
        prompts = [long] * (first.count * first.dp + 1)
        before = [_total([server], "prompt_tokens") for server in self.prefills]
        yield self._agreement("a long prompt", prompts, [self._complete(prompt, 8) for prompt in prompts])
        if recipe.draft and recipe.draft.kind == "ngram":
            yield self._drafts()
        if first.options.enable_prefix_caching:
            hits = _total(self.prefills, "prefix_cache_hits")
            yield Check(hits > 0, "prefix cache", f"{hits:.0f} tokens were not computed again")
        if first.apis > 1 and recipe.router.policy == "cache_aware":
            chosen = sum(
                _total([x], "prompt_tokens") > old for x, old in zip(self.prefills, before, strict=True)
            )
            finding = f"{len(prompts)} requests with one prefix went to {chosen} of {first.apis} servers"
            yield Check(chosen == 1, "router", finding)
            # The router has kept them from the others, which may have had no request at all.
            replies = [self._complete(long, 8, server) for server in self.prefills]
            yield self._agreement("each server", [long] * len(replies), replies)
        if recipe.store and first.count * first.dp > 1:
            hits = _total(self.prefills, "external_prefix_cache_hits")
            yield Check(hits > 0, "store", f"{hits:.0f} tokens came from another engine's prefill")
        if "decode" in recipe.roles:
            moved, prompted = (_total(self.decoders, x) for x in ("k3_transfer_tokens", "prompt_tokens"))
            redone = _total(self.decoders, "k3_transfer_fallbacks")
            finding = f"{moved:.0f} of {prompted:.0f} prompt tokens came by transfer; {redone:.0f} fallbacks"
            yield Check(moved > 0 and not redone, "handoff", finding)
        if not any(role.options.language_model_only for role in recipe.roles.values()):
            yield self._image()
        yield self._engines()
        for kind, found in fits.items():
            info, *_ = samples(self.deployment.servers[kind][0].text("/metrics"), "vllm:cache_config_info")
            allocated = float(info.labels["kv_cache_max_concurrency"])
            finding = (
                f"{found.requests:.2f} requests by `fit`, and {allocated:.2f} by vLLM, in {kind}'s cache"
            )
            yield Check(abs(found.requests / allocated - 1) <= 0.02, "memory", finding)

    def _complete(self, prompt: list[int], tokens: int, server: Server | None = None) -> Any:
        body = {"prompt": prompt, "max_tokens": tokens, "logprobs": 0, "return_token_ids": True}
        return (server or self.deployment.front).call("/v1/completions", body | {"temperature": 0})[
            "choices"
        ][0]

    def _agreement(self, subject: str, prompts: list[list[int]], replies: list[Any]) -> Check:
        """The plain server scores the very tokens that were chosen, so a near tie does no harm."""
        errors, scores = [], {}
        for prompt, reply in zip(prompts, replies, strict=True):
            if (tokens := (*prompt, *reply["token_ids"])) not in scores:
                body = {"prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0}
                scores[tokens] = self.plain.call("/v1/completions", body)["choices"][0]["prompt_logprobs"]
            pairs = zip(reply["token_ids"], reply["logprobs"]["token_logprobs"], strict=True)
            rows = scores[tokens][len(prompt) :]
            errors += [
                abs(row[str(token)]["logprob"] - got) for (token, got), row in zip(pairs, rows, strict=True)
            ]
        mean = fmean(errors)
        finding = f"{len(errors)} log probabilities are {mean:.4f} from a plain server's (limit {TOLERANCE})"
        return Check(mean < TOLERANCE, subject, finding)

    def _drafts(self) -> Check:
        steps, accepted = (
            _total(self.decoders, f"spec_decode_num_{x}") for x in ("drafts", "accepted_tokens")
        )
        length = 1 + accepted / max(steps, 1)
        # An untrained draft, or one in the wrong basis, gives little more than 1.
        least = 1 if self.recipe.draft and self.recipe.draft.kind == "ngram" else 1.3
        return Check(
            steps > 0 and length >= least, "draft", f"a step gave {length:.2f} tokens (at least {least})"
        )

    def _image(self) -> Check:
        """The tower is random, so the reply means nothing, but it must be the one for this image."""

        def reply(server: Server, seed: int) -> dict[str, float]:
            body = {
                "messages": [{"role": "user", "content": [image_part(random_image(seed))]}],
                "max_tokens": 4,
                "temperature": 0,
                "logprobs": True,
                "top_logprobs": 20,
                "return_tokens_as_token_ids": True,
            }
            first = server.call("/v1/chat/completions", body)["choices"][0]["logprobs"]["content"][0]
            return {entry["token"]: entry["logprob"] for entry in first["top_logprobs"]}

        ours = reply(self.deployment.front, 0)
        same, other = (
            fmean(abs(logprob - theirs.get(token, min(theirs.values()))) for token, logprob in ours.items())
            for theirs in (reply(self.plain, 0), reply(self.plain, 1))
        )
        finding = f"the reply is {same:.3f} from a plain server's, and {other:.3f} from that to another image"
        return Check(same < other, "image", finding)

    def _engines(self) -> Check:
        counts = (samples(server.text("/metrics"), "vllm:prompt_tokens_total") for server in self.servers)
        served = sum(sample.value > 0 for engines in counts for sample in engines)
        engines = sum(role.count * role.dp for role in self.recipe.roles.values())
        return Check(served == engines, "engines", f"{served} of {engines} served requests")


@contextmanager
def rehearsal(recipe: Recipe, environment: Mapping[str, str]) -> Iterator[Rehearsal]:
    """The twin stands for the recipe's chip."""
    if recipe.chip != "host":
        environment = {**environment, envs.SOC: recipe.chip}
    with ExitStack() as stack:
        small = scaled_down(recipe, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        arguments = ["--trust-remote-code", "--no-enable-prefix-caching", "--kv-cache-memory-bytes=50000000"]
        arguments.append(f"--max-model-len={SMALL['max_model_len']}")
        plain = stack.enter_context(serve(Path(small.model.path), arguments, environment, forked=True))
        deployment = stack.enter_context(running(small, environment))
        plain.wait_until_ready()
        yield Rehearsal(small, deployment, plain)


def _total(servers: list[Server], counter: str) -> float:
    return sum(server.metric(f"vllm:{counter}_total") for server in servers)
