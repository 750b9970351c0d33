"""What `recipe fit` says of a preset that is too large, and of the layers that will run."""

import json
import re
import shlex

import pytest

from vllm_ascend_k3.cli import main
from vllm_ascend_k3.recipes.schema import MAX_DRAFT_TOKENS

# Section 5.1 of vllm-ascend's guide has run this on eight nodes.
MILLION = ["a3-4node-mla", "--set=roles.both.dp=8", "--set=options.max_model_len=1M"]


@pytest.fixture
def fit(capsys):
    def fit(*arguments):
        status, output = main(["recipe", "fit", "--json", *arguments]), capsys.readouterr()
        return None if status else json.loads(output.out)["roles"], output.err

    return fit


def changes_in(message):
    return [shlex.split(change) for change in re.findall(r"`(--set .*?)`", message)]


def test_a_guessed_reserve_only_warns_and_a_given_one_refuses(fit):
    roles, warning = fit(*MILLION)
    assert roles["both"]["warning"] in warning and "is a guess" in warning
    assert 1 <= roles["both"]["requests"] < 1.01 and 0 < roles["both"]["reserve"] < 8 << 30
    roles, error = fit(*MILLION, "--set=cluster.reserve_gib=8")
    assert roles is None and "a request of 1,048,576 tokens takes" in error
    assert changes_in(error) == changes_in(warning)


def test_each_change_that_is_named_fits_and_a_step_less_does_not(fit):
    large = "a3-4node-mla", "--set=options.max_model_len=560K", "--set=cluster.reserve_gib=8"
    _, error = fit(*large)
    named = dict(setting.split("=") for _, setting in changes_in(error))
    assert list(named) == [
        "roles.both.dcp",
        "roles.both.options.gpu_memory_utilization",
        "draft",
        "options.max_model_len",
        "roles.both.dp",
    ]
    assert all(fit(*large, *change)[0] for change in changes_in(error))
    assert (named["roles.both.dcp"], named["roles.both.dp"]) == (
        "2",
        "7",
    )  # 5 and 6 cannot share the experts.
    memory = float(named["roles.both.options.gpu_memory_utilization"]) - 0.01
    length = int(named["options.max_model_len"][:-1]) + 1
    for setting in (f"options.gpu_memory_utilization={memory}", f"options.max_model_len={length}K"):
        assert fit(*large, f"--set={setting}")[0] is None


def test_two_roles_that_are_too_small_are_mended_together(fit):
    small = (
        "a3-8node-pd",
        "--set=roles.prefill={pp: 2, pp_layer_partition: [50, 43]}",
        "--set=roles.decode.dp=1",
    )
    [change] = changes_in(fit(*small)[1])
    roles, warning = fit(*small, *change)
    assert len(roles["prefill"]["stages"]) > 2 and not warning


@pytest.mark.parametrize(
    ("setting", "layer", "label", "reason"),
    [
        ("draft.tokens=15", "kda", "ours", ""),
        ("environment.VLLM_SSM_CONV_STATE_LAYOUT=DS", "kda", "partly", "Only the prefill"),
        ("options.dtype=float16", "mla_prolog", "stock", "float16"),
        ("options.enable_prefix_caching=false", "state_copy", "unused", "prefix caching is off"),
        ("options.additional_config.enable_kv_nz=true", "mla_prolog", "stock", "enable_kv_nz"),
        ("environment.VLLM_SSM_CONV_STATE_LAYOUT=DS", "state_copy", "stock", "DS"),
        ("environment.VLLM_ASCEND_K3_LAYERS=stock", "kda", "stock", "VLLM_ASCEND_K3_LAYERS is stock"),
        ("draft.tokens=7", "kda_sublayer", "ours", ""),
        ("draft.replay=true", "kda_sublayer", "unused", "replay"),
        ("environment.VLLM_ASCEND_K3_LAYERS=kda_sublayer", "kda_sublayer", "stock", "needs the layer kda"),
        ("draft.tokens=7", "moe_front", "ours", ""),
        ("options.additional_config.weight_nz_mode=2", "moe_front", "stock", "weight_nz_mode"),
        (
            "options.additional_config.multistream_overlap_shared_expert=true",
            "moe_front",
            "stock",
            "all-gather",
        ),
        ("environment.VLLM_ASCEND_K3_LAYERS=situ", "situ", "ours", ""),
        ("environment.VLLM_ASCEND_K3_LAYERS=situ,expert_ffn", "expert_ffn", "ours", ""),
        ("environment.VLLM_ASCEND_K3_LAYERS=situ,expert_ffn", "situ", "unused", "expert_ffn includes it"),
        ("draft.tokens=7", "shared_experts", "ours", ""),
        ("options.additional_config.enable_shared_expert_dp=true", "shared_experts", "unused", "faster"),
    ],
)
def test_a_setting_that_rules_a_layer_out_is_named(fit, setting, layer, label, reason):
    found = fit("a3-4node-mla", f"--set={setting}")[0]["both"]["layers"][layer]
    assert found["served_by"] == label and reason in found["reason"]


@pytest.mark.parametrize(
    ("setting", "is_fused"),
    [
        ("draft.tokens=7", True),
        ("options.additional_config.ascend_compilation_config.enable_super_kernel=false", False),
        ("options.compilation_config.cudagraph_mode=NONE", False),
        ("options.enforce_eager=true", False),
    ],
)
def test_a_super_kernel_leaves_only_the_state_copy(fit, setting, is_fused):
    static = "--set=options.additional_config.ascend_compilation_config.enable_static_kernel=true"
    layers = fit("a3-4node-mla", static, f"--set={setting}")[0]["both"]["layers"]
    ours = {name for name, found in layers.items() if found["served_by"] == "ours"}
    assert ours == ({"state_copy"} if is_fused else layers.keys())


def test_changes_keep_the_other_defaults_and_what_the_deployment_leaves_out(fit):
    def ours(setting):
        overlap = "--set=options.additional_config.multistream_overlap_shared_expert=true"
        found = fit("a3-4node-mla", overlap, f"--set=environment.VLLM_ASCEND_K3_LAYERS={setting}")[0]
        return {name for name, layer in found["both"]["layers"].items() if layer["served_by"] == "ours"}

    changed = ours("-state_copy,+router")
    assert {"kda", "router"} <= changed and not {"state_copy", "moe_front"} & changed
    assert ours("+moe_front") == changed - {"router"} | {"state_copy", "moe_front"}


def test_the_kernel_takes_the_longest_draft_of_a_preset():
    import torch

    from vllm_ascend_k3.ops.kda.ascendc import kda_decode_unsupported_reason

    conv = {"dtypes": (torch.bfloat16,) * 2, "taps": 4, "channels": 3 * 768, "channels_last": True}
    assert not kda_decode_unsupported_reason(128, 1 + MAX_DRAFT_TOKENS, **conv)
