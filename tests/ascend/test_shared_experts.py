"""The layer `shared_experts` in vllm-ascend's runner, against the float64 model."""

import inspect
import os

import pytest
import torch

from tests.support.ascend.engine import TEXT, Engine, errors, forked, loaded_worker, our_log
from tests.support.ascend.npu.libraries import DEFINITIONS
from tests.support.formats import quantized
from tests.support.k3_reference import ReferenceK3
from vllm_ascend_k3.fixtures import MODEL

pytestmark = pytest.mark.usefixtures("worker_imports")

OPTIONS = {"compilation_config": {"cudagraph_capture_sizes": [4]}, "max_num_batched_tokens": 32}
PARALLEL = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
OVERLAP = {"additional_config": {"enable_cpu_binding": False, "multistream_overlap_shared_expert": True}}
PROMPTS, TOKENS = [TEXT[:3], TEXT[:30], TEXT[:5]], [5, 4, 5]


def serve(folder, operator, **options):
    os.environ["VLLM_ASCEND_K3_LAYERS"] = "kda,shared_experts"
    engine, reference = Engine(folder, **OPTIONS | PARALLEL | options), ReferenceK3(folder, ranks=2)
    assert torch.cat([errors(x, reference) for x in engine.generate(PROMPTS, TOKENS)]).mean() < 0.03
    for rank in engine.ranks():
        assert rank.layers["K3ForCausalLM", "shared_experts"] == "ours" and operator in rank.operators
        assert "decode+padding" in rank.kinds and rank.replays
    return engine


@pytest.mark.long
@pytest.mark.chips("a5")
@forked
def test_the_released_format_on_a_second_stream():
    """vllm-ascend then checks that the stages give the bits of the whole MLP."""
    serve(MODEL, "situ_and_mul", **OVERLAP)


def gather_int8_from(worker, tokens):
    """Also notes the rows of each quantisation of the hidden state."""
    from vllm_ascend_k3.platforms.ascend import shared_experts

    shared_experts.FEWEST_TOKENS_IN_INT8, worker.rows = tokens, []
    quantize = DEFINITIONS["torch_npu.npu_dynamic_quant"]
    quantize = getattr(quantize, "original", quantize)

    def counted(x, **options):
        worker.rows += [len(x)] * (x.shape[1] == 256)
        return quantize(x, **options)

    counted.original = quantize
    DEFINITIONS["torch_npu.npu_dynamic_quant"] = counted


def rows_quantized(worker):
    return sum(worker.rows)


@pytest.mark.long
@pytest.mark.chips("a3")
@forked
def test_w4a8_gives_the_same_bits_whichever_it_gathers(tmp_path):
    folder = quantized(MODEL, tmp_path / "k3", "w4a8", rotate=True)
    engine = serve(folder, "dequant_situ_quant", quantization="ascend", enable_prefix_caching=False)
    results, rows = [], []
    for fewest in (1000, 8):
        engine.llm.collective_rpc(gather_int8_from, args=(fewest,))
        # An odd number of tokens leaves the second rank a row of padding.
        (result,) = engine.generate([TEXT[:21]], 1, prompt_logprobs=0)
        results.append([x.logprob for row in result.prompt_logprobs[1:] for x in row.values()])
        rows.append(engine.llm.collective_rpc(rows_quantized)[0])
    # Each of three MoE layers quantises its own half of the rows.
    assert results[0] == results[1] and rows[0] - rows[1] in (3 * 10, 3 * 11)


@pytest.mark.long
@pytest.mark.chips("a3")
@forked
def test_w4a8_on_a_second_stream(tmp_path):
    serve(quantized(MODEL, tmp_path / "k3", "w4a8"), "dequant_situ_quant", quantization="ascend", **OVERLAP)


@pytest.mark.long
@pytest.mark.chips("a5")
@forked
def test_cann_keeps_mxfp8(tmp_path):
    log = our_log()
    loaded_worker(quantized(MODEL, tmp_path / "k3", "w4a8-mxfp"), quantization="ascend")
    assert any(line.startswith("shared_experts of K3ForCausalLM: unused, because") for line in log)


@pytest.mark.chips("a3")
def test_each_private_name_is_still_there():
    from vllm_ascend_k3.platforms.ascend.shared_experts import Int8SharedExperts as ours

    def parameters(cls, name):
        return list(inspect.signature(getattr(cls, name)).parameters)

    for name in ("_gather_sp_input", "_prepare_gate_up_input", "_run_a8_int_mlp"):
        assert parameters(ours, name) == parameters(ours.__base__, name)
    assert parameters(ours, "_wait_for_routed_stage") == ["self", "milestones", "event", "name"]
    assert parameters(ours, "_select_mlp_path") == ["self"]
