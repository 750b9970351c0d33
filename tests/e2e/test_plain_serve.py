"""`vllm serve` of the demo model, with no flag and no setting."""

import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from tests.support.k3_reference import ReferenceK3
from tests.support.published import BFLOAT16, assert_published_outputs
from tests.support.serving import complete, running
from vllm_ascend_k3.cli.demo import PROMPT
from vllm_ascend_k3.errors import CommandError
from vllm_ascend_k3.fixtures import MODEL

HOT = {"temperature": 2.0, "max_tokens": 24}


@pytest.fixture(scope="module")
def server():
    with running(MODEL, forked=False) as server:
        yield server


@pytest.fixture(scope="module")
def reference():
    return ReferenceK3(MODEL)


def test_one_log_line_names_the_twin(server):
    (line,) = re.findall(r".*KDA.*backend.*", server.log())
    assert "ascendc" in line and "twin" in line and "no NPU" in line
    assert "Unknown vLLM environment variable" not in server.log()


def test_the_server_is_modest_and_private(server):
    parent = psutil.Process(server.process.pid)
    processes = [parent, *parent.children(recursive=True)]
    sockets = [socket for process in processes for socket in process.net_connections()]
    assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert sum(process.memory_info().rss for process in processes) < 6 * 2**30


def test_a_client_cannot_resize_the_server(server):
    """vLLM would drop its metrics and build those of that many engines, before it refuses."""
    complete(server, PROMPT)
    for path in ("/scale_elastic_ep", "/scale%5Felastic_ep", "/scale_elastic_ep%0A"):
        with pytest.raises(CommandError, match="answered 404"):
            server.call(path, {"new_data_parallel_size": 2})
    assert server.metric("vllm:generation_tokens_total")


def test_it_recites_as_the_reference_does(server, reference):
    completion = complete(server, PROMPT, 40, prompt_logprobs=0)
    assert completion.text.startswith(" conditional exe")
    assert completion.errors(reference).mean() < 0.03


def test_it_matches_the_published_model(server):
    assert_published_outputs(server, BFLOAT16)


def test_chat_streams(server):
    body = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 16, "temperature": 0}
    events = server.stream("/v1/chat/completions", body)
    assert "".join(event["choices"][0]["delta"].get("content", "") for event in events) == " conditional exe"


def test_a_seed_fixes_the_sample(server):
    first, again, other = (complete(server, PROMPT, **HOT, seed=seed).tokens for seed in (7, 7, 8))
    assert first == again != other


def test_unseeded_samples_differ(server):
    with ThreadPoolExecutor(3) as pool:
        samples = pool.map(lambda _: tuple(complete(server, PROMPT, **HOT).tokens), range(3))
    assert len(set(samples)) == 3


@pytest.mark.parametrize("limit", [{"top_k": 1}, {"top_p": 1e-4}, {"min_p": 1.0}])
def test_the_tightest_filter_leaves_the_greedy_token(server, limit):
    assert complete(server, PROMPT, 16, temperature=2.0, seed=0, **limit).text == " conditional exe"


def test_penalties_shift_the_choice_by_their_definition(server, reference):
    completion = complete(server, PROMPT, 32, frequency_penalty=2.0, presence_penalty=1.5)
    assert not completion.text.startswith(" conditional execution")
    rows = reference.logprobs(completion.prompt + completion.tokens)[len(completion.prompt) - 1 :]
    counts = torch.zeros(rows.shape[1])
    for row, token in zip(rows, completion.tokens, strict=False):
        penalised = row - 2.0 * counts - 1.5 * (counts > 0)
        assert penalised[token] > penalised.max() - 0.5  # Closer than that is a tie in bfloat16.
        counts[token] += 1


def test_top_logprobs_are_the_reference_s(server, reference):
    completion = complete(server, PROMPT, 1, logprobs=2)
    (top,) = completion.reply["choices"][0]["logprobs"]["top_logprobs"]
    values, ids = reference.logprobs(completion.prompt)[-1].topk(2)
    assert top == pytest.approx(dict(zip(map(chr, ids), values.tolist(), strict=True)), abs=0.2)


@pytest.mark.parametrize(
    ("option", "pattern"),
    [
        ({"logit_bias": {"122": 100}}, "z{8}"),
        ({"allowed_token_ids": [97, 98]}, "[ab]{8}"),
        ({"stop_token_ids": [32], "min_tokens": 4}, r"[^ ]{4,} ?"),
        ({"structured_outputs": {"regex": "[0-9]{8}"}}, "[0-9]{8}"),
    ],
)
def test_rarer_options_work_through_the_interpreter(server, option, pattern):
    assert re.fullmatch(pattern, complete(server, PROMPT, **option).text)


def test_a_prompt_beyond_the_context_is_refused_and_serving_goes_on(server):
    with pytest.raises(CommandError, match=r"400.*8192"):
        complete(server, "x" * 8193)
    assert complete(server, PROMPT).text == " conditi"
