"""A decode server with our connector can prefill, whatever vllm-ascend's guide has set."""

import pytest

from tests.support.ascend.engine import AS_RELEASED, OPTIONS, forked, loaded_worker, our_log
from tests.support.formats import quantized
from tests.support.random_k3 import TP16_MLA, write_checkpoint
from vllm_ascend_k3.fixtures.drafts import DSPARK_GQA
from vllm_ascend_k3.fixtures.multimodal import write_multimodal_checkpoint
from vllm_ascend_k3.kv_transfer import STOCK_MODULE

pytestmark = [pytest.mark.chips("a3"), pytest.mark.usefixtures("worker_imports")]

OURS = {"kv_connector": "K3MooncakeConnector", "kv_role": "kv_consumer"}
STOCK = OURS | {"kv_connector": "MooncakeConnectorV2"}
WRAPPED = OURS | {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [OURS]}}


@forked
def test_dp_engines_agree_on_each_step_despite_the_recompute_scheduler(tiny_k3, monkeypatch):
    from vllm import EngineArgs
    from vllm_ascend import ascend_forward_context as context
    from vllm_ascend import utils

    # As in a cluster: MC2 has room for a decode step, and a prompt takes another collective.
    methods = context.MoECommType
    monkeypatch.setattr(utils, "get_potential_max_tokens", lambda: 4)
    monkeypatch.setattr(
        context, "select_moe_comm_method", lambda tokens, _: methods.MC2 if tokens <= 4 else methods.ALLTOALL
    )

    def skips_the_sync(transfer, settings):
        options = {"additional_config": settings, "kv_transfer_config": transfer, "data_parallel_size": 2}
        config = EngineArgs(str(tiny_k3), **OPTIONS | options).create_engine_config()
        skips = utils.should_skip_allreduce_across_dp_group(config)
        assert ("Recompute" in str(config.scheduler_config.scheduler_cls)) == skips
        return skips

    log, on = our_log(), {"recompute_scheduler_enable": True}
    assert skips_the_sync(STOCK, {"scheduler_config": dict(on)}) and not log
    assert not skips_the_sync(OURS, {"scheduler_config": dict(on)})
    assert "Turning recompute_scheduler_enable off" in log[-1]
    assert not skips_the_sync(OURS, {"recompute_scheduler_enable": "true"})
    leased = STOCK | {"kv_connector_module_path": STOCK_MODULE}
    assert not skips_the_sync(leased, {"scheduler_config": dict(on)})
    assert not skips_the_sync(WRAPPED, {"scheduler_config": dict(on)})


@forked
def test_the_stock_prolog_leaves_the_weights_that_a_prompt_needs(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_K3_LAYERS", "stock")
    kda = {"num_heads": 2, "short_conv_kernel_size": 4, "kda_layers": [1], "full_attn_layers": [2]}
    mla = TP16_MLA | {"hidden_size": 192, "q_lora_rank": 64}
    source = write_checkpoint(tmp_path, mxfp4=False, kda=kda, num_hidden_layers=2, **mla)
    folder = quantized(source, tmp_path_factory.mktemp("int8") / "w4a8", "w4a8")
    worker = loaded_worker(folder, quantization="ascend", kv_transfer_config=OURS, enforce_eager=True)
    impl = worker.model_runner.model.model.layers[1].self_attn.impl
    assert impl.enable_mlapo and worker.vllm_config.scheduler_config.max_num_batched_tokens <= 1024
    assert impl.fused_qkv_a_proj.weight is not None and impl.q_proj.weight is not None


@pytest.mark.parametrize("mlapo", [True, False])
@forked
def test_keeping_them_is_not_asked_where_vllm_ascend_would_refuse_it(mlapo, tiny_k3, tmp_path):
    options = {"additional_config": {"enable_cpu_binding": False, "enable_mlapo": mlapo}}
    draft = {"method": "dspark", "model": str(DSPARK_GQA), "num_speculative_tokens": 3}
    model = write_multimodal_checkpoint(tmp_path, tiny_k3)
    worker = loaded_worker(model, kv_transfer_config=OURS, speculative_config=draft, **options, **AS_RELEASED)
    assert worker.vllm_config.additional_config["mlapo_keep_prefill_weights"] == mlapo
