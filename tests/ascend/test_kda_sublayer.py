"""Which steps take one launch for a whole KDA layer, and that they give the float64 model's outputs."""

import os
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from tests.support.ascend.engine import TEXT, Engine, errors, forked, loaded_worker
from tests.support.ascend.npu import graph
from tests.support.ascend.speculation import speculation
from tests.support.formats import quantized
from tests.support.k3_reference import ReferenceK3
from tests.support.published import MEAN_ERROR
from tests.support.random_k3 import TP16_MLA, write_checkpoint
from tests.support.reloading import scrambled
from vllm_ascend_k3 import ops

pytestmark = pytest.mark.usefixtures("worker_imports")


def assert_right(results, folder, bound=MEAN_ERROR):
    reference = ReferenceK3(folder)
    assert max(errors(result, reference).mean() for result in results) < bound


@pytest.mark.chips("a3")
@forked
def test_why_it_stays_out(tiny_k3):
    from vllm_ascend_k3.platforms.ascend import backends, features, kda, kda_sublayer, models
    from vllm_ascend_k3.platforms.ascend.trial.run import TrialResult

    os.environ["VLLM_ASCEND_K3_LAYERS"] = "kda,kda_sublayer"
    with patch.object(models, "install_layers"):
        worker = loaded_worker(tiny_k3)
    config, layer = worker.vllm_config, worker.model_runner.model.model.layers[0].self_attn
    assert "needs the layer kda" in kda_sublayer.install(layer, config).reason
    kda.install(layer, config)
    for change, reason in (
        (patch.object(layer.o_proj, "custom_op", object()), "o_proj"),
        (patch.object(layer.f_b_proj, "quant_method", object()), "neither plain"),
        (patch.object(layer, "hidden_size", 72), "C is 72"),
        (patch.object(features.get_ascend_config(), "weight_nz_mode", 2), "weight_nz_mode"),
        (patch.object(config.cache_config, "use_kda_recoverssm", True), "replay"),
        (patch.object(config, "lora_config", object()), "LoRA"),
        (patch.dict(backends.trial_results, kda_sublayer=TrialResult("failed", reason="planted")), "planted"),
    ):
        with change:
            assert reason in kda_sublayer.install(layer, config).reason and type(layer) is kda.DeltaAttention
    assert kda_sublayer.install(layer, config).served_by == "ours"

    context = SimpleNamespace(attn_metadata={layer.prefix: SimpleNamespace(num_prefills=0)})
    context.cudagraph_runtime_mode = None
    with patch.object(kda_sublayer, "get_forward_context", lambda: context):
        assert layer.fused_step(17) is None  # With unquantised weights, that many are no faster.


@pytest.mark.long
@pytest.mark.chips("a3")
@pytest.mark.parametrize("mode", ["layerwise", "direct"])
@forked
def test_w4a8_is_one_launch_in_a_graph_and_follows_a_reload(tmp_path, monkeypatch, mode):
    from vllm.model_executor.model_loader import utils as loading

    from vllm_ascend_k3.platforms.ascend.kda_sublayer import Sublayer

    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    # vLLM takes the mock's weights for offloaded ones, and would copy them. On a device they stay in place.
    monkeypatch.setattr(loading, "device_loading_context", lambda module, device: nullcontext(module))
    fields = {"num_hidden_layers": 2, "hidden_size": 160, "intermediate_size": 64}
    kda = {"num_heads": 2, "short_conv_kernel_size": 4, "kda_layers": [1], "full_attn_layers": [2]}
    (tmp_path / "plain").mkdir()
    folder = quantized(
        write_checkpoint(tmp_path / "plain", mxfp4=False, kda=kda, **fields), tmp_path / "w", "w4a8"
    )
    forward, captured = Sublayer.forward, []

    def watched(layer, **arguments):
        calls = graph._recording
        start = len(calls or ())
        result = forward(layer, **arguments)
        if calls is not None:
            captured.append(Counter(str(call[0]) for call in calls[start:] if not call[0].is_view))
        return result

    graphs = {"cudagraph_capture_sizes": [4], "cudagraph_mode": "FULL_DECODE_ONLY"}
    with patch.object(Sublayer, "forward", watched):
        engine = Engine(
            scrambled(folder, tmp_path / "other"), quantization="ascend", compilation_config=graphs
        )
    assert captured and all(calls == {"vllm_ascend_k3.npu_kda_sublayer.default": 1} for calls in captured)
    engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
    assert_right(engine.generate([range(9), range(20, 25), range(30, 32)], 5), folder, 0.03)
    assert "decode+padding" in engine.kinds and graph.Graph.replays

    # The rows that a prompt is multiplied by are vllm-ascend's own, which keep their values.
    layer = engine.runner.model.model.layers[0].self_attn
    gates, storage = layer.fused_bfg_proj, layer.gate_factors.rows.untyped_storage()
    assert storage.data_ptr() == gates.weight.data_ptr() == gates.f_a_weight.untyped_storage().data_ptr()
    assert storage.nbytes() == gates.weight.nbytes + gates.f_a_weight.nbytes + gates.weight[:2].nbytes
    torch.testing.assert_close(
        gates.weight[2:258], (gates.f_b_weight.float() @ gates.f_a_weight.float()).bfloat16()
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("format", "heads"),
    [
        pytest.param("w4a8", 6, marks=pytest.mark.chips("a3")),
        pytest.param("", 12, marks=pytest.mark.chips("a5")),
    ],
)
@forked
def test_a_ranks_heads_at_the_released_width(tmp_path, tmp_path_factory, format, heads):
    kda = {"num_heads": heads, "short_conv_kernel_size": 4, "kda_layers": [1], "full_attn_layers": [2]}
    folder = write_checkpoint(
        tmp_path, mxfp4=False, kda=kda, num_hidden_layers=2, intermediate_size=64, **TP16_MLA
    )
    if format:
        folder = quantized(folder, tmp_path_factory.mktemp("wide") / format, format)
    os.environ["VLLM_ASCEND_K3_LAYERS"] = "kda,kda_sublayer"
    engine = Engine(folder, quantization="ascend" if format else None, enforce_eager=True, max_model_len=256)
    assert_right(engine.generate([range(3), range(10, 15)], 4), folder, 0.03)
    assert (
        ops.launch_counts()["kda_sublayer", "ascendc"] == 3
        and ("kda_decode", "ascendc") not in ops.launch_counts()
    )


@pytest.mark.long
@pytest.mark.parametrize("sequence_parallel", [False, True])
@forked
def test_the_ranks_terms_are_summed(tiny_k3, tmp_path, chip, sequence_parallel):
    """By an all-reduce; by the decoder layer's ReduceScatter; and on A5 by that of `o_proj` itself."""
    os.environ["VLLM_ASCEND_K3_LAYERS"] = "kda,kda_sublayer"
    model, drafts, _ = speculation("dspark", tiny_k3, tmp_path)
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [12]}
    parallel = {"tensor_parallel_size": 2, "enable_expert_parallel": sequence_parallel}
    engine = Engine(model, max_num_seqs=2, compilation_config=graphs, **drafts, **parallel)
    assert_right(engine.generate([TEXT[:30], TEXT[:5]], [12, 2]), tiny_k3)
    assert engine.accepted_drafts() > 0
    for rank in engine.ranks():
        assert "kda_sublayer" in rank.operators and "drafts+padding" in rank.kinds and rank.replays

    def owns_the_collective(worker):
        return worker.get_model().language_model.model.layers[0].self_attn.o_proj.custom_op is not None

    assert engine.llm.collective_rpc(owns_the_collective) == [sequence_parallel and chip == "a5"] * 2


@pytest.mark.long
@pytest.mark.chips("a3")
@forked
def test_a_piecewise_graph_keeps_the_separate_launches(tiny_k3):
    """It is captured on a decode step, and replayed for prompts too."""
    os.environ["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "1"
    graphs = {"cudagraph_mode": "PIECEWISE", "cudagraph_capture_sizes": [4]}
    engine = Engine(tiny_k3, compilation_config=graphs)
    assert_right(engine.generate([TEXT[:3]], 4), tiny_k3)
    assert graph.Graph.replays and "kda_sublayer of K3ForCausalLM: ours" in engine.log
