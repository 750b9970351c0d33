"""The places where the plugin leans on vLLM's private parts, each with its reason.

`tests/ut/test_vllm_patches.py` fails when one of them moves. The kernels that are
replaced through vLLM's own registry are listed in `platforms/host/kernels`.
"""

import inspect
import logging
import pkgutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial, wraps
from typing import Any

from vllm_ascend_k3.patching import patched


@contextmanager
def k3_built_from(**classes: type | None) -> Iterator[None]:
    """Make vLLM's portable K3 model build these classes in place of its own.

    Its constructors name their layers directly, and some of those layers cannot be
    registered over. The alternative is a copy of all three constructors.
    """
    from vllm.models.kimi_k3.amd import kda, linear

    def absent(*args: object) -> bool:
        return False

    with (
        patched(linear, **classes),
        # The base KDA layer looks for AMD kernels, which raises without a GPU, and
        # then announces a Triton backend that our subclass never calls.
        patched(kda, is_fused_kda_decode_supported=absent, is_fused_kda_chunk_supported=absent),
        patched(logging.getLogger(kda.__name__), disabled=True),
    ):
        yield


def mla_draft_built_from(**classes: type) -> AbstractContextManager[object]:
    """The same for vLLM's MLA DSpark draft, which exists only with CUDA layers."""
    from vllm.models.kimi_k3.nvidia import dspark_mla

    return patched(dspark_mla, **classes)


def allow_mtp_without_vision() -> None:
    """vLLM finds K3's MTP layers only in a config that has a vision tower, and has no hook for others."""
    from vllm.config import SpeculativeConfig

    _stock_draft_config()
    SpeculativeConfig.hf_config_override = staticmethod(_draft_config)


@cache
def _stock_draft_config() -> Any:
    from vllm.config import SpeculativeConfig

    return SpeculativeConfig.hf_config_override


def _draft_config(config: Any, *args: Any, **kwargs: Any) -> Any:
    if config.model_type == "kimi_linear" and config.num_nextn_predict_layers:
        config.model_type = "kimi_k3"
    return _stock_draft_config()(config, *args, **kwargs)


def after_config_check(model_type: str, update: Callable[[Any], None]) -> None:
    """Calls `update` with such a model's config, after the platform's check and before any worker starts."""
    from vllm.platforms import current_platform

    check_stock = current_platform.check_and_update_config

    def check(vllm_config: Any) -> None:
        check_stock(vllm_config)
        model = vllm_config.model_config
        if model is not None and model.hf_text_config.model_type == model_type:
            update(vllm_config)

    current_platform.check_and_update_config = check


@cache
def add_middleware(name: str) -> None:
    """As `--middleware NAME` does, if this process is about to serve HTTP.

    An endpoint plugin loads only if VLLM_PLUGINS names it, and a statistics plugin would undo
    `--disable-log-stats` for every model.
    """
    if (launcher := sys.modules.get("vllm.entrypoints.launchers.app")) is None:
        return
    add_stock = launcher.init_entrypoints_middleware

    def add_both(args: Any, app: Any, *others: Any) -> None:
        app.add_middleware(pkgutil.resolve_name(name))
        add_stock(args, app, *others)

    launcher.init_entrypoints_middleware = add_both  # type: ignore[attr-defined]


def sleep_between_polls() -> None:
    """vLLM's engine and workers spin while they wait for each other, on the cores that ranks compute on."""
    from vllm.distributed.device_communicators import shm_broadcast

    shm_broadcast.sched_yield = partial(time.sleep, 0.0005)


def unlink_queues_once_connected() -> None:
    """vLLM unlinks a queue's shared memory in a destructor, which a forked or killed process never runs.

    The name is only needed until every reader has the memory open. It is then freed with the last one.
    """
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    wait = MessageQueue.wait_until_ready

    @wraps(wait)
    def wait_and_unlink(queue: Any) -> None:
        wait(queue)
        for buffer in (queue.buffer, queue.tensor_arena):
            if buffer is not None and buffer.is_creator:
                buffer.shared_memory.unlink()
                buffer.is_creator = False

    MessageQueue.wait_until_ready = wait_and_unlink


def reloading_with(reload: Callable[..., None]) -> AbstractContextManager[object]:
    """Has the model runner call `reload` for the weights. Our connectors' check of them stays around it."""
    from vllm.v1.worker.gpu import model_runner

    return patched(model_runner, reload_weights=reload)


@contextmanager
def raised_on_last_rank() -> Iterator[None]:
    """Around a call that every tensor-parallel rank makes, and whose failure the server should survive.

    vLLM stops reading the ranks' answers at the first error, and would take the rest for later answers.
    """
    from torch.distributed import all_gather_object
    from vllm.distributed import get_tp_group

    if (group := get_tp_group()).world_size == 1:
        yield
        return
    failure = None
    try:
        yield
    except Exception as error:
        logging.getLogger("vllm.ascend_k3").exception("The call failed on this rank")
        failure = f"{type(error).__name__}: {error}"
    failures: list[str | None] = [None] * group.world_size
    all_gather_object(failures, failure, group.cpu_group)
    if any(failures) and group.is_last_rank:
        raise RuntimeError(next(filter(None, failures)))


def reset_caches_after_reload(model_type: str) -> None:
    """vLLM reloads in its workers alone, so its scheduler would go on using what the old weights computed."""
    from vllm.v1.engine.core import EngineCore

    call = EngineCore.collective_rpc

    @wraps(call)
    def call_and_reset(engine: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        results = call(engine, method, *args, **kwargs)
        if (
            method == "reload_weights"
            and engine.vllm_config.model_config.hf_text_config.model_type == model_type
        ):
            try:
                engine.reset_prefix_cache(reset_running_requests=True)
            except RuntimeError as error:
                raise RuntimeError(
                    "The weights are loaded, but a transfer holds old states. Reload again after it"
                ) from error
            finally:
                engine.reset_encoder_cache()
        return results

    EngineCore.collective_rpc = call_and_reset


def transform_drafter_inputs(speculator: Any, transform: Callable[[Any], Any]) -> None:
    """Pass the target's hidden states through `transform` on their way to a draft.

    vLLM has no hook between the two, and a draft's model cannot tell them from its own states.
    """
    propose = speculator.propose
    signature = inspect.signature(propose)

    def transformed(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        given = call.arguments
        given["last_hidden_states"] = transform(given["last_hidden_states"])
        if given["aux_hidden_states"]:
            given["aux_hidden_states"] = list(map(transform, given["aux_hidden_states"]))
        return propose(*call.args, **call.kwargs)

    speculator.propose = transformed


class WorkerWithoutMemoryPool:
    """vLLM's worker skips its CUDA memory pool on its own CPU platform only."""

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()
