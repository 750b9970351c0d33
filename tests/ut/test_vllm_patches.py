"""Each test fails if the private part of vLLM that a patch relies on has moved."""

import inspect
import time
from pathlib import Path

import pytest

from vllm_ascend_k3.platforms.vllm_patches import WorkerWithoutMemoryPool, k3_built_from

pytestmark = pytest.mark.usefixtures("host_platform")


def test_the_model_is_built_from_our_classes_and_vllm_s_are_put_back(build_model):
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.models.kimi_k3.amd import linear

    from vllm_ascend_k3.platforms.host.models import kda, mla, text

    model, _ = build_model(mxfp4=False)
    layers = model.model.layers
    assert type(layers[0].self_attn) is kda.DeltaAttention
    assert type(layers[1].self_attn.mla_attn) is mla.LatentAttention
    assert type(layers[-1].mlp) is text.LatentMoE
    assert type(layers[-1].mlp.experts) is MoERunner
    assert text.LatentMoE.__base__ is linear.KimiMoE


def test_a_class_that_vllm_no_longer_has_is_an_error():
    with pytest.raises(AttributeError, match="KimiGone"), k3_built_from(KimiGone=None):
        pass


def test_the_memory_pool_hook_is_still_the_worker_s():
    from vllm.v1.worker.gpu_worker import Worker

    ours, theirs = (cls._maybe_get_memory_pool_context for cls in (WorkerWithoutMemoryPool, Worker))
    assert inspect.signature(ours).parameters.keys() == inspect.signature(theirs).parameters.keys()


def test_a_waiting_process_sleeps_between_polls(monkeypatch):
    import zmq
    from vllm.distributed.device_communicators import shm_broadcast

    assert shm_broadcast.sched_yield.func is time.sleep
    naps = []
    monkeypatch.setattr(shm_broadcast, "sched_yield", lambda: naps.append(1))
    # libzmq may abort if a context ends while a socket still waits for its peer to bind.
    with zmq.Context() as context, context.socket(zmq.PUB) as writer, writer.bind("inproc://writer"):
        shm_broadcast.SpinCondition(True, context, "inproc://writer", busy_loop_s=3600).wait(0)
    assert naps


def test_a_queue_leaves_no_shared_memory_behind_once_its_readers_have_it():
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    writer = MessageQueue(1, 1, max_chunk_bytes=1024, connect_ip="127.0.0.1")
    reader = MessageQueue.create_from_handle(writer.export_handle(), 0)
    file = Path("/dev/shm", writer.buffer.shared_memory.name)
    assert file.exists()
    writer.wait_until_ready()
    reader.wait_until_ready()
    assert not file.exists()
    writer.enqueue("a step")
    assert reader.dequeue(timeout=10) == "a step"


def test_a_text_config_with_an_mtp_layer_describes_a_draft():
    from vllm.config import SpeculativeConfig
    from vllm.transformers_utils.configs.kimi_linear import KimiLinearConfig

    for layers, architecture in ((1, "KimiK3MTPModel"), (0, "KimiLinearForCausalLM")):
        config = KimiLinearConfig(architectures=["KimiLinearForCausalLM"], num_nextn_predict_layers=layers)
        assert SpeculativeConfig.hf_config_override(config).architectures == [architecture]


def test_the_mla_draft_still_names_the_classes_that_we_replace():
    from vllm_ascend_k3.platforms.vllm_patches import mla_draft_built_from

    with mla_draft_built_from(K3DSparkAttention=None, KimiMLP=None):
        from vllm.models.kimi_k3.nvidia.dspark_mla import K3DSparkDecoderLayer

        assert {"K3DSparkAttention", "KimiMLP"} <= set(K3DSparkDecoderLayer.__init__.__code__.co_names)


def test_a_speculator_still_takes_the_hidden_states_under_the_names_that_we_transform():
    from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator
    from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator

    for speculator in (DSparkSpeculator, MTPSpeculator):
        names = list(inspect.signature(speculator.propose).parameters)
        assert names[4:6] == ["last_hidden_states", "aux_hidden_states"]
