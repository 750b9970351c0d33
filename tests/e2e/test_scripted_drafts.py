"""Drafts that are right exactly as often as a test says, on a model whose output depends on its state."""

import json
import re
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.random_serving import Deployment, deploy, tokens
from tests.support.scripted_worker import SCRIPT_VARIABLE
from tests.support.serving import complete, complete_together, get

ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
K, BLOCK, MAX_LENGTH = 7, 128, 256
ARGUMENTS = [
    "--worker-cls=tests.support.scripted_worker.ScriptedWorker",
    f"--speculative-config={json.dumps({'method': 'ngram', 'num_speculative_tokens': K})}",
    f"--max-model-len={MAX_LENGTH}",
    "--max-num-batched-tokens=100",
    "--max-num-seqs=3",
    "--num-gpu-blocks-override=100",
]
# With one head, a state of the twin's size fits in the smallest block.
NARROW = {"kda": {"head_dim": 128, "num_heads": 1, "short_conv_kernel_size": 4}}
MODES = {
    "torch": [],
    "torch-replay": ["--use-replayssm"],
    "torch-uncached": ["--no-enable-prefix-caching"],
    "torch-replay-uncached": ["--use-replayssm", "--no-enable-prefix-caching"],
    "ascendc": [],
    "ascendc-replay": ["--use-replayssm"],
}


@dataclass
class Scripted(Deployment):
    script_path: Path = None

    def script(self, *requests):
        """Each request is a prompt, a number of tokens, and the drafts that its steps accept in turn."""
        self.publish([])
        entries = []
        for index, (prompt, length, counts) in enumerate(requests):
            # The salt keeps this run, which learns the text, out of the prefix cache of the next.
            plain = complete(self.server, prompt, length, cache_salt=f"plain {index}")
            entries.append({"tokens": prompt + plain.tokens, "prompt_length": len(prompt), "counts": counts})
        self.publish(entries)

    def publish(self, entries):
        """In one step, since the worker may still be drafting for a request that has ended."""
        pending = self.script_path.with_suffix(".pending")
        pending.write_text(json.dumps(entries))
        pending.replace(self.script_path)

    def facts(self):
        return {row["operator"]: row["calls"] for row in self.launch_rows() if row["backend"] == "fact"}


@pytest.fixture(
    scope="module",
    params=[pytest.param(mode, marks=[pytest.mark.long] * ("uncached" in mode)) for mode in MODES],
)
def k3(request, tmp_path_factory):
    folder, backend = tmp_path_factory.mktemp("k3"), request.param.partition("-")[0]
    (script := folder / "script.json").write_text("[]")
    arguments, shape = [*ARGUMENTS, *MODES[request.param]], NARROW if backend == "ascendc" else {}
    with deploy(folder, backend, arguments, shape, **{SCRIPT_VARIABLE: str(script)}) as deployment:
        assert "uncached" in request.param or deployment.block == BLOCK
        scripted = Scripted(**vars(deployment), script_path=script)
        scripted.mode = request.param
        yield scripted


def accepted_by_position(server):
    found = re.findall(
        r"^vllm:spec_decode_num_accepted_tokens_per_pos_total\S* (\S+)", get(f"{server.url}/metrics"), re.M
    )
    return [int(float(count)) for count in found]


def test_every_accepted_count_leaves_the_right_state(k3):
    counts = [3, 7, 0, 5, 1, 6, 2, 4]
    prompt, length = tokens(BLOCK - 14, "counts"), 1 + sum(counts) + len(counts)
    k3.script((prompt, length, counts))
    before = accepted_by_position(k3.server)
    k3.assert_right(complete(k3.server, prompt, length))
    gained = [new - old for new, old in zip(accepted_by_position(k3.server), before, strict=True)]
    assert gained == [K - position for position in range(K)]
    assert not any(backend == "interpreter" for _, backend in k3.launches())


def test_accepted_counts_follow_the_request_when_rows_change(k3):
    """Three run at once. The first ends early, and the fourth takes its place in the step after."""
    stops, counts = [11, 26, 25, 13], [4, 1, 2, 3]
    prompts = [tokens(5 + index, "rows") for index in range(4)]
    k3.script(*((prompt, n, [count]) for prompt, n, count in zip(prompts, stops, counts, strict=True)))
    before = k3.server.metric(ACCEPTED)
    k3.assert_right(*complete_together(k3.server, zip(prompts, stops, strict=True)))
    assert k3.server.metric(ACCEPTED) - before >= 2 * 4 + 12 * 1 + 8 * 2 + 3 * 3


def test_a_one_token_prompt_that_joins_a_speculating_batch(k3):
    """The scheduler pads it with placeholders, which must not enter its state."""
    k3.script()
    body = {"prompt": tokens(5, "running"), "max_tokens": 200, "ignore_eos": True}
    with closing(k3.server.stream("/v1/completions", body)) as running:
        next(running)
        joined = complete(k3.server, [65])
        assert k3.server.metric("vllm:num_requests_running") >= 1
    k3.assert_right(joined)


def test_a_request_speculates_up_to_the_last_position(k3):
    for count in (0, K):
        prompt = tokens(MAX_LENGTH - 11, f"end {count}")
        k3.script((prompt, 11, [count]))
        completion = complete(k3.server, prompt, 11)
        assert len(completion.tokens) == 11
        k3.assert_right(completion)


def test_replay_holds_at_most_a_quarter_of_the_state_memory(k3):
    complete(k3.server, [65], 3)
    kda = k3.reference.config["linear_attn_config"]
    width, itemsize = kda["num_heads"] * kda["head_dim"], 4 if k3.backend == "torch" else 2
    conv = (kda["short_conv_kernel_size"] - 1 + K) * 3 * width * itemsize
    # Without replay, a request has a slot for its token and one for each draft.
    plain = (1 + K) * len(kda["kda_layers"]) * (conv + width * kda["head_dim"] * 4)
    held = k3.facts()["state_bytes"]
    if "replay" in k3.mode:
        assert plain / (1 + K) < held <= plain / 4
    else:
        assert held == plain


def test_the_worker_has_the_slots_that_the_scheduler_hands_out(k3):
    assert k3.facts()["slots"] == int(
        re.search(r'num_gpu_blocks="(\d+)"', get(f"{k3.server.url}/metrics"))[1]
    )


def skip_uncached(k3):
    if "uncached" in k3.mode:
        pytest.skip("no prefix cache")


thorough = pytest.mark.parametrize(
    "every_case", [pytest.param(False, id="some"), pytest.param(True, id="all", marks=pytest.mark.long)]
)


@thorough
def test_a_state_cached_while_speculating_has_no_rejected_token(k3, every_case):
    """The block ends before the drafts, among the accepted ones, at their end, or among the rejected ones."""
    skip_uncached(k3)
    cases = [(short, count) for short in (1, 2, 4, K + 1) for count in (0, 1, 3, K)]
    completions = []
    for short, count in cases if every_case else cases[2::5]:
        prompt = tokens(BLOCK - short, f"crossing {count}" + " all" * every_case)
        k3.script((prompt, short + K + 2, [count]))
        first = complete(k3.server, prompt, short + K + 2)
        extension = complete(k3.server, (prompt + first.tokens)[: BLOCK + 1] + tokens(3, "tail"), 3)
        assert extension.cached_tokens == BLOCK
        completions += [first, extension]
    k3.assert_right(*completions)


@thorough
def test_a_prompt_just_past_a_block_and_its_extension(k3, every_case):
    skip_uncached(k3)
    completions = []
    for rest in range(2 * K + 3) if every_case else (0, 1, K + 1):
        prompt = tokens(BLOCK + rest, "past" + " all" * every_case)
        k3.script((prompt, 6, [2, 0]))
        cold, warm = complete(k3.server, prompt, 6), complete(k3.server, prompt, 6)
        extension = complete(k3.server, prompt + cold.tokens + tokens(2, "tail"), 3)
        assert (warm.cached_tokens, extension.cached_tokens) == (BLOCK if rest else 0, BLOCK)
        completions += [cold, warm, extension]
    k3.assert_right(*completions)


def test_a_seed_gives_the_same_text_whatever_the_drafts(k3):
    if k3.backend != "torch":
        pytest.skip("bfloat16 rounds by the shape of a step")
    prompt, options = tokens(9, "seeded"), {"temperature": 1.0, "seed": 5, "frequency_penalty": 0.5}
    k3.script()
    plain = complete(k3.server, prompt, 17, **options)
    entry = {"tokens": prompt + plain.tokens, "prompt_length": len(prompt), "counts": [3]}
    k3.publish([entry])
    before = k3.server.metric(ACCEPTED)
    assert complete(k3.server, prompt, 17, **options).tokens == plain.tokens
    assert k3.server.metric(ACCEPTED) - before == 12
