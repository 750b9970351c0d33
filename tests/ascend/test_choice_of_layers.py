"""What each deployment gets of our layers. All must load, and the log must say why a layer is not ours."""

import logging
import os
from unittest.mock import patch

import pytest
import torch

from tests.support.ascend.engine import forked, loaded_worker, our_log
from tests.support.ascend.speculation import speculation
from vllm_ascend_k3.ops.ascendc import twin
from vllm_ascend_k3.platforms.ascend import rules, support

pytestmark = [pytest.mark.usefixtures("worker_imports"), pytest.mark.chips("a3")]

NGRAM = {"method": "ngram", "prompt_lookup_max": 2}
# The options, the environment, and a word of the reason for each layer that is not ours.
CASES = {
    "sequence parallel": ({"tensor_parallel_size": 2, "enable_expert_parallel": True}, {}, {}),
    "pipeline parallel": (
        {"pipeline_parallel_size": 2},
        {"VLLM_PP_LAYER_PARTITION": "3,1"},
        {},
    ),
    "decode context parallel": (
        {"tensor_parallel_size": 2, "decode_context_parallel_size": 2},
        {},
        {},
    ),
    "prefill context parallel": (
        {"prefill_context_parallel_size": 2},
        {},
        dict.fromkeys(("kda", "mla_prolog", "state_copy", "kda_sublayer"), "context parallelism"),
    ),
    "float16 without prefix caching": (
        {"dtype": "float16", "enable_prefix_caching": False},
        {},
        {
            "kda": "float16",
            "mla_prolog": "float16",
            "state_copy": "prefix caching is off",
            "kda_sublayer": "float16",
            "moe_front": "float16",
            "shared_experts": "float16",
        },
    ),
    "long drafts and an NZ cache": (
        {
            "speculative_config": NGRAM | {"num_speculative_tokens": 16},
            "additional_config": {"enable_kv_nz": True},
            "kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_consumer"},
        },
        {},
        {"kda": "up to 16 steps", "kda_sublayer": "up to 16 steps", "mla_prolog": "enable_kv_nz"},
    ),
    "a prefill server with channel-first conv states": (
        {"kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_producer"}},
        {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"},
        {
            "kda": "is DS",
            "mla_prolog": "only prefills",
            "state_copy": "is DS",
            "kda_sublayer": "only prefills",
        },
    ),
    "torch under graphs": (
        {},
        {"VLLM_ASCEND_K3_BACKEND": "torch"},
        dict.fromkeys(("kda", "mla_prolog", "kda_sublayer"), "a graph cannot capture"),
    ),
}


def classes(worker):
    layers = worker.model_runner.model.model.layers
    kda, mla, state = layers[0].self_attn, layers[2].self_attn.impl, worker.model_runner.model_state
    return {
        "kda": type(kda),
        "mla_prolog": type(mla),
        "state_copy": type(state),
        "kda_sublayer": type(kda) if type(kda).__name__ == "Sublayer" else object,
        "moe_front": type(layers[1].mlp.gate),
        "shared_experts": type(layers[1].mlp.shared_experts.act_fn),
    }


def is_ours(cls):
    return cls.__module__.startswith("vllm_ascend_k3.")


@pytest.mark.parametrize("case", CASES)
@forked
def test_a_deployment(tiny_k3, case):
    options, environment, reasons = CASES[case]
    os.environ.update(environment)
    log, warned = our_log(), our_log(logging.WARNING)
    built = classes(loaded_worker(tiny_k3, **options))
    outcomes = dict(line.split(" of K3ForCausalLM: ") for line in log)
    assert len(log) == len(outcomes) == len(support.DEFAULT_LAYERS)
    for name in built:
        outcome = outcomes[name]
        assert reasons[name] in outcome.partition("because")[2] if name in reasons else outcome == "ours"
        assert is_ours(built[name]) == ("ours" in outcome.partition(",")[0])
    # A layer that has no work, or is not wanted here, has not fallen back.
    quiet = ("ours", "unused", "off by default")
    assert warned == [line for line in log if not line.partition("ForCausalLM: ")[2].startswith(quiet)]


@forked
def test_stock_layers_under_our_model(tiny_k3):
    os.environ["VLLM_ASCEND_K3_LAYERS"] = "stock"
    worker = loaded_worker(tiny_k3)
    assert is_ours(type(worker.model_runner.model)) and not any(map(is_ours, classes(worker).values()))


@forked
def test_kimi_linear_is_left_alone(kimi_linear):
    log = our_log()
    assert not any(map(is_ours, classes(loaded_worker(kimi_linear, load_format="dummy")).values()))
    assert log == ["vllm-ascend-k3 leaves all layers to vllm-ascend, because this is Kimi Linear"]


@forked
def test_replay_in_a_pipeline_is_refused_whoever_serves_the_layers(tiny_k3, tmp_path):
    os.environ["VLLM_ASCEND_K3_LAYERS"] = "stock"
    model, options, _ = speculation("dspark", tiny_k3, tmp_path)
    with pytest.raises(ValueError, match=r"Leave out --use-replayssm, .* pipeline parallelism"):
        loaded_worker(model, pipeline_parallel_size=2, use_replayssm=True, **options)


def tried_but_not_installed(model, layers):
    from vllm_ascend_k3.platforms.ascend import models

    os.environ["VLLM_ASCEND_K3_LAYERS"] = layers
    with patch.object(models, "install_layers"):
        return loaded_worker(model)


@forked
def test_the_other_reasons_and_then_new_weights(tiny_k3):
    """On one loaded model, whose layers are told what those deployments would tell them."""
    from vllm_ascend_k3.platforms.ascend import features, kda, mla

    worker = tried_but_not_installed(tiny_k3, "kda,mla_prolog")
    config, layers = worker.vllm_config, worker.model_runner.model.model.layers
    delta, latent = layers[0].self_attn, layers[2].self_attn
    for change, reason in (
        (patch.object(twin, "is_built", lambda soc: False), "is not built"),
        (patch.object(latent.impl, "fa_quant_layer", True), "the cache is quantised"),
        (patch.object(latent.impl.q_proj, "quant_method", object()), "neither plain"),
        (patch.object(config, "lora_config", object()), "LoRA"),
        (patch.object(features, "get_offloader", object), "offloaded"),
        (patch.object(features.envs, "VLLM_BATCH_INVARIANT", True), "VLLM_BATCH_INVARIANT"),
    ):
        with change:
            assert reason in mla.install(latent, config).reason and not is_ours(type(latent.impl))
    with patch.object(delta, "qkv_layout", object()):
        assert (
            "fine-grained TP" in kda.install(delta, config).reason and type(delta) is kda.ChunkDeltaAttention
        )
    config.model_config.dtype = torch.float16
    named = patch.dict(os.environ, VLLM_ASCEND_K3_BACKEND="ascendc")
    with named, pytest.raises(ValueError, match=r"VLLM_ASCEND_K3_BACKEND.*float16"):
        kda.install(layers[1].self_attn, config)

    # Graphs hold the packed weights' addresses, so a reload must fill them in place.
    assert mla.install(latent, config).served_by == "ours"
    latent.impl.process_weights_after_loading(torch.bfloat16)
    packed = latent.impl.prolog.up_q
    before = packed.clone()
    latent.impl.q_proj.weight.data.neg_()
    latent.impl.process_weights_after_loading(torch.bfloat16)
    assert latent.impl.prolog.up_q is packed and torch.equal(packed, -before)


@forked
def test_the_router_and_the_decode_attention_say_why_they_stay_out(tiny_k3):
    from vllm_ascend_k3.platforms.ascend import mla_decode, router

    worker = tried_but_not_installed(tiny_k3, "router,mla_decode")
    config, layer = worker.vllm_config, worker.model_runner.model.model.layers[2]
    latent, experts = layer.self_attn, layer.mlp.experts.routed_experts
    assert "a graph cannot capture" in mla_decode.install(latent, config).reason
    for owner, name, value, reason in (
        (latent.impl, "is_draft_model", True, "draft"),
        (latent.impl, "use_dcp", True, "context parallelism"),
        (latent.impl, "fa_quant_layer", True, "quantised"),
        (latent.impl, "use_flashmla", True, "FlashMLA"),
        (latent.impl, "enable_kv_nz", True, "enable_kv_nz"),
    ):
        with patch.object(owner, name, value):
            assert reason in mla_decode.install(latent, config).reason and not is_ours(type(latent.impl))
    for name, value, reason in (
        ("scoring_func", "softmax", "sigmoid"),
        ("num_expert_group", 2, "by group"),
        ("eplb_state", object(), "replicas"),
    ):
        with patch.object(experts.router, name, value):
            assert reason in router.install(experts, config).reason
    assert "_compute_native_routing" not in vars(experts.router)


@forked
def test_a_named_layer_refuses_to_start_before_any_weight_is_read(tiny_k3):
    from vllm_ascend_k3.platforms.ascend.models import K3ForCausalLM

    os.environ.update(VLLM_ASCEND_K3_LAYERS="kda,state_copy", VLLM_SSM_CONV_STATE_LAYOUT="DS")
    K3ForCausalLM.load_weights = None
    with pytest.raises(ValueError, match=r"VLLM_ASCEND_K3_LAYERS names state_copy, .* is DS"):
        loaded_worker(tiny_k3)


@forked
def test_what_each_result_of_the_trial_costs_the_kda_layer(tiny_k3):
    from vllm_ascend_k3.platforms.ascend import backends, kda
    from vllm_ascend_k3.platforms.ascend.trial.run import TrialResult

    worker = tried_but_not_installed(tiny_k3, "kda")
    config, layer = worker.vllm_config, worker.model_runner.model.model.layers[0].self_attn
    stock = type(layer)
    for operator in ("chunk_kda_fwd", "causal_conv1d", "kda_decode"):
        for status in ("failed", "unsupported"):
            layer.__class__ = stock
            with patch.dict(backends.trial_results, {operator: TrialResult(status, "ascendc", "the cause")}):
                outcome = kda.install(layer, config)
            keeps_prefill = status == "unsupported" and operator != "chunk_kda_fwd"
            assert type(layer) is (kda.ChunkDeltaAttention if keeps_prefill else stock)
            assert operator in outcome.reason and "the cause" in outcome.reason

    failed = patch.dict(backends.trial_results, chunk_kda_fwd=TrialResult("failed", reason="the cause"))
    os.environ["VLLM_ASCEND_K3_BACKEND"] = "ascendc"
    with failed, pytest.raises(ValueError, match=r"BACKEND=ascendc cannot be met: .*the cause"):
        kda.install(layer, config)


@forked
def test_a_worker_without_the_trial_gets_no_layer(tiny_k3):
    from vllm_ascend.worker import worker

    worker.OwnWorker = type("OwnWorker", (worker.NPUWorker,), {})
    warned = our_log(logging.WARNING)
    built = classes(loaded_worker(tiny_k3, worker_cls=f"{worker.__name__}.OwnWorker"))
    assert not any(map(is_ours, built.values()))
    wanted = rules.default_layers(rules.Features(latent_projections="plain"))
    assert ["runs no trial" in line for line in warned] == [True] * len(wanted)


@pytest.mark.chips("a3")
@forked
def test_static_kernels_bring_a_super_kernel_that_ours_stay_out_of(tiny_k3):
    from vllm_ascend_k3.platforms import status

    warned, static = our_log(logging.WARNING), {"enable_static_kernel": True}
    loaded_worker(tiny_k3, additional_config={"ascend_compilation_config": static})
    assert [name for (_, name), (who, _) in status.layers.items() if who != "stock"] == ["state_copy"]
    assert warned and all("enable_super_kernel" in line for line in warned)


@pytest.mark.chips("a3")
@forked
def test_an_added_layer_overrules_the_default_and_may_fall_back(tiny_k3):
    from vllm_ascend_k3.platforms import status

    os.environ["VLLM_ASCEND_K3_LAYERS"] = "+moe_tail,+expert_ffn,-mla_prolog"
    loaded_worker(tiny_k3)  # With plain weights, `moe_tail` is no default and `expert_ffn` cannot serve.
    found = [status.layers["K3ForCausalLM", x] for x in ("kda", "moe_tail", "expert_ffn", "mla_prolog")]
    assert found == [("ours", True), ("ours", True), ("stock", True), ("stock", False)]
