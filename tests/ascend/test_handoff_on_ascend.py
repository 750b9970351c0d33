"""Handoffs between engines on vllm-ascend's runner, cache layout and pull connector, over Mooncake's TCP."""

import gc
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
import traceback
import weakref
from contextlib import ExitStack, contextmanager

import pytest
import torch

from tests.support.ascend.engine import OPTIONS, errors, our_log
from tests.support.connector_overrides import assert_overrides
from tests.support.disaggregation import fine_tuned, wait_for
from tests.support.k3_reference import ReferenceK3
from tests.support.published import MEAN_ERROR
from tests.support.random_k3 import TP16_MLA, write_checkpoint
from vllm_ascend_k3.deploy.arguments import transfer_config
from vllm_ascend_k3.deploy.network import private_network
from vllm_ascend_k3.kv_transfer.reader import use_tcp

pytestmark = pytest.mark.usefixtures("worker_imports")

TEXT = b'The "if" statement is used for conditional execution. The "for" statement is used to iterate. ' * 4
# It ends in the middle of a word. The model is sure of the rest, and lost without any one layer's state.
STATE_DEPENDENT = TEXT[19:150]
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 4}
# Nothing here runs out of time, and one read from a frozen engine takes up a whole pool.
SETTINGS = {"kv_lease_duration": 600, "transfer_timeout": 120, "transfer_max_workers": 1}
MOONCAKE_PATIENCE_S = 5  # The least that it takes. Its default is 30, which an NPU's transport outlasts.


def request(prompt, tokens, params):
    from vllm import SamplingParams

    options = {"temperature": 0, "logprobs": 0, "ignore_eos": True, "detokenize": False}
    sampling = SamplingParams(max_tokens=tokens, extra_args={"kv_transfer_params": params}, **options)
    return {"prompt_token_ids": list(prompt)}, sampling


class Side:
    """An engine, whose methods a `Remote` calls."""

    def __init__(self, model, role, port, settings=(), store=None, reads_as_on_an_npu=False, **options):
        from vllm import LLM

        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        os.environ["MC_LOG_LEVEL"] = "WARNING"
        use_tcp(SETTINGS["transfer_timeout"])
        gc.freeze()  # vLLM collects a dozen times while it starts.
        transfer = {"kv_connector": "K3MooncakeConnector", "kv_role": role, "kv_port": port}
        transfer["kv_connector_extra_config"] = SETTINGS | dict(settings)
        if store:
            os.environ["MOONCAKE_CONFIG_PATH"] = str(store)
            kind = {"kv_producer": "prefill", "kv_both": "both"}[role]
            transfer = transfer_config(kind, SETTINGS | {"lookup_rpc_port": str(port)}, store=True)
            transfer["kv_connector_extra_config"].get("connectors", [{}])[0]["kv_port"] = port
        os.environ["MC_TRANSFER_TIMEOUT"] = str(MOONCAKE_PATIENCE_S)
        self.log = our_log()
        self.llm = LLM(str(model), **OPTIONS | options, kv_transfer_config=transfer, enforce_eager=True)
        self.llm.llm_engine.vllm_config.__post_init__()  # As an engine in a process of its own does.
        if reads_as_on_an_npu:  # The engine keeps its TCP, and the reader now sends a whole batch at once.
            del os.environ["MC_FORCE_TCP"]

    def generate(self, prompt, tokens, params):
        return self.llm.generate(*request(prompt, tokens, params), use_tqdm=False)[0]

    def add(self, name, prompt, params):
        self.llm.llm_engine.add_request(name, *request(prompt, 1, params))

    def finished_within(self, seconds):
        deadline, outputs = time.monotonic() + seconds, []
        while time.monotonic() < deadline:
            outputs += self.llm.llm_engine.step()
            time.sleep(0.1)
        return outputs

    def reload(self, *args):
        try:
            self.llm.collective_rpc("reload_weights", args=args)
        except ValueError as error:
            return str(error)

    def next_finished(self):
        while not (finished := [output for output in self.llm.llm_engine.step() if output.finished]):
            pass
        return {output.request_id: output for output in finished}

    def offer(self, prompt):
        return json.loads(json.dumps(self.generate(prompt, 1, {"do_remote_decode": True}).kv_transfer_params))

    def erase_state(self, offer, layer):
        """A planted fault: one KDA layer's recurrent state of an offered prompt becomes zeros."""
        config = self.llm.llm_engine.vllm_config
        groups = self.llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_config.kv_cache_groups
        [(name, blocks)] = [
            (name, blocks)
            for group, blocks in zip(groups, offer["remote_block_ids"], strict=True)
            for name in group.layer_names
            if f".layers.{layer}." in name
        ]
        with torch.inference_mode():
            config.compilation_config.static_forward_context[name].kv_cache[1][blocks] = 0
        return offer

    def leases(self):
        scheduler = self.llm.llm_engine.engine_core.engine_core.scheduler
        return scheduler.connector.connector_scheduler._sending_thread

    def age_leases(self):
        """A renewal does nothing to a lease that has over two thirds left."""
        for key in self.leases().delayed_free_requests:
            self.leases().delayed_free_requests[key] -= SETTINGS["kv_lease_duration"] / 2

    def renewed(self):
        return len(self.leases().renewed_requests)

    def used_once_idle(self):
        scheduler = self.llm.llm_engine.engine_core.engine_core.scheduler
        deadline = time.monotonic() + 60
        while scheduler.has_requests() and time.monotonic() < deadline:
            self.llm.llm_engine.step()
        return scheduler.kv_cache_manager.usage

    def count(self, name, **labels):
        metrics = (x for x in self.llm.get_metrics() if x.name == f"vllm:k3_transfer_{name}")
        return sum(x.value for x in metrics if labels.items() <= x.labels.items())

    def offered_by_the_store(self):
        return sum(x.value for x in self.llm.get_metrics() if x.name == "vllm:external_prefix_cache_hits")

    def uses_flash_mla(self):
        layers = self.llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
        return any(getattr(getattr(layer, "impl", None), "use_flashmla", False) for layer in layers)

    def claim_layout(self, layout):
        import msgspec

        connector = self.llm.llm_engine.engine_core.engine_core.scheduler.connector
        connector.identity = msgspec.structs.replace(connector.identity, layout=layout)

    def recover(self):
        """What vllm-ascend does for the connector after a device fault. Says if the old engine is gone."""
        from vllm_ascend.worker.sentinel import mooncake_recovery as recovery

        core = self.llm.llm_engine.engine_core.engine_core
        runner = core.model_executor.driver_worker.worker.model_runner
        workers = recovery.get_connector_workers(runner)
        old = weakref.ref(workers[0].engine)
        regions = recovery.release_kv_transfer_resources(workers, timeout=60)
        is_gone = old() is None
        recovery.restore_kv_transfer_resources(runner, workers, regions)
        core._set_kv_connector_handshake_metadata()
        return is_gone

    def last_line(self):
        return self.log[-1]


class Remote:
    def __init__(self, pipe, pid):
        self.pipe, self.pid = pipe, pid

    def __getattr__(self, method):
        def call(*args, **kwargs):
            self.pipe.send((method, args, kwargs))
            assert self.pipe.poll(900), f"{method} hangs"
            failure, result = self.pipe.recv()
            assert not failure, failure
            return result

        return call


@contextmanager
def remote(network, folder, *args, **options):
    def serve():
        os.setsid()
        ours.close()
        os.chdir(folder)  # vllm-ascend writes a file there.
        network.enter()
        try:
            side = Side(*args, **options)
            while True:
                method, call_args, kwargs = theirs.recv()
                theirs.send((None, getattr(side, method)(*call_args, **kwargs)))
        except BaseException:
            theirs.send((traceback.format_exc(), None))

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=serve)
    process.start()
    try:
        yield Remote(ours, process.pid)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.join()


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
@pytest.mark.parametrize("ranks", [(2, 1), (1, 2)], ids=str)
@forking
def test_unequal_ranks(start, tiny_k3, ranks):
    roles = zip(("kv_producer", "kv_consumer"), ranks, strict=True)
    assert_handoffs_are_right(
        *[start(role, tensor_parallel_size=n) for role, n in roles], ReferenceK3(tiny_k3)
    )


def test_its_connector_still_has_what_we_override():
    from vllm_ascend_k3.kv_transfer import ascend_connector

    assert_overrides(ascend_connector.Leases, "_run_busy_loop", "_log_lease_finish", "_mark_finished_locked")
    assert_overrides(ascend_connector.Leases, "_handle_heartbeat", "_handle_finished_request")
    assert_overrides(ascend_connector.Releases, "_send_done_recving")
    assert_overrides(ascend_connector.Dispatcher, "add_requests")
    assert_overrides(ascend_connector.Worker, "_register_transfer_buffers", "_create_recving_thread")
    assert_overrides(
        ascend_connector.Receiver,
        "_submit_transfer_group",
        "_append_mamba_transfer_addresses",
        "_finish_request",
    )
