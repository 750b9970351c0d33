"""What is unsupported shows in the config alone: these checkpoints have no weights."""

import json
import logging
from importlib.metadata import version

import pytest
from vllm.config import ProfilerConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_ascend_k3.deploy.server import serve
from vllm_ascend_k3.errors import CommandError
from vllm_ascend_k3.fixtures import MODEL
from vllm_ascend_k3.fixtures.drafts import DSPARK_MLA
from vllm_ascend_k3.platforms.host import support

CONFIG = json.loads((MODEL / "config.json").read_text())
NGRAM = {"method": "ngram", "num_speculative_tokens": 2}
DSPARK = {"method": "dspark", "num_speculative_tokens": 5, "model": str(DSPARK_MLA)}


@pytest.fixture
def configure(host_platform, tmp_path):
    def configure(fields=(), **arguments):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | dict(fields)))
        return EngineArgs(str(tmp_path), skip_tokenizer_init=True, **arguments).create_engine_config()

    return configure


def test_chunked_prefill_and_prefix_caching_are_on_by_default(configure):
    config = configure()
    assert config.scheduler_config.enable_chunked_prefill
    assert config.cache_config.enable_prefix_caching


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"pipeline_parallel_size": 2, "async_scheduling": False}, "--pipeline-parallel-size"),
        ({"speculative_config": NGRAM | {"rejection_sample_method": "block"}}, "rejection_sample_method"),
        ({"pipeline_parallel_size": 4}, "a pipeline stage without a KDA layer"),
        ({"use_replayssm": True}, "--use-replayssm without"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype fp8"),
        ({"mamba_ssm_cache_dtype": "float16"}, "float16"),
        ({"dtype": "float16"}, "--dtype.*float16"),
        ({"kv_offloading_size": 1}, "offloading"),
        ({"enable_return_routed_experts": True}, "--enable-return-routed-experts"),
        ({"load_format": "sharded_state"}, "--load-format sharded_state"),
        ({"load_format": "mistral"}, "--load-format mistral for a folder without consolidated"),
        ({"disable_hybrid_kv_cache_manager": True}, "--disable-hybrid-kv-cache-manager"),
        ({"offload_group_size": 2}, "--offload-group-size"),
        ({"weight_transfer_config": {"backend": "ipc"}}, "--weight-transfer-config"),
        ({"diffusion_config": {"canvas_length": 8}}, "--diffusion-config"),
        ({"profiler_config": ProfilerConfig(profiler="cuda")}, "the profiler cuda"),
        ({"monokernel": True}, "--monokernel"),
        ({"kda_prefill_backend": "flashinfer"}, "--kda-prefill-backend flashinfer"),
        ({"attention_config": {"mla_prefill_backend": "TRTLLM_RAGGED"}}, "mla_prefill_backend TRTLLM_RAGGED"),
        ({"speculative_config": NGRAM | {"method": "suffix"}}, "method='suffix'"),
        (
            {"speculative_config": DSPARK | {"draft_tensor_parallel_size": 1}, "tensor_parallel_size": 2},
            "draft_tensor_parallel_size=1",
        ),
        ({"speculative_config": DSPARK | {"kv_cache_dtype": "fp8"}}, "kv_cache_dtype='fp8'"),
        ({"speculative_config": DSPARK | {"use_local_argmax_reduction": True}}, "use_local_argmax_reduction"),
    ],
)
def test_a_feature_that_does_not_work_is_refused(configure, arguments, complaint):
    with pytest.raises(ValueError, match=f"(?s)host platform does not support.*{complaint}"):
        configure({"quantization_config": None}, **arguments)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"hidden_act": "silu", "q_lora_rank": None}, "hidden_act='silu'.*without q_lora_rank"),
        ({"num_expert_group": 2}, "num_expert_group=2"),
        ({"linear_attn_config": CONFIG["linear_attn_config"] | {"use_full_rank_gate": False}}, "full_rank"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "mxfp4 quant"),
    ],
)
def test_a_model_that_is_not_k3_is_refused(configure, fields, complaint):
    with pytest.raises(ValueError, match=f"(?s)host platform does not support.*{complaint}"):
        configure(fields)


def test_another_architecture_is_refused(host_platform, tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}')
    with pytest.raises(ValueError, match=r"architecture GPT2LMHeadModel.*KimiLinearForCausalLM"):
        EngineArgs(str(tmp_path), skip_tokenizer_init=True).create_engine_config()


def test_an_unknown_backend_is_refused(configure, monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_K3_BACKEND", "abacus")
    with pytest.raises(ValueError, match=r"VLLM_ASCEND_K3_BACKEND.*abacus"):
        configure()


def test_each_flag_of_a_gpus_vision_tower_is_named(host_platform, tmp_path):
    from vllm_ascend_k3.fixtures.multimodal import write_multimodal_checkpoint

    model = write_multimodal_checkpoint(tmp_path / "images", MODEL)
    flags = {"mm_encoder_only": True, "mm_encoder_attn_backend": "FLASH_ATTN", "mm_encoder_attn_dtype": "fp8"}
    with pytest.raises(ValueError, match=r"(?s)encoder-only.*attn-backend FLASH_ATTN.*attn-dtype fp8"):
        EngineArgs(str(model), trust_remote_code=True, **flags).create_engine_config()


@pytest.mark.parametrize("loader", ["fastsafetensors", "instanttensor"])
def test_flags_that_only_make_a_gpu_faster_get_an_equivalent(configure, loader):
    config = configure(load_format=loader, enable_ep_weight_filter=True, all2all_backend="deepep_low_latency")
    assert config.load_config.load_format == "safetensors"
    assert config.parallel_config.all2all_backend == "allgather_reducescatter"
    assert not config.parallel_config.enable_ep_weight_filter


def test_a_choice_of_ascends_layers_gets_a_warning_and_a_misspelt_one_an_error(
    configure, monkeypatch, caplog
):
    monkeypatch.setattr(logging.getLogger("vllm.ascend_k3"), "handlers", [caplog.handler])
    monkeypatch.setenv("VLLM_ASCEND_K3_LAYERS", "stock")
    configure()
    assert "VLLM_ASCEND_K3_LAYERS=stock has no effect on the host platform" in caplog.text
    monkeypatch.setenv("VLLM_ASCEND_K3_LAYERS", "stok")
    with pytest.raises(ValueError, match="got 'stok'"):
        configure()
    with (
        pytest.raises(CommandError, match="got 'stok'"),
        serve(MODEL, [], {"VLLM_ASCEND_K3_PLATFORM": "host"}),
    ):
        pass


def test_another_vllm_is_refused(configure, monkeypatch):
    monkeypatch.setattr(support, "VLLM_VERSION", "9.9.9")
    with pytest.raises(RuntimeError, match=f"needs vLLM 9.9.9; found {version('vllm')}"):
        configure()
