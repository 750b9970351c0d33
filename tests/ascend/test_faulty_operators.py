"""`vllm serve` on a device where three of our operators do not work, and what CANN's path then holds."""

import os

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.ascend import environment, serving
from tests.support.ascend.engine import forked, loaded_worker
from tests.support.published import PUBLISHED, assert_published_outputs
from vllm_ascend_k3 import npu_package
from vllm_ascend_k3.platforms.host import launch_counts

FAULTS = environment.ROOT / "tests" / "support" / "faults"


@pytest.mark.chips("a3")
def test_one_wrong_one_crashing_and_one_unbuilt(chip, tiny_k3, tmp_path):
    variables = {
        "OPERATOR_FAULTS": "mla_prolog_v3=wrong,state_copy=crash,kda_decode=unbuilt",
        "PYTHONPATH": os.pathsep.join((str(FAULTS), environment.variables(chip)["PYTHONPATH"])),
        "VLLM_ASCEND_K3_CACHE": str(tmp_path),
    }
    with serving.running(
        chip, tiny_k3, serving.PARSER, *launch_counts.SERVE_ARGUMENTS, **variables
    ) as server:
        assert_published_outputs(server, alone=PUBLISHED[:1])
        serving.assert_a_choice_is_kept(server)
        launched = server.call(launch_counts.PATH)
        families = text_string_to_metric_families(server.text("/metrics"))
        series = {family.name: family.samples for family in families}
        warnings = [line for line in server.log().splitlines() if "WARNING" in line]

    backends = {row["operator"]: row["backend"] for row in launched}
    assert backends["chunk_kda_fwd"] == "ascendc" and set(backends.values()) == {"ascendc"}
    assert backends.keys().isdisjoint({"mla_prolog_v3", "state_copy", "kda_decode", "causal_conv1d"})
    for layer, cause in (("kda", "error: planted"), ("mla_prolog", "is off by"), ("state_copy", "SIGSEGV")):
        assert any(f"{layer} of K3ForCausalLM" in line and cause in line for line in warnings), warnings
    assert not [line for line in warnings if "Unknown vLLM environment variable" in line]
    layers = {
        x.labels["layer"]: (x.labels["served_by"], x.labels["wanted"]) for x in series["vllm:k3_layer_info"]
    }
    assert layers["kda"] == ("partly", "true") and layers["router"] == ("stock", "false")
    assert layers["mla_prolog"] == layers["state_copy"] == ("stock", "true")
    assert {x.value for x in series["vllm:k3_backend_fallbacks"]} == {0} and series["vllm:k3_info"]


@pytest.mark.chips("a3")
@pytest.mark.usefixtures("worker_imports")
@pytest.mark.parametrize("layers", ["", "stock"])
@forked
def test_the_package_is_on_canns_path_when_it_starts_only_after_a_passed_trial(tiny_k3, tmp_path, layers):
    import torch_npu

    npu_package.VENDOR_FOLDER = tmp_path
    os.environ["VLLM_ASCEND_K3_LAYERS"] = layers
    if layers:
        npu_package.add_to_path()  # As inherited from a parent.
    seen = []

    def starting(function):
        return lambda *args: seen.append(npu_package.is_on_path()) or function(*args)

    # Each of these starts CANN in the real torch_npu.
    for name in ("get_soc_version", "set_device", "current_device", "get_device_properties", "mem_get_info"):
        setattr(torch_npu.npu, name, starting(getattr(torch_npu.npu, name)))
    loaded_worker(tiny_k3)
    assert set(seen) == {not layers}
