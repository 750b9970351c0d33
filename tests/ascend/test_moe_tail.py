"""The layer `moe_tail` in vllm-ascend's runner, against the float64 model."""

import os
from unittest.mock import patch

import pytest
import torch

from tests.support.ascend.engine import TEXT, Engine, errors, forked, loaded_worker, our_log
from tests.support.formats import quantized
from tests.support.k3_reference import ReferenceK3
from tests.support.published import MEAN_ERROR
from tests.support.reloading import scrambled
from vllm_ascend_k3.fixtures import MODEL
from vllm_ascend_k3.platforms.ascend import rules

pytestmark = pytest.mark.usefixtures("worker_imports")

OPTIONS = {"compilation_config": {"cudagraph_capture_sizes": [4]}, "max_num_batched_tokens": 32}
PARALLEL = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
# The second prompt has more rows than the layer serves, and three decodes leave a row of padding.
PROMPTS, TOKENS = [TEXT[:3], TEXT[:30], TEXT[:5]], [5, 4, 5]


def watch_stock(worker):
    """Notes the rows that vllm-ascend's up projections get."""
    worker.rows = set()
    for name, module in worker.get_model().named_modules():
        if name.endswith("routed_expert_up_proj"):
            module.register_forward_hook(lambda module, given, result: worker.rows.add(len(result[0])))


def rows_left(worker):
    return worker.rows


def assert_close(engine, folder, bound):
    results, reference = engine.generate(PROMPTS, TOKENS), ReferenceK3(folder)
    assert torch.cat([errors(result, reference) for result in results]).mean() < bound


def serve(folder, bound, **options):
    engine = Engine(folder, **OPTIONS | options)
    engine.llm.collective_rpc(watch_stock)
    assert_close(engine, folder, bound)
    for rank, rows in zip(engine.ranks(), engine.llm.collective_rpc(rows_left), strict=True):
        assert rank.layers["K3ForCausalLM", "moe_tail"] == "ours" and "moe_tail" in rank.operators
        assert "decode+padding" in rank.kinds and rank.replays and min(rows) > rules.MOE_TAIL_ROWS
    return engine


@pytest.mark.long
@pytest.mark.chips("a3")
@forked
def test_w4a8_with_quarot_and_sequence_parallelism(tmp_path):
    serve(quantized(MODEL, tmp_path / "w4a8", "w4a8", rotate=True), 0.03, quantization="ascend", **PARALLEL)


@pytest.mark.long
@pytest.mark.chips("a5")
@forked
def test_the_released_format_with_sequence_parallelism():
    os.environ["VLLM_ASCEND_K3_LAYERS"] = "kda,mla_prolog,moe_front,moe_tail"
    serve(MODEL, 0.03, **PARALLEL)


@pytest.mark.long
@pytest.mark.chips("a3")
@forked
def test_tensor_parallelism_and_a_reload(tiny_k3, tmp_path):
    """The graphs that were captured with the first weights must read the second."""
    os.environ["VLLM_ASCEND_K3_LAYERS"] = "moe_tail"
    other = scrambled(tiny_k3, tmp_path / "other")
    engine = serve(tiny_k3, MEAN_ERROR, tensor_parallel_size=2)
    before = engine.generate(PROMPTS, TOKENS)
    for folder, is_same in ((other, False), (tiny_k3, True)):
        engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
        after = engine.generate(PROMPTS, TOKENS)
        assert (
            [x.outputs[0].token_ids for x in after] == [x.outputs[0].token_ids for x in before]
        ) == is_same
    assert_close(engine, tiny_k3, MEAN_ERROR)


@pytest.mark.chips("a3")
@forked
def test_where_it_is_off_and_why(tiny_k3):
    from vllm_ascend_k3 import ops
    from vllm_ascend_k3.platforms.ascend import moe_tail

    log, worker = our_log(), loaded_worker(tiny_k3)
    assert any(line.startswith("moe_tail of K3ForCausalLM: off by default, because") for line in log)
    transform, config = worker.get_model().model.layers[-1].mlp.routed_output_transform, worker.vllm_config
    for name, value, reason in (
        ("quant_method", object(), "neither plain"),
        ("input_size", 48, "width is 48"),
    ):
        with patch.object(transform.up_proj, name, value):
            assert reason in moe_tail.install(transform, config).reason
    assert not isinstance(transform, moe_tail.RoutedOutputTransform)

    x = torch.randn(2, transform.up_proj.input_size).bfloat16()
    want = transform(x)
    assert moe_tail.install(transform, config) == rules.OURS
    torch.testing.assert_close(transform(x), want)
    # Some of ModelSlim's recipes give a norm a bias, which our operator lacks.
    transform.norm.bias, transform.norm.bias_loaded = torch.nn.Parameter(torch.ones_like(x[0])), True
    assert not torch.allclose(transform(x), want, atol=0.01)
    assert ops.launch_counts()["moe_tail", "ascendc"] == 1
