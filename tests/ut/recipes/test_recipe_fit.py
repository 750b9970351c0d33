"""`recipe fit` against the released checkpoint. tests/ascend compares it with vLLM's own plan."""

import json

import pytest

from tests.support.released import RELEASED_K3, write_config
from tests.support.speculators import FULL, SLIDING, speculators_draft
from vllm_ascend_k3.checkpoint.layout import target_layout
from vllm_ascend_k3.cli import main
from vllm_ascend_k3.fixtures import MODEL
from vllm_ascend_k3.fixtures.drafts import DSPARK_GQA
from vllm_ascend_k3.recipes import loading, released
from vllm_ascend_k3.recipes.fit import fit
from vllm_ascend_k3.recipes.schema import RecipeError
from vllm_ascend_k3.recipes.sizes import sizes_of
from vllm_ascend_k3.recipes.weights import weight_bytes

ONE_NPU = {"roles": {"both": {"dp": 1, "tp": 1}}}


def weights_of(name, *changes):
    recipe = loading.read(name).at(None, changes)
    return weight_bytes(recipe, "both", sizes_of(recipe))


def fit_of(name, *changes, context=None):
    recipe = loading.read(name).at(None, changes)
    return fit(recipe, "both", sizes_of(recipe), context)


def test_the_whole_model_has_the_published_size():
    assert sum(weights_of("a5-4node", ONE_NPU).values()) == pytest.approx(1.56e12, rel=0.01)


def test_the_built_in_sizes_are_the_released_checkpoints(tmp_path):
    config, stored = RELEASED_K3["config"], RELEASED_K3["total_size"]
    assert released.target()["text_config"].items() <= config["text_config"].items()
    assert target_layout(released.target()) == target_layout(config)
    built_in = weights_of("a5-4node", ONE_NPU)
    assert built_in == weights_of("a5-4node", ONE_NPU, {"model": {"path": str(write_config(tmp_path))}})
    assert sum(built_in.values()) == pytest.approx(stored, rel=1e-3)


def test_a_checkpoint_on_this_machine_gives_its_own_sizes():
    tiny = {"model": {"path": str(MODEL)}, "options": {"max_model_len": 4096}}
    stored = (MODEL / "model.safetensors").stat().st_size
    assert sum(weights_of("a5-4node", ONE_NPU, tiny).values()) == pytest.approx(stored, rel=0.02)


def test_experts_are_shared_by_all_of_a_servers_npus():
    whole = weights_of("a5-4node", ONE_NPU)["routed experts"]
    for expert_parallel in (True, False):
        split = weights_of("a5-4node", {"roles": {"both": {"expert_parallel": expert_parallel}}})
        assert split["routed experts"] * 32 == whole


def test_a_request_takes_its_states_and_its_latents():
    found = fit_of("a3-4node", context=384 * 100)
    assert found.attention_blocks * found.block_bytes == 384 * 100 * 24 * 576 * 2
    # The state and its cached copy, padded by 12% to a page and from 69 layers to 72.
    assert found.state_blocks * found.block_bytes / (2 * 69 * 6 * 128 * 128 * 4) == pytest.approx(
        1.174, abs=1e-3
    )


def test_replay_keeps_one_state_for_eight():
    uncached = {"options": {"enable_prefix_caching": False}}
    plain, replayed = (fit_of("a3-4node-mla", uncached, {"draft": {"replay": x}}) for x in (False, True))
    assert plain.state_blocks == 8 * replayed.state_blocks


def tiny_with(draft, chip="a3", **options):
    return {
        "chip": chip,
        "model": {"path": str(MODEL)},
        "draft": {"kind": "gqa", "path": str(draft), "tokens": 8},
        "options": {"max_model_len": 4096, "kv_cache_memory_bytes": 200_000_000} | options,
    } | ONE_NPU


NARROW, WIDE = {"num_key_value_heads": 1}, {"num_key_value_heads": 4, "head_dim": 128}
THREE = {"num_hidden_layers": 3}
SHORT_STEPS = {"max_num_batched_tokens": 512}


# The counts are those of vLLM's own plan, under the host's worker and under vllm-ascend's.
@pytest.mark.parametrize(
    ("chip", "layers", "options", "blocks", "of_a_request"),
    [
        ("host", {}, SHORT_STEPS, 226, 47),
        ("host", {"layer_types": [SLIDING, FULL]}, SHORT_STEPS, 452, 58),
        ("host", {"layer_types": [FULL, FULL]}, SHORT_STEPS, 226, 55),
        ("host", NARROW | {"sliding_window": 1000}, SHORT_STEPS, 226, 46),
        ("host", NARROW | THREE | {"layer_types": [SLIDING, FULL, FULL]}, SHORT_STEPS, 226, 48),
        ("host", WIDE | {"layer_types": [SLIDING, FULL]}, SHORT_STEPS, 452, 70),
        ("a3", {}, {}, 452, 53),
        ("a3", {"layer_types": [SLIDING, FULL]}, {}, 226, 37),
        ("a3", WIDE | {"layer_types": [SLIDING, FULL]}, {}, 127, 37),
        ("a3", WIDE | {"layer_types": [FULL, FULL]}, {}, 84, 21),
        (
            "a3",
            THREE | {"layer_types": [SLIDING, SLIDING, FULL], "sliding_window": 1000},
            {"max_num_batched_tokens": 256, "async_scheduling": False},
            226,
            36,
        ),
    ],
)
def test_a_speculators_draft_takes_the_blocks_that_vllm_plans(
    tmp_path, chip, layers, options, blocks, of_a_request
):
    found = fit_of("a3-1node", tiny_with(speculators_draft(tmp_path, **layers), chip, **options))
    assert (found.blocks, found.state_blocks + found.attention_blocks) == (blocks, of_a_request)


def test_a_draft_has_the_same_weights_in_both_formats(tmp_path):
    own, converted = (weights_of("a3-1node", tiny_with(x)) for x in (DSPARK_GQA, speculators_draft(tmp_path)))
    assert own == converted
    (tmp_path / "quant_model_description.json").write_text("{}")
    assert weights_of("a3-1node", tiny_with(tmp_path))["draft (at most)"] == own["draft"]


@pytest.mark.parametrize(
    ("top", "layers", "field"),
    [
        ({"speculators_model_type": "eagle3"}, {}, "speculators_model_type"),
        ({"transformer_layer_config": None}, {}, "transformer_layer_config"),
        ({"aux_hidden_state_layer_ids": "2,4"}, {}, "aux_hidden_state_layer_ids"),
        ({}, {"layer_types": [SLIDING]}, "layer_types"),
        ({}, {"sliding_window": None}, "sliding_window"),
        ({}, {"sliding_window": "64"}, "sliding_window"),
    ],
)
def test_a_draft_that_cannot_be_sized_is_refused_by_the_field(tmp_path, top, layers, field):
    path = speculators_draft(tmp_path, **layers) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | top))
    with pytest.raises(RecipeError, match=f"draft.path: config.json.* {field}"):
        fit_of("a3-1node", tiny_with(tmp_path))


def test_hf_overrides_change_the_sizes():
    overridden = {"options": {"hf_overrides": {"text_config": {"num_experts": 448}}}}
    assert weights_of("a5-4node", overridden) == weights_of("a5-4node", {"model": {"experts": 448}})


def test_a_float32_checkpoint_is_served_in_bfloat16_by_default(tmp_path):
    config = json.loads((MODEL / "config.json").read_text()) | {"dtype": "float32"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tiny = tiny_with(DSPARK_GQA)
    assert fit_of("a3-1node", tiny, {"model": {"path": str(tmp_path)}}) == fit_of("a3-1node", tiny)


def test_the_report_and_its_json_agree(capsys):
    arguments = ["recipe", "fit", "a3-xpyd", "--point=throughput", "--context=2000"]
    assert main([*arguments, "--json"]) == 0
    decode = json.loads(capsys.readouterr().out)["roles"]["decode"]
    assert main(arguments) == 0
    total, kda, *_ = capsys.readouterr().out.splitlines()[-1 - len(decode["layers"]) :]
    assert (
        total
        == f"{decode['requests']:.2f} such requests fit in an engine, and max_num_seqs admits 64: 256 in all."
    )
    assert (kda, decode["layers"]["kda"]) == ("kda: ours", {"served_by": "ours", "reason": ""})
