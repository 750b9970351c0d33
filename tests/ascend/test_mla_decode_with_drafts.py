"""Our decode attention in a target model that verifies drafts."""

import os

import pytest

from tests.support.ascend.engine import TEXT, Engine, errors, forked
from tests.support.ascend.npu.graph import Graph
from tests.support.ascend.speculation import speculation
from tests.support.k3_reference import ReferenceK3
from tests.support.published import MEAN_ERROR
from vllm_ascend_k3 import ops

pytestmark = [pytest.mark.usefixtures("worker_imports"), pytest.mark.long]


@pytest.mark.parametrize(
    ("kind", "draft"),
    [
        pytest.param("mtp", "K3MTP", marks=pytest.mark.chips("a3")),
        pytest.param("dspark", "K3DSpark", marks=pytest.mark.chips("a5")),
    ],
)
@forked
def test_the_target_takes_ours_and_the_draft_keeps_stock(tiny_k3, tmp_path, kind, draft):
    os.environ.update(VLLM_ASCEND_K3_LAYERS="kda,mla_decode", VLLM_ASCEND_K3_PRIORITY="mla_decode=triton")
    model, options, _ = speculation(kind, tiny_k3, tmp_path)
    graphs = {"cudagraph_capture_sizes": [3 * (1 + options["speculative_config"]["num_speculative_tokens"])]}
    engine = Engine(model, compilation_config=graphs, max_num_seqs=3, **options)
    # The third one's drafts cross a page's end. The last waits for a row, and is padded with placeholders.
    results = engine.generate([TEXT[:30], TEXT[:5], (TEXT * 2)[:125], TEXT[:1]], [10, 3, 7, 3])
    assert max(errors(result, ReferenceK3(tiny_k3)).mean() for result in results) < MEAN_ERROR
    assert engine.kinds >= {"prefill+drafts", "drafts+padding"} and Graph.replays and engine.accepted_drafts()
    assert "mla_decode of K3ForCausalLM: ours" in engine.log
    assert f"mla_decode of {draft}: vllm-ascend's, because it is a draft model's" in engine.log
    assert ("mla_decode", "triton") in ops.launch_counts()
