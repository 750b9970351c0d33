"""The first rank of a preset's server, in vllm-ascend's real worker and runner. The others are pretended."""

import contextlib
import itertools
import json
import os
from pathlib import Path

import torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from vllm import SamplingParams
from vllm.config import set_current_vllm_config
from vllm.distributed import get_dp_group, parallel_state
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.model_executor.model_loader import utils as loader_utils
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.models.utils import PPMissingLayer
from vllm.platforms import current_platform
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm_ascend import logger as ascend_logger
from vllm_ascend.models.kimi_k3 import kimi_k3
from vllm_ascend.worker import worker as ascend_worker

from tests.step import depth
from tests.step.groups import Place
from tests.step.launches import address, device, listening, tensors_in
from tests.support.ascend.startup import config_of
from tests.support.full_size import on_this_machine
from vllm_ascend_k3 import envs
from vllm_ascend_k3.ops import policy
from vllm_ascend_k3.platforms.ascend import support
from vllm_ascend_k3.platforms.ascend.trial import ranks, run
from vllm_ascend_k3.platforms.ascend.worker import K3Worker
from vllm_ascend_k3.recipes.commands import processes
from vllm_ascend_k3.recipes.sizes import sizes_of

# These change no launch, and would only take time and address space.
_SMALLER = {"max_model_len": 9216, "language_model_only": True, "load_format": "dummy"}
_CACHE_BYTES = 4 << 30


class Rank:
    def __init__(self, preset, point, role, parser, folder, overrides=(), every_layer=False):
        """Does all that is the same whichever layers are ours. A pipeline becomes a single stage."""
        changes = {"pp": 1, "pp_layer_partition": None, "options": _SMALLER}
        recipe = on_this_machine(
            preset, point, folder, *overrides, {"model": {"quarot": False}, "roles": {role: changes}}
        )
        sizes = sizes_of(recipe)
        self.counts = dict.fromkeys(range(sizes.text["num_hidden_layers"]), 1)
        if not every_layer:
            self.counts = depth.representatives(sizes.text, bool(sizes.dspark))
            _build_only(self.counts, recipe, sizes)

        self.config = config_of(next(x for x in processes(recipe) if x.role == role), parser)
        self.config.kernel_config.enable_jit_warmup = False
        _pretend_others(self.config.parallel_config.world_size_across_dp)
        with set_current_vllm_config(self.config):
            self.worker = K3Worker(self.config, 0, 0, "unused://")
            self.worker.init_device()
        get_dp_group().cpu_all_reduce_ = _same_on_every_engine

    def load(self, layers, named=()):
        os.environ[envs.LAYERS] = ",".join(layers) or "stock"
        support.named_layers = lambda: named
        with set_current_vllm_config(self.config):
            self.worker.load_model()
            current_platform.update_block_size_for_backend(self.config)
            self._allocate_cache()
        self.runner = self.worker.model_runner
        self.place = Place(self.runner, self.counts)
        modules = self.config.compilation_config.static_forward_context.values()
        device.caches = {
            address(x) for module in modules for x in tensors_in(getattr(module, "kv_cache", None))
        }
        self.blocks, self.names = itertools.count(1), map(str, itertools.count())
        self.is_warm = False

    def _allocate_cache(self):
        """By the engine's own code, without the profile before it and the graphs after it."""
        executor = object.__new__(UniProcExecutor)
        executor.vllm_config = self.config

        def call(method, timeout=None, args=(), kwargs=None, **options):
            args = [args[0][0]] if method == "initialize_from_config" else args
            return [getattr(self.worker, method)(*args, **kwargs or {})]

        executor.collective_rpc = call
        executor.determine_available_memory = lambda: [_CACHE_BYTES]
        executor.compile_or_warm_up_model = list
        self.worker.notify_kv_cache_ready = lambda: None
        engine = object.__new__(EngineCore)
        engine.model_executor = executor
        engine._initialize_kv_caches(self.config)

    def prefill(self, tokens, listener):
        """One prompt, from its start."""
        if not self.is_warm:  # The first prompt makes attention's mask.
            self.is_warm = True
            self.prefill(64, None)
        step = self._admit(1, tokens, 0)
        self._run(step, listener)
        self._finish(step)

    def decode(self, batch, context, listener):
        """The step after the one that ends the prompts, so that every request has its drafts."""
        first, drafts = self._admit(batch, context, context - 1), self.config.num_scheduled_spec_tokens
        self._run(first, None)
        step, names = self._empty(), list(first.num_scheduled_tokens)
        requests = step.scheduled_cached_reqs
        requests.req_ids, requests.new_block_ids = names, [None] * batch
        requests.num_computed_tokens, requests.num_output_tokens = [context] * batch, [1] * batch
        step.num_scheduled_tokens = dict.fromkeys(names, 1 + drafts)
        step.scheduled_spec_decode_tokens = {name: [0] * drafts for name in names if drafts}
        device.is_decoding = True
        self._run(step, listener)
        device.is_decoding = False
        self._finish(step)

    def _empty(self):
        step = SchedulerOutput.make_empty()
        step.num_spec_tokens_to_schedule = self.config.num_scheduled_spec_tokens
        return step

    def _admit(self, count, length, computed):
        step, prompt = self._empty(), [0] * length
        greedy = SamplingParams(temperature=0)
        for name in itertools.islice(self.names, count):
            blocks = tuple(
                self._blocks(group, length) for group in self.runner.kv_cache_config.kv_cache_groups
            )
            step.scheduled_new_reqs.append(
                NewRequestData(
                    name, prompt, [], greedy, None, blocks, computed, None, prefill_token_ids=prompt
                )
            )
            step.num_scheduled_tokens[name] = length - computed
        return step

    def _blocks(self, group, length):
        """Only those that the step writes are the request's own. Nothing here reads the earlier ones."""
        manager, tokens, spare = group.manager_config, group.block_size, 0
        if issubclass(manager.manager_cls, MambaManager):
            spare = manager.params.num_speculative_blocks
        elif group.dcp_sharded:
            tokens *= self.config.parallel_config.decode_context_parallel_size
        return [0] * ((length - 1) // tokens) + [next(self.blocks) for _ in range(1 + spare)]

    def _run(self, step, listener):
        step.total_num_scheduled_tokens = sum(step.num_scheduled_tokens.values())
        self.place.start()
        with listening(listener):
            self.worker.execute_model(step)
            self.worker.sample_tokens(None)

    def _finish(self, last):
        step = self._empty()
        step.finished_req_ids = set(last.num_scheduled_tokens)
        self.worker.execute_model(step)
        self.blocks = itertools.count(1)


def _build_only(layers, recipe, sizes):
    """They keep their numbers, and stand at the end, like those of a pipeline's last stage."""
    total = sizes.text["num_hidden_layers"]
    start = total - len(layers)

    def make_layers(count, build, prefix):
        built = [build(prefix=f"{prefix}.{layer}") for layer in layers]
        return start, total, torch.nn.ModuleList([*(PPMissingLayer() for _ in range(start)), *built])

    kimi_k3.make_layers = make_layers
    if sizes.dspark:
        taps = {"target_layer_ids": [start + layer for layer in depth.TAPPED]}
        draft = sizes.dspark | taps
        if "target_layer_ids" in draft.get("dflash_config", ()):
            draft["dflash_config"] = draft["dflash_config"] | taps
        Path(recipe.draft.path, "config.json").write_text(json.dumps(draft))


def _same_on_every_engine(counts):
    """The engines tell each other the sizes of their steps, each in its own column."""
    counts.copy_(counts[..., :1].clone())


def _pretend_others(world_size):
    """Nothing is read, tried or connected. Every operator that has an AscendC kernel has passed its trial."""
    passed = {name: run.TrialResult("passed", "ascendc") for name in policy.operators()}
    run.cached = lambda plan, device: passed
    ranks.agree = lambda own, *others: own
    loader_utils.record_metadata_for_reloading = ascend_logger.apply_ascend_log_level = lambda *a, **k: None
    DummyModelLoader.load_weights = lambda *args: None
    # vLLM takes these weights for offloaded ones, and would copy them out of their layouts.
    loader_utils.device_loading_context = lambda module, device: contextlib.nullcontext()
    ascend_worker.ensure_kv_transfer_initialized = lambda *args: None
    ascend_worker.setup_ascend_local_comm_res = lambda *args: None
    parallel_state.in_the_same_node_as = lambda group, source_rank=0: [True] * group.size()
    MessageQueue.create_from_process_group = lambda *args, **kwargs: None
    torch.distributed.init_process_group(backend="fake", store=FakeStore(), rank=0, world_size=world_size)
    new_group = torch.distributed.new_group
    torch.distributed.new_group = lambda ranks, **unused: new_group(ranks, backend="fake")
