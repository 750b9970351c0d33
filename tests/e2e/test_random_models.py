"""Models of other shapes against the float64 reference, in a small cache that starts as NaN."""

import pytest

from tests.support.random_serving import SETUPS, deploy, tokens
from tests.support.serving import complete, complete_together

ARGUMENTS = [
    "--worker-cls=tests.support.hostile_worker.HostileWorker",
    "--num-gpu-blocks-override=16",
    "--max-num-batched-tokens=100",
    "--max-num-seqs=6",
]


long_on_the_twin = pytest.mark.parametrize(
    "k3", ["torch", pytest.param("ascendc", marks=pytest.mark.long)], indirect=True
)


@pytest.fixture(scope="module", params=SETUPS)
def k3(request, tmp_path_factory):
    with deploy(tmp_path_factory.mktemp("k3"), request.param, ARGUMENTS) as deployment:
        yield deployment


def test_a_chunked_prompt_and_its_continuation_match_the_reference(k3):
    k3.assert_right(complete(k3.server, tokens(230, "chunked"), 20, prompt_logprobs=0))


@long_on_the_twin
def test_prompts_around_a_block_boundary_are_right_cold_and_warm(k3):
    completions = []
    for length in (1, k3.block - 1, k3.block, k3.block + 1, 2 * k3.block + 1):
        cold, warm = (complete(k3.server, tokens(length, "boundary")) for _ in range(2))
        assert (cold.cached_tokens, warm.cached_tokens) == (0, (length - 1) // k3.block * k3.block)
        completions += [cold, warm]
    k3.assert_right(*completions)


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_shared_prefix_is_reused_up_to_its_last_whole_block(k3, blocks):
    prefix = tokens(blocks * k3.block + k3.block // 2, "shared")
    first, second = (complete(k3.server, prefix + tokens(3, tail)) for tail in "ab")
    assert second.cached_tokens == blocks * k3.block
    k3.assert_right(first, second)


def test_a_one_token_prompt_does_not_inherit_a_slot(k3):
    """Sixteen requests in turn go round the whole pool, so later ones get used blocks."""
    completions = [complete(k3.server, [65]) for _ in range(16)]
    assert all(completion.logprobs == completions[0].logprobs for completion in completions)
    k3.assert_right(completions[-1])


def test_requests_that_share_steps_are_right(k3):
    lengths = [1, 150, 2, 17, 1, k3.block - 3, 64, 3, 65, 120, 1, 33]
    k3.assert_right(
        *complete_together(k3.server, [(tokens(n, i), 12 + 3 * i) for i, n in enumerate(lengths)])
    )


@long_on_the_twin
def test_preempted_requests_resume_rightly(k3):
    """All fit in the pool while each has one block, but not once they enter their second."""
    before = k3.server.metric("vllm:num_preemptions_total")
    k3.assert_right(*complete_together(k3.server, [(tokens(k3.block - 30, i), 45) for i in range(6)]))
    assert k3.server.metric("vllm:num_preemptions_total") > before


def test_ordinary_requests_run_our_operators_and_no_interpreter(k3):
    sampling = {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "seed": 1, "logprobs": 3}
    penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.2}
    complete(k3.server, tokens(k3.block + 5, "ordinary"), prompt_logprobs=2, **sampling, **penalties)
    # Only one of the two models has widths that the prolog takes.
    prolog = ["mla_prolog_v3"] if k3.backend == "ascendc" else []
    conv = [] if k3.backend == "ascendc" else ["causal_conv1d"]  # AscendC's chunk kernel includes it.
    operators = [*conv, "chunk_kda_fwd", "kda_decode", "state_copy", "situ_and_mul", *prolog]
    assert k3.launches() >= {(name, k3.backend) for name in operators}
    assert not any(backend == "interpreter" for _, backend in k3.launches())
    small = ["attn_residual", "mla_decode", "rms_norm"]
    small += ["moe_route", "moe_group", "moe_combine"]
    assert k3.launches() >= {(name, "torch") for name in small}
    assert k3.server.log().count("MLA keeps vLLM's prolog") == (0 if prolog else 1)

    complete(k3.server, [65], logit_bias={"66": 1})
    assert ("_bias_kernel", "interpreter") in k3.launches()
