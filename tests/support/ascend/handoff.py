"""Engines with a connector, each in a fork of the tests' process and inside one private network."""

import gc
import json
import multiprocessing
import os
import signal
import time
import traceback
import weakref
from contextlib import contextmanager

import torch

from tests.support.ascend.engine import OPTIONS, accepted_drafts, greedy, our_log, report
from vllm_ascend_k3.deploy.arguments import transfer_config
from vllm_ascend_k3.kv_transfer import CONNECTOR
from vllm_ascend_k3.kv_transfer.reader import use_tcp

# Nothing here runs out of time, and one read from a frozen engine takes up a whole pool.
SETTINGS = {"kv_lease_duration": 600, "transfer_timeout": 120, "transfer_max_workers": 1}
MOONCAKE_PATIENCE_S = 5  # The least that it takes. Its default is 30, which an NPU's transport outlasts.


def request(prompt, tokens, params):
    return {"prompt_token_ids": list(prompt)}, greedy(tokens, extra_args={"kv_transfer_params": params})


class Side:
    """An engine, whose methods a `Remote` calls."""

    def __init__(
        self,
        model,
        role,
        port,
        settings=(),
        store=None,
        connector=CONNECTOR,
        module=None,
        reads_as_on_an_npu=False,
        **options,
    ):
        from vllm import LLM

        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        os.environ["MC_LOG_LEVEL"] = "WARNING"
        use_tcp(SETTINGS["transfer_timeout"])
        gc.freeze()  # vLLM collects a dozen times while it starts.
        transfer = {"kv_connector": connector, "kv_role": role, "kv_port": port}
        transfer["kv_connector_module_path"] = module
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

    def generate_each(self, prompts, tokens, params):
        """As for a request with `n` or a list of prompts, which has one offer."""
        requests = [request(prompt, tokens, dict(params)) for prompt in prompts]
        return self.llm.generate(*map(list, zip(*requests, strict=True)), use_tqdm=False)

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

    def end_leases(self):
        with (leases := self.leases()).state_lock:
            for key in leases.delayed_free_requests:
                leases.delayed_free_requests[key] = 0
            leases._retrieve_expired_requests_locked()

    def has_leases(self):
        return bool(self.leases().delayed_free_requests or self.renewed())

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

    def ranks(self):
        return self.llm.collective_rpc(report)

    def accepted_drafts(self):
        return accepted_drafts(self.llm)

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
