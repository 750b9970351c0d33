"""The two plugins side by side, in forks of a process that has loaded neither."""

import logging
import os
from importlib import metadata
from types import SimpleNamespace

import pytest

from tests.support.ascend.engine import forked, our_log
from tests.support.ascend.startup import load_plugins

pytestmark = [pytest.mark.chips("a3"), pytest.mark.usefixtures("no_plugins")]


def configure(model):
    from vllm import EngineArgs

    return EngineArgs(str(model), max_model_len=64, skip_tokenizer_init=True).create_engine_config()


@pytest.mark.parametrize("ours_first", [True, False])
@forked
def test_our_models_win_in_either_order(ours_first):
    assert load_plugins(ours_first) == {"vllm_ascend_k3.platforms.ascend.models"}


def pretend_another_version():
    version = metadata.version
    metadata.version = lambda package: "0.35.0" if package == "vllm-ascend" else version(package)
    return "tested with vllm-ascend 0.35.0rc1, and found 0.35.0"


def pretend_another_chip():
    from vllm_ascend import _build_info
    from vllm_ascend.device.device_config import get_device_config

    _build_info.__device_type__ = "A2"
    get_device_config.cache_clear()
    return "runs on A3 and A5, and this vllm-ascend is built for A2"


@pytest.mark.parametrize("pretend", [pretend_another_version, pretend_another_chip])
@forked
def test_it_steps_aside_with_a_warning_unless_a_layer_is_named(pretend, tiny_k3):
    cause, warned = pretend(), our_log(logging.WARNING)
    assert all(module.startswith("vllm_ascend.models.") for module in load_plugins())
    assert configure(tiny_k3).parallel_config.worker_cls.startswith("vllm_ascend.")
    assert [cause in line for line in warned] == [True]
    os.environ["VLLM_ASCEND_K3_LAYERS"] = "kda"
    with pytest.raises(ValueError, match=f"VLLM_ASCEND_K3_LAYERS names kda, .*{cause}"):
        configure(tiny_k3)


def turn_off():
    os.environ["VLLM_ASCEND_K3_LAYERS"] = "none"


@pytest.mark.parametrize("without_our_layers", [pretend_another_version, pretend_another_chip, turn_off])
@forked
def test_a_plain_prompt_s_grammar_applies_at_once_without_our_layers(without_our_layers):
    from vllm.reasoning.kimi_k3_reasoning_parser import KimiK3ReasoningParser
    from vllm.v1.structured_output import StructuredOutputManager

    without_our_layers()
    load_plugins()
    manager = object.__new__(StructuredOutputManager)
    manager.reasoner_cls = KimiK3ReasoningParser
    manager.tokenizer = SimpleNamespace(encode=lambda text, **_: list(text.encode()))
    for prompt, waits in ((b"Yes or no?", False), (b"<|open|>think<|sep|>", True)):
        state = SimpleNamespace(reasoner=None, reasoning_ended=None, reasoning_parser_kwargs=None)
        request = SimpleNamespace(prompt_token_ids=list(prompt), structured_output_request=state)
        assert (manager._get_reasoner(request) is not None) == waits


@forked
def test_a_user_may_opt_in_to_another_version(tiny_k3):
    os.environ["VLLM_ASCEND_K3_SKIP_VERSION_CHECK"] = "1"
    pretend_another_version()
    assert load_plugins() == {"vllm_ascend_k3.platforms.ascend.models"}
    assert configure(tiny_k3).parallel_config.worker_cls.endswith(".K3Worker")


@forked
def test_vllm_knows_our_variables_and_not_a_misspelt_one():
    from vllm.platforms import current_platform

    os.environ.update(VLLM_ASCEND_K3_LAYERS="none", VLLM_ASCEND_K3_DENY="triton")
    load_plugins()
    current_platform.validate_environ(hard_fail=True)
    os.environ["VLLM_ASCEND_K3_LAYER"] = "kda"
    with pytest.raises(ValueError, match="VLLM_ASCEND_K3_LAYER"):
        current_platform.validate_environ(hard_fail=True)


@forked
def test_the_off_switch_leaves_k3_to_vllm_ascend_even_at_another_version(tiny_k3):
    os.environ["VLLM_ASCEND_K3_LAYERS"] = "none"
    pretend_another_version()
    assert all(module.startswith("vllm_ascend.models.") for module in load_plugins())
    configure(tiny_k3)
