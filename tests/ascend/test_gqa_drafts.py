"""GQA drafts in vllm-ascend's runner and graphs, on its paged attention."""

import pytest

from tests.drafts.proposals import logit_gaps, watch_proposals
from tests.support.ascend.engine import AS_RELEASED, TEXT, Engine, errors, forked
from tests.support.ascend.npu.graph import Graph
from tests.support.k3_reference import ReferenceK3
from tests.support.published import MEAN_ERROR
from tests.support.speculators import FULL, SLIDING, speculators_draft
from vllm_ascend_k3.fixtures.drafts import DSPARK_GQA
from vllm_ascend_k3.fixtures.multimodal import write_multimodal_checkpoint

pytestmark = pytest.mark.usefixtures("worker_imports")

# Rounding to bfloat16 gives 0.001. A window that is off by one, or other hidden states, give 0.03 and more.
MEAN_GAP = 0.01


def speculating(tiny_k3, folder, draft, count, rows):
    # The mock has no compiler, which vllm-ascend would use for this draft alone.
    graphs = {
        "mode": 0,
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "cudagraph_capture_sizes": [rows * (count + 1)],
    }
    engine = Engine(
        write_multimodal_checkpoint(folder / "k3", tiny_k3),
        max_num_seqs=rows,
        compilation_config=graphs,
        speculative_config={"method": "dspark", "model": str(draft), "num_speculative_tokens": count},
        **AS_RELEASED,
    )
    return engine, watch_proposals(engine.runner.speculator)


def assert_the_targets_tokens(engine, results, tiny_k3):
    reference = ReferenceK3(tiny_k3)
    for result in results:
        tokens = list(result.outputs[0].token_ids)
        greedy = reference.logprobs([*result.prompt_token_ids, *tokens[:-1]]).argmax(1)
        assert tokens == greedy[-len(tokens) :].tolist()
        assert errors(result, reference).mean() < MEAN_ERROR
    assert engine.accepted_drafts() and Graph.replays


def as_attended(window):
    """vllm-ascend passes the window as the count of earlier tokens, so a query sees one more."""
    return window + 1


@pytest.mark.chips("a3")
@forked
def test_the_speculators_format_with_a_window_inside_the_block(tiny_k3, tmp_path):
    layers = [SLIDING, FULL]
    draft = speculators_draft(tmp_path / "draft", sliding_window=5, layer_types=layers)
    engine, proposals = speculating(tiny_k3, tmp_path, draft, 8, rows=1)
    results = engine.generate([TEXT[:30]], 5)
    assert_the_targets_tokens(engine, results, tiny_k3)
    assert logit_gaps(proposals, results, sliding_window=as_attended(5), layer_types=layers).mean() < MEAN_GAP


@pytest.mark.long
@pytest.mark.parametrize("kind", ["speculators", "qwen3"])
@forked
def test_across_a_block_and_from_a_cached_prefix(tiny_k3, tmp_path, kind):
    if kind == "speculators":
        draft, count = speculators_draft(tmp_path / "draft"), 8
        network = {"sliding_window": as_attended(64), "layer_types": [SLIDING, SLIDING]}
    else:
        draft, count, network = DSPARK_GQA, 7, {"mixes": True}
    engine, proposals = speculating(tiny_k3, tmp_path, draft, count, rows=2)
    block = engine.runner.cache_config.mamba_block_size
    # It ends in the middle of a word, where the model is sure.
    long = (TEXT * 6)[: -len(TEXT) + 34][-block - 2 :]
    results = engine.generate([TEXT[:30], long], [8, 3])
    results += engine.generate([long], 3)
    assert_the_targets_tokens(engine, results, tiny_k3)
    assert logit_gaps(proposals, results, **network).mean() < MEAN_GAP
    assert results[-1].num_cached_tokens == block and "drafts+padding" in engine.kinds
