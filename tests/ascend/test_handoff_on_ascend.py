"""Handoffs between engines on vllm-ascend's runner, cache layout and pull connector, over Mooncake's TCP."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support.ascend.engine import errors
from tests.support.ascend.handoff import MOONCAKE_PATIENCE_S, remote
from tests.support.ascend.speculation import speculation
from tests.support.connector_overrides import assert_overrides
from tests.support.disaggregation import fine_tuned, wait_for
from tests.support.k3_reference import ReferenceK3
from tests.support.published import MEAN_ERROR
from tests.support.random_k3 import TP16_MLA, write_checkpoint
from vllm_ascend_k3.deploy.network import private_network
from vllm_ascend_k3.kv_transfer import STOCK_MODULE

pytestmark = pytest.mark.usefixtures("worker_imports")

TEXT = b'The "if" statement is used for conditional execution. The "for" statement is used to iterate. ' * 4
# It ends in the middle of a word. The model is sure of the rest, and lost without any one layer's state.
STATE_DEPENDENT = TEXT[19:150]
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 4}
STOCK = {"connector": "MooncakeConnectorV2"}


@pytest.fixture
def network():
    with private_network() as network:
        yield network


@pytest.fixture
def store(network, tmp_path):
    """The file that names a running master."""
    command = [sys.executable, "-m", "mooncake.cli", "--rpc_port=8001", "--metrics_port=8002"]
    outside_the_mock = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
    client = {
        "master_server_address": "127.0.0.1:8001",
        "metadata_server": "P2PHANDSHAKE",
        "protocol": "ascend",
    }
    (path := tmp_path / "mooncake.json").write_text(
        json.dumps(
            client | {"global_segment_size": "64MB", "local_buffer_size": "16MB", "preferred_segment": True}
        )
    )
    with subprocess.Popen(
        command, env=outside_the_mock, preexec_fn=network.enter, start_new_session=True
    ) as master:
        yield path
        os.killpg(master.pid, signal.SIGKILL)


@pytest.fixture
def start(network, tiny_k3, tmp_path):
    with ExitStack() as stack:
        ports = iter(range(9000, 9900, 20))
        yield lambda role, model=tiny_k3, **options: stack.enter_context(
            remote(network, tmp_path, model, role, next(ports), **options)
        )


def forking(test):
    """Runs before the tests that leave threads behind."""
    test.is_forked = True
    return test


def assert_handoffs_are_right(prefill, decode, reference):
    # Each begins a word. After half a word the model is so unsure that bfloat16 alone can pass the limit.
    prompts = TEXT[:2], TEXT[9:14], TEXT[19:159], STATE_DEPENDENT
    lengths, before = list(map(len, prompts)), decode.count("tokens")
    for prompt in prompts:
        assert errors(decode.generate(prompt, 4, prefill.offer(prompt)), reference).mean() < MEAN_ERROR
    assert (decode.count("tokens") - before, decode.count("fallbacks")) == (sum(lengths) - len(lengths), 0)
    assert decode.count("bytes") > len(lengths) * 3 * 4 * 128 * 128 * 4
    assert prefill.used_once_idle() == decode.used_once_idle() == 0


@pytest.mark.chips("a3")
@forking
def test_a_handoff_to_an_engine_with_drafts_and_what_may_go_wrong(start, tiny_k3):
    prefill, healthy = start("kv_producer"), start("kv_producer")
    decode = start("kv_consumer", speculative_config=DRAFTS, reads_as_on_an_npu=True)
    reference = ReferenceK3(tiny_k3)
    prompt = TEXT[:8]

    # Decode renews its first lease at once, and takes no step until it is told to.
    first = prefill.offer(prompt)
    prefill.age_leases()
    decode.add("waiting", prompt, first)
    wait_for(prefill.renewed, "the lease is renewed", seconds=250)  # Time for two more heartbeats.
    decode.next_finished()

    assert_handoffs_are_right(prefill, decode, reference)
    for layer in (0, 1, 3):
        spoilt = prefill.erase_state(prefill.offer(STATE_DEPENDENT), layer)
        assert errors(decode.generate(STATE_DEPENDENT, 2, spoilt), reference).mean() > MEAN_ERROR

    def assert_falls_back(params, reason):
        before = decode.count("fallbacks", reason=reason)
        assert errors(decode.generate(prompt, 2, params), reference).mean() < MEAN_ERROR
        assert decode.count("fallbacks", reason=reason) == before + 1

    def assert_is_followed(prompt, params):
        before = decode.count("tokens")
        assert errors(decode.generate(prompt, 2, params), reference).mean() < MEAN_ERROR
        assert decode.count("tokens") == before + len(prompt) - 1

    good, theirs = prefill.offer(prompt), prefill.offer(TEXT[20:28])
    assert_falls_back(good | {"remote_kv_lease_duration": 7}, "offer")
    assert_falls_back(good | {"remote_host": "10.9.9.9"}, "peer")
    assert_falls_back(good | {"remote_block_ids": [[10**9]] * len(good["remote_block_ids"])}, "transfer")
    assert_falls_back(good | {"remote_num_prompt_tokens": 6}, "transfer")
    assert_falls_back(good | {"k3_identity": good["k3_identity"] | {"layout": "vLLM"}}, "layout")
    for edited in (
        good | {"remote_block_ids": theirs["remote_block_ids"]},
        good | {"remote_request_id": theirs["remote_request_id"]},
        good | {"transfer_id": theirs["transfer_id"]},
        theirs | {"k3_prompt": good["k3_prompt"]},
    ):
        assert_falls_back(edited, "transfer")
        assert "not the one that prefill made" in decode.last_line()
    assert_is_followed(TEXT[20:28], theirs)
    assert_is_followed(prompt, good)
    assert prefill.used_once_idle() == 0
    assert_falls_back(good, "transfer")
    assert "expired or been released" in decode.last_line()

    # A frozen engine holds up no other.
    decode.add("stuck", prompt, prefill.offer(prompt))
    decode.add("behind it", prompt, healthy.offer(prompt))
    before = decode.count("tokens")
    os.kill(prefill.pid, signal.SIGSTOP)
    os.waitpid(prefill.pid, os.WUNTRACED)
    outputs = decode.next_finished()
    assert list(outputs) == ["behind it"] and healthy.used_once_idle() == 0
    # The blocks stay the read's for as long as it may still land.
    assert not decode.finished_within(MOONCAKE_PATIENCE_S + 2)
    os.kill(prefill.pid, signal.SIGCONT)
    outputs |= decode.next_finished()
    assert all(errors(output, reference).mean() < MEAN_ERROR for output in outputs.values())
    assert decode.count("tokens") == before + 2 * (len(prompt) - 1)

    # Each side gets a new engine. Decode learns prefill's new address from the one read that fails.
    assert decode.recover()
    assert_is_followed(prompt, prefill.offer(prompt))
    assert prefill.recover()
    assert_falls_back(prefill.offer(prompt), "transfer")
    assert_is_followed(prompt, prefill.offer(prompt))

    last = prefill.offer(prompt)
    os.kill(prefill.pid, signal.SIGKILL)
    assert_falls_back(last, "transfer")
    assert decode.count("failures") == 9 and decode.used_once_idle() == 0


@pytest.mark.long
@pytest.mark.chips("a3")
@forking
def test_the_store_is_shared_by_the_same_weights_and_a_failed_load_is_recomputed(
    store, start, tiny_k3, tmp_path
):
    prefill, decode = start("kv_producer", store=store), start("kv_consumer")
    renamed = start("kv_both", shutil.copytree(tiny_k3, tmp_path / "renamed"), store=store)
    tuned = start("kv_both", fine_tuned(tiny_k3, tmp_path), store=store)
    reference, prompts = ReferenceK3(tiny_k3), [(TEXT * 2)[start : start + 400] for start in (0, 9)]
    for prompt in prompts:
        assert errors(decode.generate(prompt, 8, prefill.offer(prompt)), reference).mean() < MEAN_ERROR
    assert decode.count("tokens") == 2 * 399 and prefill.used_once_idle() == 0

    assert tuned.generate(prompts[0], 1, None).num_cached_tokens == 0
    hit = renamed.generate(prompts[0], 8, None)
    assert hit.num_cached_tokens >= 256 and errors(hit, reference).mean() < MEAN_ERROR

    assert "need a new server" in renamed.reload(None, str(tmp_path / tiny_k3.name))

    # The master lists a dead server's entries for some seconds more.
    os.kill(prefill.pid, signal.SIGKILL)
    assert errors(renamed.generate(prompts[1], 8, None), reference).mean() < MEAN_ERROR
    assert renamed.offered_by_the_store() == 2 * hit.num_cached_tokens


@pytest.mark.chips("a5")
@forking
def test_flash_mla_stays_on_and_its_pages_meet_no_others(start, tmp_path_factory):
    from tests.support.ascend import flash_mla  # noqa: F401

    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 8)
    mla = TP16_MLA | heads | {"hidden_size": 128, "q_lora_rank": 64}
    kda = {"num_heads": 2, "short_conv_kernel_size": 4, "kda_layers": [1], "full_attn_layers": [2]}
    model = write_checkpoint(
        tmp_path_factory.mktemp("heads"), mxfp4=False, kda=kda, num_hidden_layers=2, **mla
    )
    prefill, decode = start("kv_producer", model), start("kv_consumer", model)
    plain = start("kv_producer", model, settings={"flash_mla": False})
    reference, prompt = ReferenceK3(model), TEXT[:140]
    assert prefill.uses_flash_mla() and decode.uses_flash_mla() and not plain.uses_flash_mla()

    def assert_right(offer, tokens, **reason):
        assert errors(decode.generate(prompt, 3, offer), reference).mean() < MEAN_ERROR
        assert (decode.count("tokens"), decode.count("fallbacks", **reason)) == (tokens, len(reason))

    assert_right(offer := prefill.offer(prompt), 139)
    assert_right(plain.offer(prompt), 139, reason="layout")
    assert "component-major pages" in decode.last_line() and '"flash_mla": false' in decode.last_line()
    # The handshake names one layer's pages, and a draft's may differ. So each read checks them all:
    # these two have the same length, and the stock code would copy one over the other.
    plain.claim_layout(offer["k3_identity"]["layout"])
    assert_right(plain.offer(prompt), 139, reason="transfer")


@pytest.mark.long
@pytest.mark.chips("a3")
@pytest.mark.parametrize("module", [None, STOCK_MODULE], ids=["alone", "under our leases"])
@forking
def test_the_stock_connector_is_right_after_a_lease_has_ended_only_under_ours(start, tiny_k3, module):
    prefill = start("kv_producer", module=module, enable_prefix_caching=False, **STOCK)
    decode = start("kv_consumer", module=module, enable_prefix_caching=False, max_num_seqs=1, **STOCK)
    reference = ReferenceK3(tiny_k3)

    def is_right(output):
        return bool(errors(output, reference).mean() < MEAN_ERROR)

    def reuse_blocks(offer):
        wait_for(lambda: not prefill.has_leases(), "the lease has ended")
        for layer in (0, 1, 3):
            prefill.erase_state(offer, layer)

    # The second of two sequences comes after the first has released their offer.
    offer = prefill.offer(STATE_DEPENDENT)
    assert is_right(decode.generate(STATE_DEPENDENT, 2, offer))
    reuse_blocks(offer)
    late = [decode.generate(STATE_DEPENDENT, 2, offer)]

    offer = prefill.offer(STATE_DEPENDENT)
    prefill.end_leases()
    reuse_blocks(offer)
    late.append(decode.generate(STATE_DEPENDENT, 2, offer))
    assert list(map(is_right, late)) == [bool(module)] * 2
    if module:
        assert (decode.count("tokens"), decode.count("fallbacks")) == (len(STATE_DEPENDENT) - 1, 2)
        prompts = [STATE_DEPENDENT, STATE_DEPENDENT, TEXT[:131]]
        assert all(map(is_right, decode.generate_each(prompts, 2, prefill.offer(STATE_DEPENDENT))))
        assert prefill.used_once_idle() == decode.used_once_idle() == 0


@pytest.mark.long
@pytest.mark.parametrize("ranks", [(2, 1), (1, 2)], ids=str)
@forking
def test_unequal_ranks(start, tiny_k3, ranks):
    roles = zip(("kv_producer", "kv_consumer"), ranks, strict=True)
    assert_handoffs_are_right(
        *[start(role, tensor_parallel_size=n) for role, n in roles], ReferenceK3(tiny_k3)
    )


@pytest.mark.long
@pytest.mark.chips("a3")
@pytest.mark.parametrize(
    "connector",
    [{}, STOCK, STOCK | {"module": STOCK_MODULE}],
    ids=["ours", "stock", "stock under our leases"],
)
@forking
def test_from_a_pipeline_to_context_parallelism(start, tiny_k3, tmp_path, monkeypatch, connector):
    """As vllm-ascend's guide has it for long inputs, with the same draft on both sides."""
    model, options, _ = speculation("dspark", tiny_k3, tmp_path)
    options |= connector | {"enable_expert_parallel": True, "tensor_parallel_size": 2}
    options["settings"] = {
        "prefill": {"dp_size": 1, "tp_size": 2, "pp_size": 2, "pp_layer_partition": "3,1"},
        "decode": {"dp_size": 1, "tp_size": 2},
    }
    with monkeypatch.context() as only_there:
        only_there.setenv("VLLM_PP_LAYER_PARTITION", "3,1")
        prefill = start("kv_producer", model, pipeline_parallel_size=2, **options)
    sharded = {"decode_context_parallel_size": 2, "cp_kv_cache_interleave_size": 256, "block_size": 256}
    decode = start("kv_consumer", model, **sharded, **options)

    # The second has pages on both of decode's ranks, and the third begins with a block of the second.
    long = TEXT[19:] + TEXT[:19]
    prompts, reference = (STATE_DEPENDENT, long[:319], long[:283]), ReferenceK3(tiny_k3)
    for prompt in prompts:
        assert errors(decode.generate(prompt, 8, prefill.offer(prompt)), reference).mean() < MEAN_ERROR
    assert prefill.used_once_idle() == decode.used_once_idle() == 0
    assert decode.accepted_drafts() >= 4
    for rank in decode.ranks():
        assert set(rank.layers.values()) == {"ours"}
        assert rank.operators & {"kda_decode", "kda_sublayer"}
        assert "mla_prolog_v3" in rank.operators and "chunk_kda_fwd" not in rank.operators
    for rank in prefill.ranks():
        assert "stock" not in rank.layers.values() and rank.operators >= {"chunk_kda_fwd", "state_copy"}


def test_its_connector_still_has_what_we_override():
    from vllm_ascend_k3.kv_transfer import ascend_connector, ascend_handoff

    assert_overrides(ascend_handoff.Leases, "_run_busy_loop", "_log_lease_finish", "_mark_finished_locked")
    assert_overrides(ascend_handoff.Leases, "_handle_heartbeat", "_handle_finished_request")
    assert_overrides(ascend_handoff.Releases, "_send_done_recving")
    assert_overrides(ascend_connector.Dispatcher, "add_requests")
    assert_overrides(ascend_connector.Worker, "_register_transfer_buffers", "_create_recving_thread")
    assert_overrides(
        ascend_connector.Receiver,
        "_submit_transfer_group",
        "_append_mamba_transfer_addresses",
    )
    assert_overrides(ascend_handoff.ConfirmingReceiver, "_finish_request")
    assert hasattr(ascend_connector.Worker, "receiving_thread_cls")
