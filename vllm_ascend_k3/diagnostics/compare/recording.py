"""The requests that `compare` sends. They depend only on the tokenizer, so any two records line up."""

import asyncio
import logging
import secrets
from datetime import UTC, datetime
from itertools import cycle, islice

from vllm_ascend_k3.diagnostics.compare.client import Client, connect
from vllm_ascend_k3.diagnostics.compare.record import Completion, Part, Record, Request
from vllm_ascend_k3.errors import CommandError

logger = logging.getLogger(__name__)

# A whole number of blocks for each block size from 128 to 1,536 that tensor parallelism gives K3. So a hit
# ends just before the compared tokens, and its state has no time to fade.
PREFIX_TOKENS = 3072
MIN_MODEL_LEN = 512

_TEXTS = (
    "A function is defined with a name, a list of parameters and a body. When the function is called, the"
    " arguments are evaluated from left to right, and each value is bound to one of the parameters. The"
    " statements of the body are then executed in order. If an exception is raised and no handler is found,"
    " the call ends and the exception is passed on to the caller.",
    "The ferry left at 6:40, twenty minutes late. Of the 312 people on board, most had slept in the station,"
    " and few of them looked at the sea. Why had the captain waited? A truck with fresh bread for the island"
    " was still on the road, and he would not sail without it. By noon the wind had turned to the north, and"
    " the first houses came into view.",
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n"
    "    if len(ordered) % 2:\n        return ordered[middle]\n"
    "    return (ordered[middle - 1] + ordered[middle]) / 2\n\n"
    "The list is sorted first, so the object that was passed in is not changed. 这个函数返回一组数的中位数。",
)
# Shorter than the convolution, and on both sides of the KDA kernel's chunks of 64.
_PREFILL_LENGTHS = (2, 3, 4, 5, 9, 17, 33, 63, 64, 65, 66, 129)
_SCORED_LENGTH = 400
# Greedy outputs part at the first near tie, so several short ones compare more than one long one.
_DECODE_LENGTHS, _DECODE_TOKENS = (12, 20, 28, 36, 44, 52), 24
# The end of a block of 128, 256, 384 or 768 tokens. A decode that passes it moves its state.
_BLOCK_END = 768
_BATCH_SIZE = 12
# Enough to come back to an engine that has the prefix, where several take turns.
_PREFIX_REQUESTS, _PREFIX_OUTPUT = 12, 3


def record(
    url: str, *, prefix_tokens: int | None = None, model: str | None = None, timeout: float = 600
) -> Record:
    """By default the prefix is `PREFIX_TOKENS` long, halved until the model takes it."""

    async def run() -> Record:
        async with connect(url, model, timeout) as client:
            return await _Recorder(client).record(prefix_tokens)

    return asyncio.run(run())


class _Recorder:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.requests: list[Request] = []
        self.text: list[int] = []

    async def record(self, prefix_tokens: int | None) -> Record:
        logger.info("Recording %s on %s", self.client.model, self.client.url)
        prefix_tokens = self._fit_prefix(prefix_tokens)
        await self._prefill()
        await self._decode()
        await self._batch()
        await self._prefill_the_outputs()
        if prefix_tokens:
            await self._prefix_hits(prefix_tokens)
        return Record(
            url=self.client.url,
            model=self.client.model,
            recorded_at=datetime.now(UTC).isoformat(timespec="seconds"),
            prefix_tokens=prefix_tokens,
            requests=self.requests,
        )

    def _fit_prefix(self, wanted: int | None) -> int:
        url, limit = self.client.url, self.client.max_model_len
        if limit < MIN_MODEL_LEN:
            raise CommandError(f"{url} takes {limit} tokens, and compare needs {MIN_MODEL_LEN}")
        room = limit - _PREFIX_REQUESTS - _PREFIX_OUTPUT - 1
        if wanted is None:
            return next(
                PREFIX_TOKENS >> halvings for halvings in range(4) if PREFIX_TOKENS >> halvings <= room
            )
        if wanted > room:
            raise CommandError(
                f"{url} has no room for that prefix: record both with --prefix-tokens {room} or less"
            )
        return wanted

    async def _prefill(self) -> None:
        logger.info("  prefill")
        # The replies give the texts' token ids, which a router has no other way to tell.
        for index, text in enumerate(_TEXTS):
            completion = await self.client.complete(text, 1, score_prompt=True)
            self._add("prefill", f"text {index + 1}", completion)
            self.text += completion.tokens[: completion.prompt_length]
        prompt = self._excerpt(1, _SCORED_LENGTH)
        self._add("prefill", "long", await self.client.complete(prompt, 1, score_prompt=True))
        # A prompt of one token is never handed over.
        for length in (*([] if self.client.is_router else [1]), *_PREFILL_LENGTHS):
            self._add("prefill", f"of {length}", await self.client.complete(self._excerpt(length, length), 1))

    async def _decode(self) -> None:
        logger.info("  decode")
        for length in _DECODE_LENGTHS:
            completion = await self.client.complete(self._excerpt(length, length), _DECODE_TOKENS)
            self._add("decode", f"after {length}", completion)
        if self.client.max_model_len >= _BLOCK_END + _DECODE_TOKENS:
            completion = await self.client.complete(self._excerpt(2, _BLOCK_END - 2), _DECODE_TOKENS // 2)
            self._add("decode", "across a block's end", completion)

    async def _batch(self) -> None:
        """Separate requests, since a router hands over only one prompt of a list."""
        logger.info("  batch")
        calls = (self.client.complete(self._excerpt(200 + i, 7 + 5 * i), 8 + i) for i in range(_BATCH_SIZE))
        for index, completion in enumerate(await asyncio.gather(*calls)):
            self._add("batch", f"request {index + 1}", completion)

    async def _prefill_the_outputs(self) -> None:
        logger.info("  the outputs again, as prompts")
        for request in self.requests:
            if request.part != "prefill" and len(request.tokens) < _BLOCK_END:
                request.as_prompt = await self.client.complete(request.tokens[:-1], 1, score_prompt=True)

    async def _prefix_hits(self, length: int) -> None:
        logger.info("  a prefix of %d tokens", length)
        # Excerpts in no order, since a model that only copies an earlier passage uses little of its state.
        prefix = [token for i in range(length // 48 + 1) for token in self._excerpt(300 + i, 48)][:length]
        salt, counts_transfers = secrets.token_hex(), False
        for index in range(_PREFIX_REQUESTS + 1):
            prompt = prefix + self._excerpt(100 + index, 2 + index % 4)
            before = await self.client.prefix_cache_hits()
            completion = await self.client.complete(prompt, _PREFIX_OUTPUT, cache_salt=salt)
            after = await self.client.prefix_cache_hits()
            # Some decode servers count all that came from prefill as cached, even of a new prompt.
            counts_transfers |= index == 0 and bool(completion.cached_tokens)
            if counts_transfers:
                completion.cached_tokens = None
            elif completion.cached_tokens is None and before is not None and after is not None:
                completion.cached_tokens = min(after - before, length)
            if index:
                self._add("prefix", f"request {index}", completion)
            else:
                self._add("prefill", f"of a prefix of {length}", completion)

    def _excerpt(self, index: int, length: int) -> list[int]:
        start = 97 * index % len(self.text)
        return list(islice(cycle(self.text), start, start + length))

    def _add(self, part: Part, name: str, completion: Completion) -> None:
        self.requests.append(Request(part=part, name=f"{part} {name}", **dict(completion)))
