"""Rendered commands under vllm-ascend's validators, and `fit` against what its worker allocates."""

import json
import multiprocessing
from functools import partial
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch

from tests.support.ascend import environment
from tests.support.ascend.engine import forked, worker_of
from tests.support.ascend.npu import device
from tests.support.ascend.startup import config_of, serve_parser
from tests.support.cache_scales import add_cache_scales
from tests.support.formats import quantized
from tests.support.full_size import DEPLOYMENTS, SHIPPED, label, on_this_machine
from tests.support.speculators import FULL, SLIDING, speculators_draft
from vllm_ascend_k3.fixtures import drafts
from vllm_ascend_k3.fixtures.multimodal import write_multimodal_checkpoint
from vllm_ascend_k3.recipes import loading
from vllm_ascend_k3.recipes.commands import processes
from vllm_ascend_k3.recipes.fit import fit
from vllm_ascend_k3.recipes.layers import layers_of
from vllm_ascend_k3.recipes.sizes import sizes_of

pytestmark = pytest.mark.usefixtures("worker_imports")

RECIPES = [
    (name, point)
    for name, point in [*SHIPPED, *((path, None) for path in DEPLOYMENTS)]
    if loading.read(name).at(point).chip == environment.mocked_chip()
]
OTHER_FORMAT = "w4a8-mxfp" if environment.mocked_chip() == "a5" else "bf16"
# The pretended ranks are one engine's, so one node stands for the four, with a quarter of the experts.
ONE_NODE = {"model": {"experts": 224, "quarot": False}, "roles": {"both": {"dp": 1}}}


@pytest.fixture(scope="module")
def parser(worker_imports):
    return serve_parser()


@pytest.mark.parametrize(
    ("name", "point"),
    [pytest.param(name, point, marks=[pytest.mark.long] * ("8node" in name)) for name, point in RECIPES],
    ids=label,
)
@forked
def test_every_command_builds_a_config(name, point, parser, tmp_path):
    recipe, engines = on_this_machine(name, point, tmp_path), []
    for process in processes(recipe):
        if (role := recipe.roles.get(process.role)) is None:
            continue
        config = config_of(process, parser)
        parallel, text = config.parallel_config, config.model_config.hf_text_config
        assert (text.hidden_size, text.num_hidden_layers) == (7168, recipe.model.layers or 93)
        assert (parallel.tensor_parallel_size, parallel.data_parallel_size) == (role.tp, role.dp)
        assert (parallel.pipeline_parallel_size, parallel.decode_context_parallel_size) == (role.pp, role.dcp)
        assert parallel.worker_cls.endswith(".K3Worker") and parallel.enable_expert_parallel
        assert config.num_speculative_tokens == (recipe.draft.tokens if recipe.draft else 0)
        assert (config.kv_transfer_config is not None) == recipe.uses_mooncake
        own = range(parallel.data_parallel_size_local if parallel.node_rank_within_dp == 0 else 0)
        engines += [(process.role, parallel.data_parallel_rank + x) for x in own]
    assert engines == [
        (kind, x) for kind, role in recipe.roles.items() for x in [*range(role.dp)] * role.count
    ]


@pytest.mark.chips("a5")
@pytest.mark.parametrize(("kind", "tokens"), [("gqa", 8), ("mla-block5", 7)])
@forked
def test_a_draft_may_give_more_tokens_than_its_block(kind, tokens, parser, tmp_path):
    draft = {"draft": {"kind": kind, "path": "/draft", "tokens": tokens}}
    first, *_ = processes(on_this_machine("a5-4node", None, tmp_path, draft))
    assert config_of(first, parser).num_speculative_tokens == tokens


def build_stage(process, stage, parser, monkeypatch):
    """One rank's model without memory. Gives its config, its cache layers and the bytes of its weights."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import base_loader, dummy_loader
    from vllm.platforms import current_platform
    from vllm.v1.engine.core import resolve_kv_cache_layout
    from vllm_ascend.ops.fused_moe import moe_utils

    config = config_of(process, parser)
    config.load_config.load_format, config.load_config.device = "dummy", "meta"
    monkeypatch.setattr(dummy_loader.DummyModelLoader, "load_weights", lambda *args: None)
    monkeypatch.setattr(base_loader, "process_weights_after_loading", lambda *args: None)
    monkeypatch.setattr(type(current_platform), "current_device", lambda self: torch.device("meta"), False)
    monkeypatch.setattr(moe_utils, "load_cann_mega_moe_ops", lambda *args: (Mock(), Mock()))  # No step runs.
    monkeypatch.setattr(moe_utils, "select_mega_moe_activation_kwargs", lambda *args, **kwargs: {})
    build = base_loader.initialize_model

    def build_without_memory(*args, **kwargs):  # A draft makes its rotary tables on the device by name.
        on_cpu = device._on_cpu
        with patch.object(device, "_on_cpu", lambda x: x if on_cpu(x) is x else "meta"):
            return build(*args, **kwargs)

    monkeypatch.setattr(base_loader, "initialize_model", build_without_memory)
    worker = worker_of(config, rank=stage * config.parallel_config.tensor_parallel_size)

    with set_current_vllm_config(config):
        current_platform.update_block_size_for_backend(config)
        layers = worker.get_kv_cache_layer_configs()
        resolve_kv_cache_layout(config, [worker.get_supported_kv_cache_layouts()], list(layers.values()))
    runner = worker.model_runner
    models = [runner.model, *([runner.speculator.model] if runner.speculator else [])]
    held = dict(torch.nn.ModuleList(models).named_parameters())
    return config, layers, sum(parameter.nbytes for parameter in held.values())


def in_a_fork(function):
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    (child := context.Process(target=lambda: writer.send(function()))).start()
    writer.close()
    result = reader.recv()
    child.join()
    return result


def assert_fit_agrees(recipe, parser, monkeypatch, kind=None):
    """vLLM plans a cache in what `fit` leaves on each stage."""
    from vllm.config import set_current_vllm_config
    from vllm.v1.core import kv_cache_planning as planning
    from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

    kind = kind or next(iter(recipe.roles))
    role, expected = recipe.roles[kind], fit(recipe, kind, sizes_of(recipe))
    nodes = [process for process in processes(recipe) if process.role == kind]
    *earlier, last = (partial(build_stage, nodes[x], x, parser, monkeypatch) for x in range(role.pp))
    stages = [in_a_fork(lambda build=build: build()[1:]) for build in earlier]
    config, *stage = last()
    layers, held = map(list, zip(*stages, stage, strict=True))

    weights = [sum(stage.weights.values()) for stage in expected.stages]
    rooms = [role.options.kv_cache_memory_bytes or expected.memory - x - expected.reserve for x in weights]
    with set_current_vllm_config(config):
        groups = planning.get_global_kv_cache_groups(config, layers)
        caches = planning.get_kv_cache_configs(config, layers, rooms, groups)
        block_bytes = [stage.bytes_per_block for stage in planning.get_pipeline_stages(config, caches)]

    assert (expected.block_tokens, expected.blocks) == (config.cache_config.block_size, caches[0].num_blocks)
    assert [stage.block_bytes for stage in expected.stages] == block_bytes
    assert expected.requests == pytest.approx(get_max_concurrency_for_kv_cache_config(config, caches[-1]))
    assert weights == pytest.approx(held, rel=0.02)


@pytest.mark.chips("a3")
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"roles": {"both": {"tp": 2}}, "draft": {"kind": "gqa", "path": str(drafts.DSPARK_GQA), "tokens": 7}},
        {
            "draft": {"kind": "mla", "path": str(drafts.DSPARK_MLA), "tokens": 5, "replay": True},
            "options": {"enable_prefix_caching": False, "mamba_ssm_cache_dtype": "bfloat16"},
        },
        "speculators",
    ],
    ids=["plain", "tp2-gqa", "replay-uncached", "speculators"],
)
@forked
def test_fit_agrees_for_the_demo_model(changes, tiny_k3, parser, tmp_path, monkeypatch):
    if changes == "speculators":
        changes = {"draft": {"kind": "gqa", "path": str(speculators_draft(tmp_path / "draft")), "tokens": 8}}
    tiny = {
        "model": {"path": str(write_multimodal_checkpoint(tmp_path / "model", tiny_k3)), "format": "bf16"},
        "roles": {"both": {"tp": 1}},
        "options": {"max_model_len": 4096, "kv_cache_memory_bytes": 200_000_000},
    }
    assert_fit_agrees(loading.read("a3-1node").at(None, [tiny, changes]), parser, monkeypatch)


@pytest.mark.long
@pytest.mark.chips("a3")
@forked
def test_a_checkpoint_with_cache_scales_loads_with_the_float_cache_that_fit_counts(tiny_k3, parser, tmp_path):
    source = write_multimodal_checkpoint(tmp_path / "source", tiny_k3)
    tiny = {
        "model": {"path": str(add_cache_scales(quantized(source, tmp_path / "w4a8c8", "w4a8")))},
        "roles": {"both": {"tp": 1}},
        "options": {"max_model_len": 4096},
    }
    [process] = processes(loading.read("a3-1node").at(None, [tiny]))
    model = worker_of(config_of(process, parser)).model_runner.model
    [attention] = [module for module in model.modules() if hasattr(module, "fa_k")]
    assert attention.fa_k.scale.item() == pytest.approx(0.03, rel=0.01)
    assert attention.impl.dtype == torch.bfloat16


@pytest.mark.long
@pytest.mark.parametrize("layer_types", [[SLIDING] * 5, [SLIDING] * 4 + [FULL]], ids=["sliding", "mixed"])
@forked
def test_fit_agrees_for_a_speculators_draft_at_full_size(layer_types, parser, tmp_path, monkeypatch):
    name = f"{environment.mocked_chip()}-4node"
    draft = {"draft": {"kind": "gqa", "path": "/absent", "tokens": 8}}
    recipe = on_this_machine(name, None, tmp_path, ONE_NODE, draft)
    own = sizes_of(recipe).dspark
    layers = {name: own[name] for name in own.keys() - {"architectures", "dflash_config", "target_layer_ids"}}
    path = speculators_draft(Path(recipe.draft.path), **layers, layer_types=layer_types, sliding_window=2048)
    top = {name: own[name] for name in ("draft_vocab_size", "markov_rank")}
    top["aux_hidden_state_layer_ids"] = [tap + 1 for tap in own["target_layer_ids"]]
    (path / "config.json").write_text(json.dumps(json.loads((path / "config.json").read_text()) | top))
    assert_fit_agrees(recipe, parser, monkeypatch)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.long] * (name not in ("a3-4node-mla", "a5-4node")))
        for name, _ in RECIPES
        if "4node" in name
    ],
)
@forked
def test_fit_agrees_at_full_size(name, parser, tmp_path, monkeypatch):
    assert_fit_agrees(on_this_machine(name, None, tmp_path, ONE_NODE), parser, monkeypatch)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["prefill", "decode"])
@forked
def test_fit_agrees_for_a_million_tokens_on_eight_nodes(kind, chip, parser, tmp_path, monkeypatch):
    one_engine = {"model": {"experts": 224, "quarot": False}, "roles": {"decode": {"dp": 1}}}
    recipe = on_this_machine(f"{chip}-8node-pd", "1m", tmp_path, one_engine)
    assert_fit_agrees(recipe, parser, monkeypatch, kind)


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "format"), [("prefill", "w4a8"), ("decode", "w4a8"), ("decode", OTHER_FORMAT)]
)
@forked
def test_fit_names_the_layers_that_a_server_gets(kind, format, chip, parser, tmp_path, monkeypatch):
    from vllm_ascend_k3.platforms import status
    from vllm_ascend_k3.platforms.ascend import backends, support

    # No backend runs on the meta device. `fit` takes it that the operators are built and pass their trial.
    monkeypatch.setattr(backends, "fallback_reason", lambda *args, **kwargs: "")
    changes = {
        "model": {"layers": 8, "experts": 16, "quarot": False, "format": format},
        "roles": {"prefill": {"pp": 2, "pp_layer_partition": None}, "decode": {"dp": 1}},
    }
    recipe = on_this_machine(f"{chip}-8node-pd", "1m", tmp_path, changes)
    build_stage(next(x for x in processes(recipe) if x.role == kind), 0, parser, monkeypatch)
    got = {
        layer: label
        for (model, layer), (label, wanted) in status.layers.items()
        if layer in support.DEFAULT_LAYERS and model == "K3ForCausalLM"
    }
    assert got == {name: x.label for name, x in layers_of(recipe, kind, sizes_of(recipe)).items()}
