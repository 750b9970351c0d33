"""The name under which servers share states. Whatever changes a state's values changes it."""

import hashlib
import json
import socket
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_ascend_k3.kv_transfer.fingerprint import fingerprint, start_ahead, weight_files
from vllm_ascend_k3.kv_transfer.settings import Settings

if TYPE_CHECKING:
    from vllm.config import LoadConfig, ModelConfig, VllmConfig

# These read the checkpoint's files. Any other loader has weights from elsewhere, or makes them up.
_FILE_LOADERS = {"auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "pt"}
# Entries of --additional-config that change more than the order of sums. The first is the host platform's.
_LOSSY = (
    "mxfp8_activations",
    "combine_quant_mode",
    "enable_force_eplb",
    "expert_offload_config",
    "fp8_mode",
    "quantized_all_reduce_config",
)
_ADVICE = "To answer for that yourself, set model_id in kv_connector_extra_config"


def model_id(config: "VllmConfig", model: "ModelConfig", load: "LoadConfig") -> str:
    """`model` and `load` are the target's or a draft's."""
    from vllm import envs

    is_dummy = load.load_format == "dummy"
    if given := Settings.of(config).model_id:
        return f"{given} (dummy weights)" if is_dummy else given
    additional = config.additional_config if isinstance(config.additional_config, dict) else {}
    facts = {
        "checkpoint": _checkpoint(model, is_dummy),
        "loader": None if load.load_format in _FILE_LOADERS else load.load_format,
        "overrides": _resolved(model) if callable(model.hf_overrides) else model.hf_overrides or None,
        "quantization": (model.quantization, model.quantization_config),
        "dtype": model.dtype,
        "images": getattr(model.multimodal_config, "mm_processor_kwargs", None) or None,
        "routing": envs.VLLM_MOE_ROUTING_SIMULATION_STRATEGY,
        "lossy": {name: additional[name] for name in _LOSSY if additional.get(name)},
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=repr).encode()).hexdigest()[:16]


def _checkpoint(model: "ModelConfig", is_dummy: bool) -> object:
    from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope

    if is_dummy:
        return _resolved(model)
    if commit := getattr(model.revision, "resolved", None):  # Of a model on the Hugging Face Hub.
        return commit
    folder = Path(maybe_download_from_modelscope(model.model, model.revision) or model.model)  # As loaded.
    if model.model_weights or not weight_files(folder):
        raise ValueError(f"the weights of {model.model} are in no local folder to tell them by. {_ADVICE}")
    return fingerprint(folder, _cache())


def _cache() -> Path:
    from vllm import envs

    return Path(envs.VLLM_CACHE_ROOT, "k3_fingerprints")


def _resolved(model: "ModelConfig") -> dict[str, Any]:
    return {name: value for name, value in model.hf_text_config.to_dict().items() if not name.startswith("_")}


def prepare(config: "VllmConfig") -> None:
    """Before a long load: refuses now what a connector would refuse after it, and starts on the digest."""
    _check_fixed_weights(config)
    if config.model_config is not None and config.load_config.load_format != "dummy":
        draft = getattr(config.speculative_config, "draft_model_config", None)
        for model in filter(None, (config.model_config, draft)):
            start_ahead(Path(model.model), _cache())


def _check_fixed_weights(config: "VllmConfig") -> None:
    """Refuses the features that give a running server other weights."""
    features = {"enable-lora": config.lora_config, "weight-transfer-config": config.weight_transfer_config}
    for flag, given in features.items():
        if given:
            raise ValueError(
                f"with --{flag}, K3's connectors cannot tell which weights a state is from. {_ADVICE}"
            )


def _check_other_nodes(config: "VllmConfig") -> None:
    """The id is made on the scheduler's node, and a state depends on the stages and experts of all."""
    import torch.distributed as dist
    from vllm.distributed import get_world_group

    parallel = config.parallel_config
    # A worker that joins a running server has nobody to ask, and gets its weights from the others.
    if parallel.world_size_across_dp == 1 or parallel.enable_elastic_ep:
        return
    found: list[Any] = [None] * (world := get_world_group()).world_size
    dist.all_gather_object(found, (socket.gethostname(), _copies(config)), group=world.cpu_group)
    first_host, expected = found[0]
    for rank, (host, copies) in enumerate(found):
        for name, copy in copies.items():
            if copy != expected.get(name):
                raise ValueError(
                    f"the nodes have different copies of {name}: rank 0 on {first_host} has "
                    f"{expected.get(name)}, and rank {rank} on {host} has {copy}. Copy it again. {_ADVICE}"
                )


def _copies(config: "VllmConfig") -> dict[str, str]:
    """Never raises, since the other ranks would be left waiting."""
    if config.load_config.load_format == "dummy":
        return {}
    draft = getattr(config.speculative_config, "draft_model_config", None)
    copies = {}
    for name, model in (("the model", config.model_config), ("the draft", draft)):
        try:
            copies[name] = f"the digest {_checkpoint(model, is_dummy=False)!s:.16}" if model else "none"
        except (OSError, ValueError):
            copies[name] = "no files that it can read"
    return copies


def keep_weights(config: "VllmConfig") -> None:
    """In a worker. It must have the weights that the id stands for, and from now on it loads no others."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    if Settings.of(config).model_id:
        return
    _check_fixed_weights(config)
    _check_other_nodes(config)
    reload, folder = GPUModelRunner.reload_weights, Path(config.model_config.model)
    loaded = weight_files(folder)

    @wraps(reload)
    def reload_the_same(
        runner: Any, weights_iterator: Any = None, weights_path: str | None = None, *args: Any, **kwargs: Any
    ) -> None:
        # Waking from a deep sleep reads the same files again.
        is_unchanged = Path(weights_path or folder) == folder and weight_files(folder) == loaded
        if weights_iterator is not None or not is_unchanged:
            raise ValueError(
                f"other weights would share states with the old ones, so they need a new server. {_ADVICE}"
            )
        reload(runner, None, weights_path, *args, **kwargs)

    GPUModelRunner.reload_weights = reload_the_same
