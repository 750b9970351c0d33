"""Random traffic in a pool that is too small for it. Each request must get what it gets alone."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import psutil
import pytest

from tests.support.prompts import TEXT
from tests.support.serving import complete, running
from tests.support.speculation import GQA, MLA
from vllm_ascend_k3.fixtures import MODEL

pytestmark = pytest.mark.long

REQUESTS, ROUNDS = 300, 3
FLOAT32 = ["--dtype=float32", "--max-model-len=768"]
CROWDED = [
    "--worker-cls=tests.support.hostile_worker.HostileWorker",
    "--max-num-batched-tokens=300",
    "--max-num-seqs=8",
]


@dataclass
class Request:
    prompt: list[int]
    length: int
    delay: float
    abort_after: int | None


@pytest.fixture(scope="module")
def traffic():
    """Most prompts share a prefix, and many end just short of a block, so that they need one more mid-way."""
    rng, text = random.Random(0), TEXT.encode()

    def passage(length):
        start = rng.randrange(len(text) - length)
        return list(text[start : start + length])

    prefixes = [[], *(passage(length) for length in (230, 250, 260, 490))]
    requests = []
    for _ in range(REQUESTS):
        prompt = rng.choice(prefixes) + passage(rng.choice([1, 1, 2, 5, 20]))
        abort_after = rng.randrange(1, 6) if rng.random() < 0.15 else None
        requests.append(Request(prompt, rng.randrange(1, 40), rng.expovariate(20), abort_after))
    with running(MODEL, *FLOAT32, "--no-enable-prefix-caching") as server:
        return [
            (
                request,
                None if request.abort_after else complete(server, request.prompt, request.length, logprobs=2),
            )
            for request in requests
        ]


def send(server, request):
    time.sleep(request.delay)
    if request.abort_after is None:
        return complete(server, request.prompt, request.length)
    with closing(server.stream("/v1/completions", {"prompt": request.prompt, "max_tokens": 200})) as events:
        list(islice(events, request.abort_after))


def assert_same(found, solo):
    tops = solo.reply["choices"][0]["logprobs"]["top_logprobs"]
    for index, top in enumerate(tops):
        assert found.logprobs[index] == pytest.approx(solo.logprobs[index], abs=1e-3)
        if found.tokens[index] != solo.tokens[index]:
            assert max(top.values()) - min(top.values()) < 1e-3
            return
    assert found.tokens == solo.tokens


@pytest.mark.parametrize(
    ("features", "blocks"),
    [([], 20), ([MLA], 64), ([GQA, "--use-replayssm"], 24)],
    ids=["plain", "a state per draft", "replay"],
)
def test_soak(traffic, features, blocks, record_property):
    arguments = [*FLOAT32, *CROWDED, *features, f"--num-gpu-blocks-override={blocks}"]
    with running(MODEL, *arguments, PYTHONPATH=str(Path(__file__).parents[2])) as server:
        parent, memory = psutil.Process(server.process.pid), []
        for part in (traffic[start::ROUNDS] for start in range(ROUNDS)):
            with ThreadPoolExecutor(10) as pool:
                answers = list(pool.map(lambda pair: send(server, pair[0]), part))
            for answer, (_, solo) in zip(answers, part, strict=True):
                if solo is not None:
                    assert_same(answer, solo)
            memory.append(sum(process.memory_info().rss for process in [parent, *parent.children()]))

        record_property("memory_mib", [size >> 20 for size in memory])
        assert memory[-1] - memory[0] < 32 << 20
        for name in ("num_preemptions", "prefix_cache_hits"):
            record_property(name, count := server.metric(f"vllm:{name}_total"))
            assert count > 0
        deadline = time.monotonic() + 30
        while server.metric("vllm:kv_cache_usage_perc") and time.monotonic() < deadline:
            time.sleep(0.2)
        assert server.metric("vllm:kv_cache_usage_perc") == 0
