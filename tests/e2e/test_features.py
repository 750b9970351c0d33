"""Each feature against a plain run's outputs: on `torch` in float32, and on the twin in bfloat16."""

import re

import pytest
import torch

from tests.support.k3_reference import ReferenceK3
from tests.support.prompts import PROMPTS, TEXT
from tests.support.published import BFLOAT16, FLOAT32, assert_published_outputs
from tests.support.serving import CHECKS, complete, complete_together, running
from tests.support.speculation import GQA, MLA, MTP, speculate
from tests.support.speculators import FULL, SLIDING, speculators_draft
from vllm_ascend_k3.cli.demo import PROMPT
from vllm_ascend_k3.fixtures import MODEL, drafts

SMALL_CACHE = f"--kv-cache-memory-bytes={256 << 20}"  # Each rank clears all of it as it starts.
DP2 = ["--data-parallel-size=2", "--api-server-count=1"]
FEATURES = {
    "ngram": [speculate("ngram", 3, prompt_lookup_max=3)],
    "mtp": [MTP],
    "gqa": [GQA],
    "mla": [MLA],
    "gqa-replay": [GQA, "--use-replayssm"],
    "mla-replay": [MLA, "--use-replayssm"],
    "uncached": ["--no-enable-prefix-caching"],
    "bfloat16-state": ["--mamba-ssm-cache-dtype=bfloat16"],
    "tp2": ["-tp=2"],
    "ep2": ["-tp=2", "--enable-expert-parallel"],
    "dp2": DP2,
    "dp2-ep-mtp": [*DP2, "--enable-expert-parallel", MTP],
    "dp2-ep-mla": [*DP2, "--enable-expert-parallel", MLA],
    "tp2-mtp": ["-tp=2", MTP],
    "tp2-gqa-replay": ["-tp=2", GQA, "--use-replayssm"],
    "tp2-mla": ["-tp=2", MLA],
    "pp2": ["-pp=2"],
    "pp2-mla": ["-pp=2", MLA],
    "speculators": [],
    "speculators-uncached": ["--no-enable-prefix-caching"],
    "tp2-speculators-replay": ["-tp=2", "--use-replayssm"],
}
# These get the GQA draft in the speculators format, with such changes to its layers.
SPECULATORS = {
    "speculators": {},
    "speculators-uncached": {"sliding_window": 300, "layer_types": [SLIDING, FULL]},
    "tp2-speculators-replay": {"sliding_window": 5, "layer_types": [FULL, SLIDING]},
}
BACKENDS = {"torch": ["--dtype=float32"], "ascendc": []}
# With the other files, these cover the main features. The rest of the matrix is marked `long`.
ALWAYS = {
    "torch": ["dp2-ep-mtp", "tp2-speculators-replay"],
    "ascendc": ["bfloat16-state", "tp2-mtp"],
}


def matrix(always):
    """Always in the same order, by which pytest lets two tests share a server."""
    return [
        pytest.param(
            (feature, backend),
            id=f"{feature}-{backend}",
            marks=() if feature in always[backend] else pytest.mark.long,
        )
        for feature in FEATURES
        for backend in BACKENDS
        if (feature, backend) != ("bfloat16-state", "torch")  # Such a state cannot be right to 1e-3.
    ]


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    return drafts.with_mtp(MODEL, tmp_path_factory.mktemp("mtp"))


@pytest.fixture(scope="module")
def reference():
    return ReferenceK3(MODEL)


@pytest.fixture(scope="module")
def served(request, with_mtp, tmp_path_factory):
    feature, backend = request.param
    arguments = [*FEATURES[feature], *BACKENDS[backend], "--enable-prompt-tokens-details", SMALL_CACHE]
    # The operators' own tests, and those with scripted drafts, run the twin's slower checks.
    environment = {"VLLM_ASCEND_K3_BACKEND": backend, CHECKS: "0"}
    if feature in SPECULATORS:
        draft = speculators_draft(tmp_path_factory.mktemp("draft"), **SPECULATORS[feature])
        arguments.append(speculate("dspark", 8, model=str(draft)))
        environment["VLLM_SERVER_DEV_MODE"] = "1"  # The engine then describes each layer as it starts.
    with running(with_mtp if MTP in arguments else MODEL, *arguments, **environment) as server:
        yield server, feature, backend


@pytest.mark.parametrize("served", matrix(ALWAYS | {"ascendc": ["tp2-mtp"]}), indirect=True)
def test_it_matches_the_published_model(served):
    server, _, backend = served
    assert_published_outputs(server, BFLOAT16 if backend == "ascendc" else FLOAT32)


@pytest.mark.parametrize("served", matrix(ALWAYS), indirect=True)
def test_it_matches_the_reference_and_its_drafts_are_accepted(served, reference, record_property):
    server, feature, backend = served

    def counts():
        return torch.tensor(
            [server.metric(f"vllm:spec_decode_num_{x}_total") for x in ("drafts", "accepted_tokens")]
        )

    trained = feature in SPECULATORS or any(draft in FEATURES[feature] for draft in (MTP, GQA, MLA))
    before = counts() if trained else None
    completions = complete_together(server, [(prompt, 24) for prompt in PROMPTS])
    if trained:
        steps, accepted = (counts() - before).tolist()
        record_property("mean_accepted_length", 1 + accepted / steps)
        assert 1 + accepted / steps > 1.5

    # One after the other, so that with data parallelism a rank is idle.
    block = int(re.search(r"kv lcm block sizes (\d+)", server.log())[1]) if "uncached" not in feature else 256
    long = list(TEXT[9000:].encode()[: block + 12])
    completions += [complete(server, long, 4) for _ in range(2)]
    if not {"uncached", "dp2"} & set(feature.split("-")):
        assert completions[-1].cached_tokens == block
    errors = torch.cat([completion.errors(reference) for completion in completions])
    assert errors.max() < 1e-3 if backend == "torch" else errors.mean() < 0.03
    assert completions[0].text.startswith(" conditional exe")


def test_the_prompts_have_tokens_whose_experts_are_on_two_ranks(reference, monkeypatch):
    """Only such a token shows whether the latent norm follows the sum over ranks."""
    chosen, topk = [], torch.Tensor.topk
    monkeypatch.setattr(torch.Tensor, "topk", lambda *args: chosen.append(topk(*args)) or chosen[-1])
    reference.logprobs(list(PROMPT.encode()))
    ranks = torch.cat([choice.indices for choice in chosen]) // (reference.config["num_experts"] // 2)
    assert (ranks[:, 0] != ranks[:, 1]).any()
