"""Greedy completions with their log probabilities, from a vLLM server or from a router in front of some."""

import json
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
from pydantic import ValidationError
from yarl import URL

from vllm_ascend_k3.deploy.server import KEY_VARIABLE, samples
from vllm_ascend_k3.diagnostics.compare.record import TOP_TOKENS, Completion, first_problem
from vllm_ascend_k3.errors import CommandError

_CONNECT_TIMEOUT_S = 10


class Client:
    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        self.url, self._session = url, session
        self.model, self.max_model_len, self.is_router = "", 0, False

    async def identify(self, model: str | None) -> None:
        listing = await self._call("/v1/models")
        try:
            # A LoRA adapter has a parent and no length of its own.
            lengths = {card["id"]: card.get("max_model_len") for card in listing["data"]}
            self.max_model_len = min(filter(None, lengths.values()))
        except (AttributeError, LookupError, TypeError, ValueError):
            raise CommandError(f"{self.url}/v1/models does not answer as vLLM does") from None
        if model is not None and model not in lengths:
            raise CommandError(f"{self.url} serves {', '.join(lengths)}, and not {model}")
        self.model = model or next(iter(lengths))
        # vllm-router passes on neither this path nor /metrics.
        self.is_router = (await self._send("/version"))[0] != 200

    async def complete(
        self, prompt: str | list[int], max_tokens: int, *, score_prompt: bool = False, cache_salt: str = ""
    ) -> Completion:
        """Without a `cache_salt` it shares no cache with any other request, of this run or an earlier one."""
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "repetition_penalty": 1,
            "ignore_eos": True,
            "logprobs": TOP_TOKENS,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "cache_salt": cache_salt or secrets.token_hex(),
        }
        # Behind a router this would skip the handoff, and make a decode server prefill.
        if score_prompt and not self.is_router:
            body["prompt_logprobs"] = TOP_TOKENS
        reply = await self._call("/v1/completions", body)
        try:
            completion = _completion(reply)
        except ValidationError as error:
            raise CommandError(
                f"{self.url} gave unusable log probabilities: {first_problem(error)}"
            ) from None
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise CommandError(f"{self.url} gave no token ids or no log probabilities ({error!r})") from None
        if (count := len(completion.tokens) - completion.prompt_length) != max_tokens:
            raise CommandError(f"{self.url} gave {count} tokens where {max_tokens} were asked for")
        return completion

    async def prefix_cache_hits(self) -> int | None:
        """In tokens, since the server started. None if it does not say."""
        status, text = await self._send("/metrics")
        try:
            found = samples(text, "vllm:prefix_cache_hits_total") if status == 200 else []
        except ValueError:  # A proxy may answer every path with a page of its own.
            return None
        return round(sum(sample.value for sample in found)) if found else None

    async def _call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        status, text = await self._send(path, body)
        if status == 401:
            advice = f"check {KEY_VARIABLE}" if _api_key() else f"put its API key in {KEY_VARIABLE}"
            raise CommandError(f"{self.url} answered 401: {advice}")
        if status != 200:
            raise CommandError(f"{self.url}{path} answered {status}: {text[:300]!r}")
        try:
            return json.loads(text)
        except ValueError:
            raise CommandError(f"{self.url}{path} did not answer in JSON: {text[:100]!r}") from None

    async def _send(self, path: str, body: dict[str, Any] | None = None) -> tuple[int, str]:
        method = "GET" if body is None else "POST"
        try:
            async with self._session.request(
                method, self.url + path, json=body, allow_redirects=False
            ) as reply:
                return reply.status, await reply.text(errors="replace")
        except aiohttp.ClientError as error:
            raise CommandError(f"{self.url} did not answer: {error}") from None
        except TimeoutError:
            seconds = self._session.timeout.total
            raise CommandError(f"{self.url} did not answer in {seconds:g} s; see --timeout") from None


@asynccontextmanager
async def connect(url: str, model: str | None, timeout: float) -> AsyncIterator[Client]:
    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {key}"} if (key := _api_key()) else {},
        timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=_CONNECT_TIMEOUT_S),
        # vLLM closes an idle connection after 5 s, which a slow step can race with.
        connector=aiohttp.TCPConnector(force_close=True),
    ) as session:
        client = Client(base_url(url), session)
        await client.identify(model)
        yield client


def base_url(text: str) -> str:
    """Takes the OpenAI client's form, which ends in /v1, too."""
    try:
        url = URL(text)
    except ValueError as error:
        raise CommandError(f"not a valid URL: {error}") from None
    if url.user or url.password or url.query_string or url.fragment:  # It is printed, and saved.
        raise CommandError(f"a URL may have no user, query or fragment; an API key goes in {KEY_VARIABLE}")
    if url.scheme not in ("http", "https") or not url.host:
        raise CommandError(f"expected a URL such as http://127.0.0.1:8000; got {text!r}")
    return str(url).rstrip("/").removesuffix("/v1")


def _api_key() -> str:
    """From the server's own variable. OPENAI_API_KEY may hold a key that this server must not see."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not key.isprintable():
        raise CommandError(f"{KEY_VARIABLE} holds a control character")
    return key


def _completion(reply: Any) -> Completion:
    choice = reply["choices"][0]
    prompt = choice["prompt_token_ids"]
    rows = {
        position: {token: entry["logprob"] for token, entry in row.items()}
        for position, row in enumerate(choice.get("prompt_logprobs") or ())
        if row
    }
    for position, row in enumerate(choice["logprobs"]["top_logprobs"], len(prompt)):
        rows[position] = {token.removeprefix("token_id:"): logprob for token, logprob in row.items()}
    return Completion(
        tokens=prompt + choice["token_ids"],
        prompt_length=len(prompt),
        cached_tokens=(reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens"),
        logprobs={position: _likeliest(row) for position, row in rows.items()},
    )


def _likeliest(row: dict[str, float]) -> dict[int, float]:
    """vLLM adds the prompt's own token, however unlikely."""
    ranked = sorted(row.items(), key=lambda item: -item[1])
    return {int(token): round(logprob, 5) for token, logprob in ranked[:TOP_TOKENS]}
