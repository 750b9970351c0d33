"""The layer `moe_front` in vllm-ascend's runner, against the float64 model."""

import os
from unittest.mock import patch

import pytest
import torch

from tests.support.ascend.engine import TEXT, Engine, errors, forked, loaded_worker, our_log
from tests.support.ascend.npu import operators
from tests.support.ascend.npu.libraries import DEFINITIONS
from tests.support.formats import quantized
from tests.support.k3_reference import ReferenceK3
from tests.support.published import MEAN_ERROR
from tests.support.random_k3 import TP16_MLA, write_checkpoint
from vllm_ascend_k3 import ops
from vllm_ascend_k3.fixtures import MODEL
from vllm_ascend_k3.platforms.ascend import rules

pytestmark = pytest.mark.usefixtures("worker_imports")

DECODE_ROWS = 4
OPTIONS = {"compilation_config": {"cudagraph_capture_sizes": [DECODE_ROWS]}, "max_num_batched_tokens": 32}
PARALLEL = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
# The second prompt has more rows than the layer is allowed here, and three decodes leave a row of padding.
PROMPTS, TOKENS, MOST_ROWS = [TEXT[:3], TEXT[:30], TEXT[:5]], [5, 4, 5], 8


def rows_left(worker):
    return DEFINITIONS["torch_npu.npu_moe_gating_top_k"].rows


def serve(folder, bound=MEAN_ERROR, reference=None, **options):
    """Gives the numbers of rows for which vllm-ascend's own top k ran, or was captured."""

    def top_k(logits, **modes):
        top_k.rows.add(len(logits))
        return operators.route(logits, **modes)

    top_k.rows, DEFINITIONS["torch_npu.npu_moe_gating_top_k"] = set(), top_k
    rules.MOE_FRONT_ROWS.update(A3=MOST_ROWS, A5=MOST_ROWS)
    engine = Engine(folder, **OPTIONS | options)
    results, reference = engine.generate(PROMPTS, TOKENS), reference or ReferenceK3(folder)
    assert torch.cat([errors(result, reference) for result in results]).mean() < bound
    for rank in engine.ranks():
        assert rank.layers["K3ForCausalLM", "moe_front"] == "ours" and "moe_front" in rank.operators
        assert "decode+padding" in rank.kinds and rank.replays
    return engine.llm.collective_rpc(rows_left)[0]


@pytest.mark.long
@pytest.mark.chips("a5")
@forked
def test_the_released_format_with_sequence_parallelism():
    assert min(serve(MODEL, 0.03, ReferenceK3(MODEL, mxfp8_activations=True), **PARALLEL)) > DECODE_ROWS


@pytest.mark.long
@pytest.mark.chips("a3")
@forked
def test_w4a8_with_quarot_and_sequence_parallelism(tmp_path):
    folder = quantized(MODEL, tmp_path / "w4a8", "w4a8", rotate=True)
    assert min(serve(folder, 0.03, quantization="ascend", **PARALLEL)) > DECODE_ROWS


@pytest.mark.long
@pytest.mark.chips("a3")
@forked
def test_tensor_parallelism_beside_the_layers_that_it_overlaps(tiny_k3):
    """`router` serves the larger steps, so vllm-ascend's top k never runs."""
    os.environ.update(VLLM_ASCEND_K3_LAYERS="router,moe_front", VLLM_ASCEND_K3_PRIORITY="moe_route=triton")
    assert not serve(tiny_k3, tensor_parallel_size=2)


@pytest.mark.long
@pytest.mark.chips("a3")
@forked
def test_when_named_it_runs_beside_the_shared_experts_stream(tiny_k3):
    os.environ["VLLM_ASCEND_K3_LAYERS"] = "moe_front"
    overlap = {"enable_cpu_binding": False, "multistream_overlap_shared_expert": True}
    assert min(serve(tiny_k3, additional_config=overlap, **PARALLEL)) > DECODE_ROWS


@pytest.mark.long
@pytest.mark.chips("a5")
@forked
def test_the_released_widths(tmp_path):
    """All 896 experts, but narrow ones."""
    sizes = {"num_experts": 896, "num_experts_per_token": 16, "routed_expert_hidden_size": 3584}
    sizes |= {"moe_intermediate_size": 8, "num_hidden_layers": 2, "first_k_dense_replace": 1}
    kda = {"num_heads": 2, "short_conv_kernel_size": 4, "kda_layers": [1], "full_attn_layers": [2]}
    folder = write_checkpoint(tmp_path, mxfp4=False, kda=kda, intermediate_size=64, **sizes, **TP16_MLA)
    assert min(serve(folder, 0.03, max_model_len=256, enable_prefix_caching=False)) > DECODE_ROWS


@pytest.mark.chips("a3")
@forked
def test_where_it_is_off_and_why(tiny_k3):
    from vllm_ascend.ascend_config import get_ascend_config

    from vllm_ascend_k3.platforms import status
    from vllm_ascend_k3.platforms.ascend import moe_front

    log, overlap = our_log(), {"multistream_overlap_shared_expert": True}
    worker = loaded_worker(tiny_k3, additional_config=overlap, **PARALLEL)
    assert any(line.startswith("moe_front of K3ForCausalLM: off by default, because") for line in log)
    assert status.layers["K3ForCausalLM", "moe_front"] == ("stock", False)  # So no alert is raised.

    model, config = worker.get_model(), worker.vllm_config
    moe = model.model.layers[-1].mlp
    for owner, name, value, reason in (
        (moe.experts.router, "eplb_state", object(), "replicas"),
        (moe.experts.router, "num_expert_group", 2, "by group"),
        (moe.routed_expert_down_proj, "quant_method", object(), "neither plain"),
        (moe.routed_expert_down_proj, "output_size", 100, "latent width is 100"),
        (get_ascend_config(), "weight_nz_mode", 2, "weight_nz_mode"),
    ):
        with patch.object(owner, name, value):
            assert reason in moe_front.install(model, config).reason
    assert not any(isinstance(module, moe_front.Gate) for module in model.modules())

    # Its choice of experts holds only for its own rows, and at the scale that it was given.
    assert moe_front.install(model, config) == rules.OURS
    layer, router, x = model.model.layers[-1], moe.experts.router, torch.randn(2, 256).bfloat16()
    weights = layer.mlp_res_proj.weight, layer.mlp_res_norm.weight
    layer.front(x, None, x[:, None], *weights, 1e-5, 1, layer.post_attention_layernorm.weight, 1e-5)
    logits, ours = moe.gate(x)[0], layer.ahead.results
    assert router._compute_native_routing(x, logits, None)[1] is ours.experts
    padded = torch.nn.functional.pad(logits, (0, 0, 0, 1))
    for rows, scale in ((padded, 1.0), (logits[:1], 1.0), (logits, 2.0)):
        router.routed_scaling_factor = scale
        want = ops.npu_moe_route(rows, moe.gate.e_score_correction_bias, 2, scale=scale)
        torch.testing.assert_close(router._compute_native_routing(x, rows, None), want)


@pytest.mark.long
@pytest.mark.chips("a3")
@forked
def test_fine_grained_shared_experts_overlap_their_gather_too(tiny_k3):
    from vllm_ascend.ascend_config import get_ascend_config

    from vllm_ascend_k3.platforms.ascend.features import features_of

    config = loaded_worker(tiny_k3, additional_config={"multistream_overlap_shared_expert": True}).vllm_config
    assert not rules.left_out("moe_front", features_of(config))
    get_ascend_config().finegrained_tp_config.shared_expert_tensor_parallel_size = 2
    assert "all-gather" in rules.left_out("moe_front", features_of(config))
