"""vllm-ascend's worker, with the trial of our operators before it starts its device."""

import time
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm_ascend.utils import bootstrap_custom_op_env
from vllm_ascend.worker.worker import NPUWorker

from vllm_ascend_k3 import npu_package
from vllm_ascend_k3.logger import logger
from vllm_ascend_k3.platforms.ascend import backends, support
from vllm_ascend_k3.platforms.ascend.reload import DraftCopies, HeldTensors, check_reloadable
from vllm_ascend_k3.platforms.ascend.trial import ranks, run
from vllm_ascend_k3.platforms.ascend.trial.plan import Deployment, plan_for
from vllm_ascend_k3.platforms.status import WorkerStatus
from vllm_ascend_k3.platforms.vllm_patches import raised_on_last_rank


class K3Worker(WorkerStatus, NPUWorker):
    def __init__(self, vllm_config: VllmConfig, local_rank: int, *args: Any, **kwargs: Any) -> None:
        # First, because the constructor starts CANN, which then reads its search path for good.
        self.own_results = _run_trial(vllm_config, local_rank)
        if any((each.status, each.backend) == ("passed", "ascendc") for each in self.own_results.values()):
            npu_package.add_to_path()
        else:
            npu_package.remove_from_path()
        super().__init__(vllm_config, local_rank, *args, **kwargs)

    def init_device(self) -> None:
        super().init_device()
        store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
        backends.trial_results = ranks.agree(self.own_results, store, dist.get_rank(), dist.get_world_size())

    def load_model(self) -> None:
        self.draft_copies = DraftCopies()
        self.held_tensors: dict[bool, HeldTensors] = {}  # By whether they are the draft's.
        with self.draft_copies.recording():
            super().load_model()

    def reload_weights(
        self,
        weights_iterator: Iterable[tuple[str, Tensor]] | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        # vllm-ascend's quantised experts ask for the current config, which its own reload does not set.
        with raised_on_last_rank(), set_current_vllm_config(self.vllm_config):
            if is_checkpoint_format:
                check_reloadable(self.get_model())
            self._hold_tensors(is_draft=False)
            super().reload_weights(weights_iterator, weights_path, is_checkpoint_format)
            self.held_tensors.pop(False).refill()
            if weights_iterator is None:
                self.draft_copies.refill(self.vllm_config)

    def _start_weight_update(self, is_draft: bool = False) -> None:
        self._hold_tensors(is_draft)
        super()._start_weight_update(is_draft)

    def finish_weight_update(self) -> None:
        super().finish_weight_update()
        self.held_tensors.pop(self._weight_update_is_draft).refill()

    def _hold_tensors(self, is_draft: bool) -> None:
        """After an attempt that failed halfway, graphs still read those that were held before it."""
        if is_draft not in self.held_tensors:
            self.held_tensors[is_draft] = HeldTensors(
                self.get_draft_model() if is_draft else self.get_model()
            )


def _device(parallel: ParallelConfig, local_rank: int) -> str:
    """The one that `init_device` will take."""
    if parallel.assigned_physical_gpu_ids is not None:
        set_assigned_physical_gpu_ids(parallel.assigned_physical_gpu_ids)
    elif parallel.nnodes_within_dp == 1 and {"ray", "external_launcher"}.isdisjoint(
        (parallel.distributed_executor_backend, parallel.data_parallel_backend)
    ):
        engine = parallel.data_parallel_rank_local
        engine = parallel.data_parallel_index if engine is None else engine
        local_rank += engine * parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    return f"npu:{current_platform.logical_device_id_to_visible_device_id(local_rank)}"


def _run_trial(config: VllmConfig, local_rank: int) -> run.TrialResults:
    bootstrap_custom_op_env()  # CANN must load our package together with vllm-ascend's.
    plan = plan_for(support.wanted_layers(), _deployment(config))
    start = time.monotonic()
    results = run.cached(plan, _device(config.parallel_config, local_rank))
    if plan and local_rank == 0:
        passed = sum(result.status == "passed" for result in results.values())
        seconds = time.monotonic() - start
        logger.getChild("trial").info(
            "%d of %d operators of vllm-ascend-k3 passed their trial (%.1f s)", passed, len(plan), seconds
        )
    return results


def _deployment(config: VllmConfig) -> Deployment:
    model, drafts = config.model_config, config.speculative_config
    draft = drafts and drafts.draft_model_config
    state_dtype = config.cache_config.mamba_ssm_cache_dtype
    return Deployment(
        model=model.hf_text_config.to_dict(),
        tensor_parallel_size=config.parallel_config.tensor_parallel_size,
        draft=draft and draft.hf_text_config.to_dict(),
        num_speculative_tokens=config.num_speculative_tokens,
        max_num_seqs=config.scheduler_config.max_num_seqs,
        is_quantized=bool(model.quantization or (draft and draft.quantization)),
        dtype=str(model.dtype).removeprefix("torch."),
        state_dtype="float32" if state_dtype == "auto" else state_dtype,
        replay=config.cache_config.use_replayssm,
    )
