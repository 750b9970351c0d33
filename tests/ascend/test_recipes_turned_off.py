"""With `VLLM_ASCEND_K3_LAYERS=none`, a preset's commands work on vllm-ascend alone."""

import contextlib
import os

import pytest

from tests.support.ascend import environment
from tests.support.ascend.engine import OPTIONS, forked, worker_of
from tests.support.ascend.startup import config_of, load_plugins, serve_parser
from tests.support.full_size import on_this_machine
from tests.support.published import assert_published_outputs
from vllm_ascend_k3.fixtures.multimodal import write_multimodal_checkpoint
from vllm_ascend_k3.recipes import loading
from vllm_ascend_k3.recipes.commands import processes
from vllm_ascend_k3.recipes.launching import running

OFF = {"environment": {"VLLM_ASCEND_K3_LAYERS": "none"}}


def stock_configs(recipe):
    os.environ.update(OFF["environment"])
    assert all(module.startswith("vllm_ascend.") for module in load_plugins())
    parser = serve_parser()
    return (config_of(process, parser) for process in processes(recipe) if process.role in recipe.roles)


def small(name, tiny_k3, folder):
    """The preset with the demo model in bfloat16, on one NPU for each role."""
    roles = {kind: {"tp": 1} for kind in loading.read(name).at().roles}
    options = {
        name: x for name, x in OPTIONS.items() if name not in ("skip_tokenizer_init", "disable_log_stats")
    }
    options |= {"language_model_only": True, "enforce_eager": True}
    model = {"path": str(write_multimodal_checkpoint(folder, tiny_k3)), "format": "bf16", "quarot": False}
    return loading.read(name).at(None, [OFF, {"model": model, "roles": roles, "options": options}])


@pytest.mark.chips("a5")
@pytest.mark.usefixtures("no_plugins")
@forked
def test_the_released_format_keeps_its_scheme(tmp_path):
    config = next(stock_configs(on_this_machine("a5-4node", None, tmp_path, OFF)))
    quantization = config.quant_config
    assert type(quantization).__module__.startswith("vllm_ascend.")
    scheme = quantization.target_scheme_map["Linear"]
    assert quantization._is_only_weight_mxfp4_packed(
        scheme["weights"], scheme["input_activations"], scheme["format"]
    )


@pytest.mark.usefixtures("no_plugins")
@forked
def test_prefill_decode_and_the_store_name_no_connector_of_ours(chip, tmp_path):
    roles = {kind: {"dp": 1, "tp": 8} for kind in ("prefill", "decode")}
    two_engines = {"chip": chip, "model": {"experts": 56}, "roles": roles}
    prefill, decode = stock_configs(on_this_machine("a3-xpyd", "latency", tmp_path, OFF, two_engines))
    assert "K3" not in repr((prefill.kv_transfer_config, decode.kv_transfer_config))
    assert all(x.kv_transfer_config.has_connector("MooncakeConnectorV2") for x in (prefill, decode))
    if chip == "a5":  # The store keeps FlashMLA off on prefill, and nothing would compare the pages.
        from vllm_ascend.attention.utils import use_component_major_mla_pd_layout as allows_flash_mla

        assert not allows_flash_mla(prefill) and not allows_flash_mla(decode)


@pytest.mark.long
@pytest.mark.chips("a3")
@pytest.mark.usefixtures("no_plugins")
@forked
def test_plain_weights_load(tiny_k3, tmp_path):
    [config] = stock_configs(small("a3-1node", tiny_k3, tmp_path))
    from vllm_ascend import ops, utils  # noqa: F401

    model = worker_of(config).model_runner.model
    assert not any(type(module).__module__.startswith("vllm_ascend_k3") for module in model.modules())


@pytest.mark.long
@pytest.mark.chips("a3")
def test_prefill_and_decode_serve_through_the_router(chip, tiny_k3, tmp_path):
    recipe = small("a3-pd", tiny_k3, tmp_path / "model")
    variables = environment.variables(chip, MC_FORCE_TCP="1")
    with contextlib.chdir(tmp_path), running(recipe, variables) as deployment:
        assert_published_outputs(deployment.front, alone=[])
        [decode] = deployment.servers["decode"]
        assert decode.metric("vllm:prompt_tokens_by_source_total", source="external_kv_transfer") > 100
        assert "k3_transfer" not in decode.text("/metrics")
