"""vLLM's engine on vllm-ascend's real worker and runner, in a fork of the tests' process."""

import functools
import gc
import logging
import multiprocessing
import os
import tempfile
import traceback
from types import SimpleNamespace

import pytest
import torch

OPTIONS = {
    "max_model_len": 1024,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 128,
    "kv_cache_memory_bytes": 48 << 20,
    "skip_tokenizer_init": True,
    "disable_log_stats": False,
    # These would compile for a device, and pin the host's threads.
    "kernel_config": {"enable_jit_warmup": False},
    "additional_config": {"enable_cpu_binding": False},
}
TEXT = b'The "if" statement is used for conditional execution. The "for" statement is used to iterate. '
# vllm-ascend takes drafts only for K3's released architecture, which has a vision tower.
AS_RELEASED = {"language_model_only": True, "tokenizer_mode": "hf", "trust_remote_code": True}


def forked(test):
    """An engine leaves process groups and vllm-ascend's settings behind. A fork has the imports for free."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        from vllm.utils.system_utils import kill_process_tree

        reader, writer = multiprocessing.Pipe(duplex=False)

        def child():
            os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
            gc.freeze()  # vLLM collects a dozen times while it starts.
            os.chdir(folder)  # vllm-ascend writes a file there.
            try:
                test(*args, **kwargs)
                writer.send("")
            except BaseException:
                writer.send(traceback.format_exc())

        with tempfile.TemporaryDirectory() as folder:
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            writer.close()
            try:
                failure = reader.recv()
            finally:
                kill_process_tree(process.pid)  # With its ranks.
                process.join()
        if failure:
            pytest.fail(failure, pytrace=False)

    run.is_forked = True
    return run


def our_log(level=logging.INFO):
    """A list that takes the plugin's lines from now on."""
    lines = []
    # A filter, because vLLM drops the handlers when an engine starts.
    logging.getLogger("vllm.ascend_k3").addFilter(
        lambda record: record.levelno < level or lines.append(record.getMessage()) or True
    )
    return lines


def loaded_worker(model, **options):
    from vllm import EngineArgs

    return worker_of(EngineArgs(str(model), **OPTIONS | options).create_engine_config())


def worker_of(config, rank=0):
    """One rank's worker with its weights, and no cache yet. Other ranks are only pretended."""
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from vllm.config import set_current_vllm_config
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
    from vllm.utils.import_utils import resolve_obj_by_qualname

    from vllm_ascend_k3.platforms.ascend.trial import ranks as other_ranks

    other_ranks.agree = lambda own, *others: own
    ranks = config.parallel_config.world_size
    torch.distributed.init_process_group(backend="fake", store=FakeStore(), rank=rank, world_size=ranks)
    new_group = torch.distributed.new_group
    torch.distributed.new_group = lambda ranks, **unused: new_group(ranks, backend="fake")
    MessageQueue.create_from_process_group = lambda *args, **kwargs: None
    with set_current_vllm_config(config):
        worker = resolve_obj_by_qualname(config.parallel_config.worker_cls)(config, 0, rank, "unused://")
        worker.init_device()
        worker.load_model()
    return worker


def _watch_steps(worker):
    """Notes the kinds of step that KDA's metadata builder describes."""
    worker.kinds, state = set(), worker.model_runner.model_state
    prepare = state.prepare_attn

    def watched(batch, *args, **kwargs):
        metadata = prepare(batch, *args, **kwargs)
        kda = next(x for x in metadata.values() if hasattr(x, "num_spec_decodes"))
        counts = {"prefill": kda.num_prefills, "decode": kda.num_decodes, "drafts": kda.num_spec_decodes}
        counts["padding"] = batch.num_tokens_after_padding - batch.num_tokens
        worker.kinds.add("+".join(kind for kind, count in counts.items() if count))
        as_decode = batch.prefill_runs_as_decode_np
        if as_decode is not None and (as_decode & (batch.prefill_len_np == 1)).any():
            worker.kinds.add("placeholders")
        return metadata

    state.prepare_attn = watched


def report(worker):
    """What a rank has done. `layers` says who serves each wanted layer of each model."""
    from tests.support.ascend.npu.graph import Graph

    layers = worker.k3_status()["layers"]
    modules = worker.vllm_config.compilation_config.static_forward_context.values()
    return SimpleNamespace(
        layers={(model, layer): served_by for model, layer, served_by, wanted in layers if wanted},
        operators={launch["operator"] for launch in worker.launch_counts()},
        passed={operator for operator, result in worker.own_results.items() if result.status == "passed"},
        kinds=getattr(worker, "kinds", None),
        replays=Graph.replays,
        flash_mla={x.impl.use_flashmla for x in modules if hasattr(getattr(x, "impl", None), "use_flashmla")},
    )


class Engine:
    """With several ranks, each is a fork of this process, and only `ranks` tells what they did."""

    def __init__(self, model, **options):
        from vllm import LLM

        self.log = our_log()
        self.llm = LLM(str(model), **OPTIONS | options)
        self.llm.collective_rpc(_watch_steps)
        self.core = self.llm.llm_engine.engine_core.engine_core
        if driver := getattr(self.core.model_executor, "driver_worker", None):
            self.runner, self.kinds = driver.worker.model_runner, driver.kinds

    def ranks(self):
        return self.llm.collective_rpc(report)

    def generate(self, prompts, tokens, **options):
        """Greedy, and all at once."""
        counts = [tokens] * len(prompts) if isinstance(tokens, int) else tokens
        return self.llm.generate(
            [{"prompt_token_ids": list(prompt)} for prompt in prompts],
            [greedy(count, **options) for count in counts],
            use_tqdm=False,
        )

    def generate_in_turn(self, prompts, tokens):
        """Each prompt arrives one step after the one before it."""
        engine, results = self.llm.llm_engine, []
        for index, (prompt, count) in enumerate(zip(prompts, tokens, strict=True)):
            engine.add_request(f"in turn {index}", {"prompt_token_ids": list(prompt)}, greedy(count))
            results += engine.step()
        while engine.has_unfinished_requests():
            results += engine.step()
        return [result for result in results if result.finished]

    def accepted_drafts(self):
        return accepted_drafts(self.llm)


def greedy(tokens, **options):
    from vllm import SamplingParams

    return SamplingParams(
        max_tokens=tokens, temperature=0, logprobs=0, ignore_eos=True, detokenize=False, **options
    )


def accepted_drafts(llm):
    return sum(x.value for x in llm.get_metrics() if x.name == "vllm:spec_decode_num_accepted_tokens")


def logprobs(result):
    (output,) = result.outputs
    return torch.tensor([row[t].logprob for t, row in zip(output.token_ids, output.logprobs, strict=True)])


def errors(result, reference):
    """Of each generated token's log probability, given the tokens before it."""
    tokens = torch.tensor([*result.prompt_token_ids, *result.outputs[0].token_ids])
    got = logprobs(result)
    want = reference.logprobs(tokens[:-1]).gather(1, tokens[1:, None])[-len(got) :, 0]
    return (got - want).abs()
