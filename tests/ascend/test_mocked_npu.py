"""The ground that the other tests here stand on."""

import importlib
import inspect
from importlib import metadata
from pathlib import Path

import pytest
import torch

from tests.support.ascend import environment
from tests.support.ascend.npu import libraries


def test_vllm_runs_on_the_real_package_with_this_chips_profile(ascend_platform, chip):
    from vllm_ascend.device.device_config import check_ascend_device_type, get_ascend_device_type

    assert type(ascend_platform).__module__ == "vllm_ascend.platform"
    assert get_ascend_device_type().name == chip.upper()
    check_ascend_device_type()


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("models.kimi_k3.kimi_k3", "AscendKimiK3ForConditionalGeneration"),
        ("worker.v2.model_runner", "NPUModelRunner"),
        ("quantization.methods", "get_scheme_class"),
    ],
)
def test_its_modules_are_the_real_ones(ascend_platform, module, name):
    """An import alone shows nothing: in the packages that it covers, the mock makes up any name."""
    found = getattr(importlib.import_module(f"vllm_ascend.{module}"), name)
    assert not isinstance(found, libraries.StandIn)
    assert Path(inspect.getfile(found)).is_relative_to(environment.SITE)


def test_with_pinned_the_versions_are_those_that_vllm_ascend_asks_for(chip):
    asked = {line.partition("+")[0] for line in metadata.requires("vllm-ascend")}
    pins = [line for line in environment.PINNED_REQUIREMENTS.read_text().splitlines() if line[0] != "#"]
    assert set(pins) <= asked
    if environment.is_pinned():
        for name, version in (pin.split("==") for pin in pins):
            assert importlib.import_module(name).__version__.partition("+")[0] == version


def test_a_call_must_fit_the_real_schema(chip, monkeypatch):
    import torch_npu

    x = torch.ones(2, device="npu")
    with pytest.raises(NotImplementedError, match="no definition"):
        torch_npu.npu_fast_gelu(x)
    monkeypatch.setitem(libraries.DEFINITIONS, "torch_npu.npu_fast_gelu", lambda *args: None)
    torch_npu.npu_fast_gelu(x)
    with pytest.raises(RuntimeError, match="npu_fast_gelu"):
        torch_npu.npu_fast_gelu(x, 2)
