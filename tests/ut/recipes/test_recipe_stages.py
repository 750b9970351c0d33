"""Pipeline stages and context parallelism. tests/ascend compares them with vLLM's plan."""

import pytest

from vllm_ascend_k3.errors import CommandError
from vllm_ascend_k3.recipes import loading
from vllm_ascend_k3.recipes.commands import processes
from vllm_ascend_k3.recipes.fit import fit, requests_without_draft
from vllm_ascend_k3.recipes.placement import place
from vllm_ascend_k3.recipes.sizes import sizes_of
from vllm_ascend_k3.recipes.weights import weight_bytes


def load(name, *settings):
    return loading.read(name).at(None, list(map(loading.override, settings)))


def test_an_even_split_is_vllms(monkeypatch):
    from vllm.distributed.utils import get_pp_indices

    monkeypatch.delenv("VLLM_PP_LAYER_PARTITION", raising=False)
    recipe = load("a3-4node")
    sizes = sizes_of(recipe)
    for pp in range(1, 13):
        role = recipe.roles["both"].model_copy(update={"pp": pp})
        assert sizes.stages(role) == [range(*get_pp_indices(93, stage, pp)) for stage in range(pp)]


def test_the_stages_hold_each_weight_once():
    staged, whole = (
        load("a3-8node-pd", "draft=null", *more)
        for more in ([], ["roles.prefill={pp: 1, pp_layer_partition: null}"])
    )
    sizes = sizes_of(staged)
    parts = [weight_bytes(staged, "prefill", sizes, stage) for stage in range(4)]
    assert {name: sum(part[name] for part in parts) for name in parts[0]} == weight_bytes(
        whole, "prefill", sizes
    )


def test_the_stage_with_the_draft_has_room_for_the_fewest_blocks():
    recipe = load("a3-8node-pd")
    found = fit(recipe, "prefill", sizes_of(recipe))
    assert [stage.layers for stage in found.stages] == [25, 25, 24, 19]
    assert ["draft" in stage.weights for stage in found.stages] == [False, False, False, True]
    # Six MLA layers of the model and the draft's five.
    assert found.block_bytes == found.stages[-1].block_bytes == 11 * 384 * 576 * 2
    assert found.blocks == found.stages[-1].blocks < min(stage.blocks for stage in found.stages[:-1])


def test_a_drafts_cost_is_what_a_preset_without_it_gains():
    recipe, without = load("a3-8node-pd"), load("a3-8node-pd", "draft=null")
    sizes = sizes_of(recipe)
    cost = requests_without_draft(recipe, "decode", sizes, fit(recipe, "decode", sizes, 8192))
    assert cost == fit(without, "decode", sizes_of(without), 8192).requests


@pytest.mark.parametrize(
    ("role", "nodes"),
    [
        ("{dp: 1, pp: 2, tp: 8}", [(0, 16)]),
        ("{dp: 3, pp: 2, tp: 4}", [(0, 16), (1, 8)]),
        ("{dp: 1, pp: 6, tp: 4}", [(0, 12), (1, 12)]),
        ("{dp: 1, pp: 3, tp: 8}", [(0, 8), (1, 8), (2, 8)]),
        ("{dp: 3, tp: 8, external_lb: true}", [(0, 8), (0, 8), (1, 8)]),
    ],
)
def test_each_node_of_an_engine_has_as_many_stages(role, nodes):
    [server] = place(load("a3-4node", f"roles.both={role}"))
    assert [(share.node, len(share.npus)) for share in server.shares] == nodes


def test_engines_with_apis_of_their_own_get_a_router_and_the_key():
    *engines, router, front = processes(load("a3-4node", "roles.both.external_lb=true", "options.api_key=k"))
    assert router.command[-5:] == ["--worker-urls", *(f"http://{x.address}:{x.port}" for x in engines)]
    assert all("--middleware" in x.command and x.environment["VLLM_API_KEY"] == "k" for x in engines)
    assert front.port == 8000 and {x.server for x in engines} == {"the server"}


@pytest.mark.parametrize(
    "setting",
    [
        "roles.prefill.pp_layer_partition=25,25,24,19",
        "roles.prefill.pp_layer_partition='25, 25, 24, 19'",
        "roles.decode.options.decode_context_parallel_size=1",
    ],
)
def test_vllms_own_spelling_means_the_same(setting):
    recipe, plain = load("a3-8node-pd", setting), load("a3-8node-pd")
    assert processes(recipe)[:4] == processes(plain)[:4] and recipe.roles["decode"].dcp == 1


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("a3-8node-pd", ["roles.prefill.pp=3"], "pp_layer_partition: it needs 3 numbers"),
        ("a3-8node-pd", ["model.layers=8"], "add up to the 8 layers"),
        ("a3-8node-pd", ["roles.prefill.pp_layer_partition=[93, 0, 0, 0]"], "pp_layer_partition.1: "),
        ("a3-8node-pd", ["roles.prefill.dp=2"], "roles.prefill.dp: an engine of 64 NPUs spans nodes"),
        ("a3-8node-pd", ["environment.VLLM_PP_LAYER_PARTITION='93'"], "it follows from pp_layer_partition"),
        ("a3-8node-pd", ["options.pipeline_parallel_size=1"], "roles.prefill.pp: the option"),
        ("a3-8node-pd", ["roles.decode.dcp=3"], "roles.decode.dcp: 3 does not divide tp"),
        ("a3-8node-pd", ["roles.decode.dcp=4", "options.decode_context_parallel_size=2"], "set only dcp"),
        ("a3-8node-pd", ["roles.decode.draft_options.model=/x"], "draft_options.model: it follows from"),
        ("a3-8node-pd", ["options.prefill_context_parallel_size=2"], "cannot place prefill context"),
        ("a3-8node-pd", ["options.kv_cache_dtype=int8"], "kv_cache_dtype: vllm-ascend can neither"),
        ("a3-8node-pd", ["connector.name=MooncakeConnectorV2", "draft.replay=true"], "draft.replay: "),
        ("a3-8node-pd", ["router.policy=cache"], "router.policy: it should be 'cache_aware'"),
        ("a3-4node", ["model.layers=4", "roles.both={dp: 1, pp: 5}"], "pp: the model has 4 layers"),
        ("a5-8node-pd", ["roles.decode.options.kv_cache_dtype=fp8"], "a quantised cache for K3"),
    ],
    ids=lambda value: value[-1][:40] if isinstance(value, list) else "",
)
def test_what_cannot_work_is_named(name, settings, message):
    with pytest.raises(CommandError) as error:
        recipe = load(name, *settings)
        sizes_of(recipe)
        place(recipe)
    assert message in str(error.value)
