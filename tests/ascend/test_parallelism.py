"""tiny-k3 on several ranks, as in the deployments that vllm-ascend's guide recommends."""

import multiprocessing
import os
import traceback

import pytest

from tests.support.ascend import flash_mla, mega_moe
from tests.support.ascend.engine import OPTIONS, TEXT, Engine, errors, forked
from tests.support.ascend.speculation import allow_strided_draft_cache, generate_across_a_block, speculation
from tests.support.formats import Served
from tests.support.k3_reference import ReferenceK3
from tests.support.published import MEAN_ERROR
from vllm_ascend_k3.deploy.server import free_port
from vllm_ascend_k3.recipes import loading

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("worker_imports")]

OPERATORS = {"chunk_kda_fwd", "kda_decode", "state_copy", "mla_prolog_v3"}
GRAPHS = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [18]}


TWO_RANKS = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
SHARDED = {"decode_context_parallel_size": 2, "cp_kv_cache_interleave_size": 128}


def assert_ours_ran_on_every_rank(engine, *, graphs=True, sublayer=True):
    """The layer `kda_sublayer` takes neither replay nor MXFP8."""
    for rank in engine.ranks():
        others = {layer for (_, layer), served_by in rank.layers.items() if served_by != "ours"}
        assert others <= (set() if sublayer else {"kda_sublayer"}), rank
        fused = {"kda_decode"} if "kda_sublayer" in rank.operators else set()  # That launch includes it.
        assert rank.operators | fused >= OPERATORS and rank.passed >= OPERATORS | {"causal_conv1d"}, rank
        assert "prefill" in rank.kinds and (("drafts+padding" in rank.kinds and rank.replays) or not graphs)


def run_with_drafts(tiny_k3, folder, **options):
    model, drafts, _ = speculation("dspark", tiny_k3, folder)
    graphs = {} if options.get("enforce_eager") else {"compilation_config": GRAPHS}
    engine = Engine(model, max_num_seqs=3, **graphs, **drafts, **options)
    generate_across_a_block(engine, ReferenceK3(tiny_k3))
    assert_ours_ran_on_every_rank(engine, graphs=bool(graphs), sublayer=not options.get("use_replayssm"))
    return engine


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
    engine = run_with_drafts(tiny_k3, tmp_path, **TWO_RANKS, **SHARDED)
    assert all(rank.flash_mla == {chip == "a5"} for rank in engine.ranks())


@forked
def test_replay_on_two_ranks(tiny_k3, tmp_path):
    run_with_drafts(tiny_k3, tmp_path, use_replayssm=True, **TWO_RANKS, **SHARDED)


@pytest.mark.chips("a5")
@forked
def test_mxfp8_projections_and_flash_mla_on_two_ranks(tiny_k3, tmp_path):
    allow_strided_draft_cache()
    flash_mla.allow_heads(2, 4)
    plain, drafts, _ = speculation("dspark", tiny_k3, tmp_path)
    model = Served("w4a8-mxfp", keep_float=r"\.(block_sparse_moe|mlp)\.").write(plain, tmp_path / "mxfp8")
    options = drafts | TWO_RANKS | SHARDED | {"quantization": "ascend", "compilation_config": GRAPHS}
    engine = Engine(model, max_num_seqs=3, **options)
    generate_across_a_block(engine, ReferenceK3(model))
    assert_ours_ran_on_every_rank(engine, sublayer=False)
    assert all(rank.flash_mla == {True} for rank in engine.ranks())


def settings_of(kind):
    """The `additional_config` of a role of the guide's deployment."""
    return (
        loading.read("a3-8node-pd").at().roles[kind].options.additional_config | OPTIONS["additional_config"]
    )


def mega_moe_calls(worker):
    return len(mega_moe.calls)


@pytest.mark.chips("a3")
@forked
def test_a_pipeline_with_mega_moe(tiny_k3, tmp_path):
    mega_moe.allow()
    os.environ["VLLM_PP_LAYER_PARTITION"] = "3,1"
    options = {
        "pipeline_parallel_size": 2,
        "enforce_eager": True,
        "additional_config": settings_of("prefill"),
    }
    engine = run_with_drafts(tiny_k3, tmp_path, **TWO_RANKS, **options)
    assert len(calls := engine.llm.collective_rpc(mega_moe_calls)) == 4 and min(calls) >= 10


@pytest.mark.chips("a3")
@forked
def test_data_parallelism(tiny_k3, tmp_path):
    """The engines share their experts. While one has work, the other takes steps with no request."""
    model, drafts, _ = speculation("dspark", tiny_k3, tmp_path)
    options = drafts | {"enable_expert_parallel": True, "additional_config": settings_of("decode")}
    group = {"SIZE": 2, "MASTER_IP": "127.0.0.1", "MASTER_PORT": free_port()}
    context = multiprocessing.get_context("fork")
    failures = context.SimpleQueue()

    def run(rank):
        try:
            for name, value in (group | {"RANK": rank, "RANK_LOCAL": rank}).items():
                os.environ[f"VLLM_DP_{name}"] = str(value)
            engine = Engine(model, max_num_seqs=3, compilation_config=GRAPHS, **options)
            assert engine.core.vllm_config.parallel_config.data_parallel_size == 2
            reference = ReferenceK3(tiny_k3)
            for turn in range(2):
                if turn == rank:
                    generate_across_a_block(engine, reference)
                    continue
                for prompt in (TEXT[9:14], TEXT[19:59]):  # Its calls end together with the other's.
                    assert errors(*engine.generate([prompt], 4), reference).mean() < MEAN_ERROR
            assert_ours_ran_on_every_rank(engine)
            failures.put("")
        except BaseException:
            failures.put(traceback.format_exc())

    for rank in range(2):
        context.Process(target=run, args=(rank,)).start()
    for _ in range(2):
        assert not (failure := failures.get()), failure
