"""Chunks of several blocks, hits inside a block and preemption, all with drafts and to 1e-3."""

import pytest

from tests.support.random_serving import deploy, tokens
from tests.support.serving import complete, complete_together
from tests.support.speculation import speculate

BLOCK, UNIT = 128, 32
ARGUMENTS = ["--worker-cls=tests.support.hostile_worker.HostileWorker", "--max-num-batched-tokens=300"]
MODES = {
    "one draft": [speculate("ngram", 1, prompt_lookup_max=1), "--num-gpu-blocks-override=24"],
    "replay, fine hits": [
        speculate("ngram", 2, prompt_lookup_max=1),
        "--use-replayssm",
        f"--prefix-match-unit={UNIT}",
        "--num-gpu-blocks-override=20",
    ],
}


@pytest.fixture(scope="module", params=MODES)
def k3(request, tmp_path_factory):
    with deploy(tmp_path_factory.mktemp("k3"), "torch", [*ARGUMENTS, *MODES[request.param]]) as deployment:
        deployment.unit = UNIT if "fine" in request.param else BLOCK
        yield deployment


def test_a_middle_chunk_of_two_blocks(k3):
    """With one draft token, its checkpoint's column and its last one hold the same block."""
    k3.assert_right(complete(k3.server, tokens(570, "chunks"), prompt_logprobs=0))


def test_an_extension_starts_from_the_prompt_s_last_unit(k3):
    prompt = tokens(BLOCK + 70, "unit")
    first, second = complete(k3.server, prompt), complete(k3.server, prompt + tokens(9, "more"))
    assert second.cached_tokens == len(prompt) // k3.unit * k3.unit
    k3.assert_right(first, second)


def test_preempted_requests_resume_rightly(k3):
    before = k3.server.metric("vllm:num_preemptions_total")
    k3.assert_right(*complete_together(k3.server, [(tokens(BLOCK - 20, i), 30) for i in range(6)]))
    assert k3.server.metric("vllm:num_preemptions_total") > before
