import pytest


@pytest.fixture
def model_of(host_platform, tmp_path):
    """Builds a folder's model in this process, and returns it unloaded."""
    import torch
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    def build(folder, device="cpu", **arguments):
        config = EngineArgs(str(folder), **arguments).create_engine_config()
        with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
            distributed.init_distributed_environment(1, 0, f"file://{tmp_path}/store", 0, "gloo")
            distributed.initialize_model_parallel()
            with torch.device(device):
                return initialize_model(config)

    yield build
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


@pytest.fixture
def build_from(model_of):
    """The unloaded model of a checkpoint, and the tensors."""
    from safetensors.torch import load_file

    def build(folder, **arguments):
        [weights] = folder.glob("*.safetensors")
        return model_of(folder, **arguments), load_file(weights)

    return build


@pytest.fixture
def build_model(build_from, tmp_path):
    from tests.support.random_k3 import write_checkpoint

    return lambda **checkpoint: build_from(write_checkpoint(tmp_path, **checkpoint))
