"""tiny-k3 through vllm-ascend's worker, runner and graphs. Our operators run on the twin."""

import os
from statistics import mean

import pytest
import torch

from tests.support.ascend import environment
from tests.support.ascend.engine import (
    TEXT,
    Engine,
    errors,
    forked,
    loaded_worker,
    logprobs,
    our_log,
)
from tests.support.ascend.npu.graph import Graph
from tests.support.ascend.npu.libraries import DEFINITIONS
from tests.support.ascend.speculation import generate_across_a_block, speculation
from tests.support.k3_reference import ReferenceK3
from tests.support.published import MEAN_ERROR, PUBLISHED, compare_with_published
from vllm_ascend_k3 import ops

pytestmark = pytest.mark.usefixtures("worker_imports")

ON_THE_TWIN = {"chunk_kda_fwd", "kda_decode", "mla_prolog_v3"}


def assert_ours_ran(engine):
    assert engine.log[:3] == [
        f"{name} of K3ForCausalLM: ours" for name in ("kda", "mla_prolog", "state_copy")
    ]
    assert {operator for operator, backend in ops.launch_counts() if backend == "ascendc"} >= ON_THE_TWIN


@pytest.mark.long_on("a5")
@forked
def test_the_published_outputs_and_a_grammar(tiny_k3):
    from vllm.sampling_params import StructuredOutputsParams

    engine = Engine(
        tiny_k3,
        max_num_seqs=10,
        max_num_batched_tokens=512,
        compilation_config={"cudagraph_capture_sizes": [4, 10]},
        skip_tokenizer_init=False,
    )
    results = engine.generate([case["prompt"].encode() for case in PUBLISHED], 16)
    answers = [
        compare_with_published(case, result.outputs[0].token_ids, logprobs(result).tolist())
        for case, result in zip(PUBLISHED, results, strict=True)
    ]
    assert sum(strays for strays, _ in answers) <= 1
    assert mean(error for _, errors in answers for error in errors) < MEAN_ERROR
    # That leaves out a case that strays, and all that follows a near tie. The reference scores any path.
    reference = ReferenceK3(tiny_k3)
    assert max(errors(result, reference).mean() for result in results) < MEAN_ERROR

    [result] = engine.generate([TEXT[:30]], 3, structured_outputs=StructuredOutputsParams(regex="[0-9]+"))
    assert bytes(result.outputs[0].token_ids).isdigit()
    assert engine.kinds >= {"prefill", "prefill+decode", "decode", "decode+padding"} and Graph.replays
    assert_ours_ran(engine)


@pytest.mark.parametrize(
    "layers",
    [
        pytest.param("mla_decode,router,kda,mla_prolog", marks=pytest.mark.chips("a3")),
        pytest.param("kda,router,mla_decode", marks=pytest.mark.chips("a5")),
    ],
)
@pytest.mark.long
@forked
def test_the_router_and_the_decode_attention_in_triton(tiny_k3, layers):
    os.environ["VLLM_ASCEND_K3_LAYERS"] = layers
    os.environ["VLLM_ASCEND_K3_PRIORITY"] = "moe_route=triton,mla_decode=triton"
    graphs = {"cudagraph_capture_sizes": [3]}
    engine = Engine(tiny_k3, compilation_config=graphs, max_num_seqs=3, max_num_batched_tokens=32)
    for stock in ("npu_moe_gating_top_k", "npu_fused_infer_attention_score_v2"):
        del DEFINITIONS[f"torch_npu.{stock}"]
    # The longest crosses a page's end while the graph replays, beside rows of padding.
    results = engine.generate([TEXT[:1], TEXT[:9], (TEXT * 2)[:126]], [3, 7, 6])
    assert max(errors(result, ReferenceK3(tiny_k3)).mean() for result in results) < MEAN_ERROR
    assert engine.kinds >= {"prefill+decode", "decode+padding"} and Graph.replays
    assert sorted(engine.log) == sorted(f"{name} of K3ForCausalLM: ours" for name in layers.split(","))
    assert {("moe_route", "triton"), ("mla_decode", "triton")} <= ops.launch_counts().keys()
    assert (("mla_prolog_v3", "ascendc") in ops.launch_counts()) == ("mla_prolog" in layers)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("dspark", marks=pytest.mark.chips("a3")),
        pytest.param("mtp", marks=pytest.mark.chips("a5")),
    ],
)
@forked
def test_drafts(tiny_k3, tmp_path, kind):
    model, options, line = speculation(kind, tiny_k3, tmp_path)
    graphs = {"cudagraph_capture_sizes": [3 * (1 + options["speculative_config"]["num_speculative_tokens"])]}
    engine = Engine(model, compilation_config=graphs, max_num_seqs=3, **options)
    generate_across_a_block(engine, ReferenceK3(tiny_k3))
    assert engine.kinds >= {"prefill+drafts", "drafts+padding"} and Graph.replays
    assert_ours_ran(engine)
    assert line in engine.log and ("attn_res_fwd", "ascendc") in ops.launch_counts()


def mla_layers(model):
    impls = {module.impl for module in model.modules() if hasattr(module, "impl")}
    assert impls
    return impls


def assert_inner_norms_use(eps, model):
    """On a latent so small that the epsilon decides its scale."""
    for impl in mla_layers(model):
        for norm in (impl.q_a_layernorm, impl.kv_a_layernorm):
            latent = torch.full_like(norm.weight[None], 2**-10)
            want = norm.weight[None] * (2**-10 / (2**-20 + eps) ** 0.5)
            torch.testing.assert_close(norm(latent), want)
        if prolog := getattr(impl, "prolog", None):
            assert prolog.eps == eps


@pytest.mark.chips("a3")
@forked
def test_stock_layers_get_the_published_epsilon_too(tiny_k3):
    os.environ["VLLM_ASCEND_K3_LAYERS"] = "stock"
    assert_inner_norms_use(1e-6, loaded_worker(tiny_k3).model_runner.model)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("mtp", marks=pytest.mark.chips("a3")),
        pytest.param("dspark", marks=pytest.mark.chips("a5")),
    ],
)
@forked
def test_the_other_draft_loads(tiny_k3, tmp_path, kind):
    model, options, line = speculation(kind, tiny_k3, tmp_path)
    log = our_log()
    runner = loaded_worker(model, **options).model_runner
    assert line in log and all(impl.prolog is not None for impl in mla_layers(runner.speculator.model))
    assert_inner_norms_use(1e-6, runner.model)
    assert_inner_norms_use({"mtp": 1e-6, "dspark": 1e-5}[kind], runner.speculator.model)


@pytest.mark.chips("a3")
@forked
def test_replay_across_a_block(tiny_k3, tmp_path):
    model, options, _ = speculation("dspark", tiny_k3, tmp_path)
    graphs = {"cudagraph_capture_sizes": [18]}
    engine = Engine(model, compilation_config=graphs, max_num_seqs=3, use_replayssm=True, **options)
    generate_across_a_block(engine, ReferenceK3(tiny_k3))
    assert engine.kinds >= {"prefill+drafts", "drafts+padding"} and Graph.replays
    assert_ours_ran(engine)


@pytest.mark.long
@pytest.mark.chips("a5")
@forked
def test_replay_without_prefix_caching(tiny_k3, tmp_path):
    model, options, _ = speculation("dspark", tiny_k3, tmp_path)
    options |= {"use_replayssm": True, "enable_prefix_caching": False, "enforce_eager": True}
    engine = Engine(model, max_num_seqs=2, **options)
    # The third prompt is shorter than a step with drafts. The last is padded with placeholders.
    results = engine.generate([TEXT[:5], (TEXT * 2)[:130], TEXT[:3], TEXT[:1]], [40, 2, 2, 4])
    assert max(errors(result, ReferenceK3(tiny_k3)).mean() for result in results) < MEAN_ERROR
    assert "prefill+drafts" in engine.kinds and engine.log[0] == "kda of K3ForCausalLM: ours"


START = """
import os, sys
from tests.support.ascend.engine import OPTIONS
from vllm import LLM, SamplingParams

os.chdir(sys.argv[2])  # vllm-ascend writes a file there.
llm = LLM(sys.argv[1], enforce_eager=True, **OPTIONS)
prompt = {"prompt_token_ids": list(b'The "if" statement is used for')}
[result] = llm.generate([prompt], SamplingParams(max_tokens=6, temperature=0, detokenize=False))
print(bytes(result.outputs[0].token_ids))
"""


@pytest.mark.long
@pytest.mark.chips("a3")
def test_a_start_in_fresh_interpreters(chip, tiny_k3, tmp_path):
    """As a user's server starts: vLLM inspects the model in one process, and spawns the engine in another."""
    fresh = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "VLLM_CACHE_ROOT": str(tmp_path)}
    output = environment.python(chip, "-c", START, tiny_k3, tmp_path, **fresh).stdout
    assert "kda of K3ForCausalLM: ours" in output and "b' condi'" in output, output
