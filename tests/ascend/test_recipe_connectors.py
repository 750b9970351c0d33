"""The connector and the store that a preset may choose in place of the default ones."""

import contextlib
import ctypes
import json
import os
import sys
from itertools import chain
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from tests.support.ascend import environment
from tests.support.ascend.engine import OPTIONS, TEXT, Engine, errors, forked, greedy, logprobs
from tests.support.ascend.startup import config_of, serve_parser
from tests.support.disaggregation import wait_for
from tests.support.full_size import on_this_machine
from tests.support.k3_reference import ReferenceK3
from tests.support.published import MEAN_ERROR, assert_published_outputs
from tests.support.serving import complete
from vllm_ascend_k3.fixtures.multimodal import write_multimodal_checkpoint
from vllm_ascend_k3.kv_transfer import prepare_ascend_model
from vllm_ascend_k3.recipes import loading
from vllm_ascend_k3.recipes.commands import processes
from vllm_ascend_k3.recipes.launching import running

pytestmark = pytest.mark.long


@pytest.mark.chips("a5")
@pytest.mark.parametrize("store", [None, {"gib_per_npu": 1, "backend": "memcache"}], ids=["alone", "store"])
@pytest.mark.usefixtures("worker_imports")
@forked
def test_both_sides_of_the_stock_connector_may_use_flash_mla_or_neither(store, tmp_path):
    from vllm_ascend.attention.utils import use_component_major_mla_pd_layout as allows_flash_mla

    changes = {"connector": {"name": "MooncakeConnectorV2"}, "store": store}
    recipe, parser = on_this_machine("a5-8node-pd", "1m", tmp_path, changes), serve_parser()
    for kind in ("prefill", "decode"):
        config = config_of(next(x for x in processes(recipe) if x.role == kind), parser)
        prepare_ascend_model(config)
        assert allows_flash_mla(config) == (store is None)


@pytest.mark.chips("a3")
def test_the_stock_connector_hands_over_and_contacts_only_its_peers(chip, tiny_k3, tmp_path):
    options = {
        name: x for name, x in OPTIONS.items() if name not in ("skip_tokenizer_init", "disable_log_stats")
    }
    model = write_multimodal_checkpoint(tmp_path / "model", tiny_k3)
    small = {
        "model": {"path": str(model), "format": "bf16", "quarot": False},
        "roles": {"prefill": {"tp": 1}, "decode": {"tp": 1}},
        "options": options | {"language_model_only": True, "enforce_eager": True},
        "connector": {"name": "MooncakeConnectorV2"},
    }
    recipe = loading.read("a3-pd").at(None, [small])
    # The servers are in a network that has nothing but loopback.
    with (
        contextlib.chdir(tmp_path),
        running(recipe, environment.variables(chip, MC_FORCE_TCP="1")) as deployment,
    ):
        [prefill], [decode] = deployment.servers["prefill"], deployment.servers["decode"]

        def transferred():
            return decode.metric("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")

        assert_published_outputs(deployment.front, alone=[])
        assert (before := transferred()) > 100

        assert decode.metric("vllm:k3_transfer_tokens_total") == before
        prompt = list(TEXT[19:60])
        right = complete(prefill, prompt, 4).text
        offer = complete(prefill, prompt, 1, kv_transfer_params={"do_remote_decode": True}).reply[
            "kv_transfer_params"
        ]
        # Another spelling of the prefill server's address, so without the check the transfer would succeed.
        edits = {"remote_host": "127.1"}, {"remote_kv_lease_duration": 7}, {"remote_port": "x"}
        for params in (*(offer | edit for edit in edits), {"do_remote_prefill": True, "do_virtual": True}):
            assert complete(decode, prompt, 4, kv_transfer_params=params).text == right
        assert complete(prefill, prompt, 4, kv_transfer_params=offer).text == right
        assert transferred() == before and "'127.1' is neither this machine" in decode.log()


class ObjectStore:
    """MemCache's client, on a dictionary."""

    entries = {}  # noqa: RUF012
    stalled = None  # While it is a list, a load fails, and its copies wait there.

    def init(self, device, init_bm):
        return 0

    def register_buffer(self, *args):
        return 0

    def batch_is_exist(self, keys):
        return [int(key in self.entries) for key in keys]

    def batch_put_from_layers(self, keys, addresses, sizes, *placement):
        for key, *pieces in zip(keys, addresses, sizes, strict=True):
            self.entries[key] = list(map(ctypes.string_at, *pieces))
        return [0] * len(keys)

    def batch_get_into_layers(self, keys, addresses, sizes, *direction):
        if self.stalled is not None:
            self.stalled.extend(zip(chain(*addresses), chain(*sizes), strict=True))
            return [-1] * len(keys)
        for key, places, lengths in zip(keys, addresses, sizes, strict=True):
            for piece in zip(places, self.entries[key], lengths, strict=True) if key in self.entries else ():
                ctypes.memmove(*piece)
        return [0 if key in self.entries else -1 for key in keys]


@pytest.mark.chips("a3")
@pytest.mark.usefixtures("worker_imports")
@forked
def test_memcache_holds_entries_under_the_models_id_and_a_late_copy_does_no_harm(tiny_k3):
    changes = {"roles": {"both": {"tp": 1}}, "store": {"gib_per_npu": 1, "backend": "memcache"}}
    *_, server = processes(loading.read("a3-1node").at(None, [changes]))
    for name, text in server.files.items():
        with open(name, "w") as file:
            file.write(text)
    os.environ["MMC_LOCAL_CONFIG_PATH"] = server.environment["MMC_LOCAL_CONFIG_PATH"]
    sys.modules["memcache_hybrid"] = SimpleNamespace(
        DistributedObjectStore=ObjectStore, ReplicateConfig=SimpleNamespace
    )
    transfer = json.loads(server.command[server.command.index("--kv-transfer-config") + 1])
    engine = Engine(tiny_k3, kv_transfer_config=transfer, enforce_eager=True)

    prompt = (TEXT * 4)[:300]
    [computed] = engine.generate([prompt], 4)
    wait_for(lambda: engine.llm.llm_engine.step() or engine.llm.reset_prefix_cache(), "the blocks are saved")
    [loaded] = engine.generate([prompt], 4)
    assert computed.num_cached_tokens == 0 < loaded.num_cached_tokens
    assert (logprobs(computed) - logprobs(loaded)).abs().max() < 0.05
    assert all(key.startswith("k3-v2-") for key in ObjectStore.entries)

    core, pool = engine.llm.llm_engine, engine.core.scheduler.kv_cache_manager.block_pool
    wait_for(lambda: core.step() or engine.llm.reset_prefix_cache(), "the blocks are free")
    free, entries = pool.get_num_free_blocks(), dict(ObjectStore.entries)
    connector, promised = engine.core.scheduler.connector, []
    allocated = connector.update_state_after_alloc

    def evict_after_the_lookup(request, blocks, tokens):
        promised.append(tokens)
        ObjectStore.entries.clear()
        allocated(request, blocks, tokens)

    with patch.object(connector, "update_state_after_alloc", evict_after_the_lookup):
        [missed] = engine.generate([prompt], 4)
    assert promised[0] > 0 and errors(missed, ReferenceK3(tiny_k3)).mean() < MEAN_ERROR
    wait_for(lambda: core.step() or engine.llm.reset_prefix_cache(), "the miss has cost no block")
    assert pool.get_num_free_blocks() == free

    ObjectStore.entries.update(entries)
    ObjectStore.stalled = []
    core.add_request("stalled", {"prompt_token_ids": list(prompt)}, greedy(4))
    while not (finished := [output for output in core.step() if output.finished]):
        for address, size in ObjectStore.stalled:  # The copies land between any two steps.
            ctypes.memset(address, 0x3F, size)
    assert (copies := len(ObjectStore.stalled)) and errors(
        finished[0], ReferenceK3(tiny_k3)
    ).mean() < MEAN_ERROR
    assert pool.get_num_free_blocks() < free

    # The store has this prefix, and the engine no longer does.
    pool.evict_blocks(set(range(1, pool.num_gpu_blocks)))
    [again] = engine.generate([prompt], 1)
    assert again.num_cached_tokens == 0 and len(ObjectStore.stalled) == copies

    from vllm_ascend_k3.kv_transfer.ascend_store import MemCacheWorkerMetadata as Rank

    healthy, faulty = Rank({7: 1}), Rank({7: 1}, had_fault=True)
    assert healthy.aggregate(faulty).aggregate(healthy) == Rank({7: 3}, had_fault=True)
