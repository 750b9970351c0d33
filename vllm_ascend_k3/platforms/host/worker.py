"""vLLM's CPU worker and V2 model runner, without their compiled helpers."""

from pathlib import Path
from typing import Any

import psutil
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.utils.mem_constants import GiB_bytes
from vllm.utils.mem_utils import format_gib
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.cpu_worker import CPUModelRunner, CPUWorker
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.workspace import init_workspace_manager

from vllm_ascend_k3.logger import logger
from vllm_ascend_k3.platforms.host.draft_rotation import PlainBasis
from vllm_ascend_k3.platforms.host.loading import format_of
from vllm_ascend_k3.platforms.host.platform import kda_backend
from vllm_ascend_k3.platforms.host.reload import Reloader
from vllm_ascend_k3.platforms.status import WorkerStatus
from vllm_ascend_k3.platforms.vllm_patches import WorkerWithoutMemoryPool, raised_on_last_rank, reloading_with

DEFAULT_CACHE_BYTES = GiB_bytes


class HostWorker(WorkerStatus, WorkerWithoutMemoryPool, CPUWorker):
    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        # CPUWorker's constructor binds NUMA memory through a compiled op.
        Worker.__init__(self, vllm_config, *args, **kwargs)
        self.parallel_config.disable_custom_all_reduce = True
        fraction = self.cache_config.resolved_gpu_memory_utilization
        self.requested_cpu_memory = int(fraction * psutil.virtual_memory().total)

    def init_device(self) -> None:
        logger.info_once(
            "Kimi K3 runs on the CPU, with no NPU. KDA backend: %s (%s)", *kda_backend(self.vllm_config)
        )
        self.device = torch.device("cpu")
        # vLLM stands in for most of torch.accelerator on a CPU, but not for this, which its connectors call.
        torch.accelerator.current_device_index = lambda: 0
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            current_platform.dist_backend,
        )
        set_random_seed(self.model_config.seed)
        init_workspace_manager(self.device)
        self.model_runner = CPUModelRunner(self.vllm_config, self.device)

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        self.reloader = Reloader(self.vllm_config, self.get_draft_model())
        self.draft_basis = None
        if format_of(self.vllm_config.quant_config).rotation and self.get_draft_model():
            with set_current_vllm_config(self.vllm_config):
                self.draft_basis = PlainBasis(self.model_runner.speculator, self.get_model())
        self._follow_rotation()

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        with raised_on_last_rank(), reloading_with(self.reloader):
            super().reload_weights(*args, **kwargs)
            self._follow_rotation()

    def _follow_rotation(self) -> None:
        if self.draft_basis and (file := format_of(self.vllm_config.quant_config).rotation):
            self.draft_basis.follow(Path(self.model_config.model, file))

    def determine_available_memory(self) -> int:
        cache = self.cache_config
        if cache.kv_cache_memory_bytes or cache.gpu_memory_utilization:
            return int(super().determine_available_memory())
        # vLLM's default of nearly all memory suits a device, not a shared host.
        ranks = self.parallel_config.world_size_across_dp
        size = min(DEFAULT_CACHE_BYTES, int(psutil.virtual_memory().available) // (2 * ranks))
        logger.info("Using %s GiB for the cache; --kv-cache-memory-bytes changes that.", format_gib(size))
        return size
