"""tiny-k3 on several ranks, as in the deployments that vllm-ascend's guide recommends."""

import os

import pytest

from tests.support.ascend import flash_mla
from tests.support.ascend.engine import TEXT, Engine, errors, forked
from tests.support.ascend.speculation import allow_strided_draft_cache, generate_across_a_block, speculation
from tests.support.k3_reference import ReferenceK3
from tests.support.published import MEAN_ERROR

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("worker_imports")]

KDA = {"causal_conv1d", "chunk_kda_fwd", "kda_sublayer", "state_copy"}
GRAPHS = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [18]}


def run_with_drafts(tiny_k3, folder, **options):
    model, drafts, _ = speculation("dspark", tiny_k3, folder)
    engine = Engine(model, max_num_seqs=3, compilation_config=GRAPHS, **drafts, **options)
    generate_across_a_block(engine, ReferenceK3(tiny_k3))
    for rank in engine.ranks():
        assert set(rank.layers.values()) == {"ours"} and rank.operators >= {*KDA, "mla_prolog_v3"}
        assert rank.kinds >= {"prefill", "drafts+padding"} and rank.replays
    return engine


@pytest.mark.chips("a3")
@forked
def test_an_uneven_pipeline(tiny_k3, tmp_path):
    os.environ["VLLM_PP_LAYER_PARTITION"] = "3,1"
    engine = run_with_drafts(tiny_k3, tmp_path, pipeline_parallel_size=2)
    # A request takes every other step, so the third arrives just as the first has drafts, and is padded.
    results = engine.generate_in_turn([TEXT[:30], TEXT[:5], TEXT[:1]], [8, 4, 4])
    assert max(errors(result, ReferenceK3(tiny_k3)).mean() for result in results) < MEAN_ERROR
    first, last = engine.ranks()
    assert len(results) == 3 and "placeholders" in first.kinds & last.kinds
    assert ("K3DSpark", "mla_prolog") in last.layers.keys() - first.layers.keys()


@forked
def test_decode_context_and_sequence_parallelism(tiny_k3, tmp_path, chip):
    """vllm-ascend turns on sequence parallelism wherever tensor and expert parallelism are on."""
    allow_strided_draft_cache()
    flash_mla.allow_heads(2, 4)
    sharded = {"decode_context_parallel_size": 2, "cp_kv_cache_interleave_size": 128}
    engine = run_with_drafts(
        tiny_k3, tmp_path, tensor_parallel_size=2, enable_expert_parallel=True, **sharded
    )
    assert all(rank.flash_mla == {chip == "a5"} for rank in engine.ranks())
