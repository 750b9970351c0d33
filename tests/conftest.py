import gc
import json
import os
from pathlib import Path

import pytest
import torch

from vllm_ascend_k3.errors import CommandError

ROOT = Path(__file__).parents[1]
SECONDS = json.loads((ROOT / "estimated_times.json").read_text())["seconds"]
SLOW_FILE_SECONDS = 7
NO_NAMESPACE = "only in a network namespace of its own, and this machine refuses one"

gc.set_threshold(50_000)  # Collections would take a fifth of the time of importing vLLM.
os.environ.setdefault("VLLM_ASCEND_K3_TWIN_CHECKS", "1")
os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1", VLLM_HOST_IP="127.0.0.1")
# OpenMP threads spin on each other when a server or a compiler has the other cores.
torch.set_num_threads(1)
if not torch.cuda.is_available():
    # The host platform sets this too, but Triton reads it once and another test may import Triton first.
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def tiny_k3(tmp_path_factory):
    """The demo model, in bfloat16."""
    from tests.support.formats import quantized
    from vllm_ascend_k3.fixtures import MODEL

    return quantized(MODEL, tmp_path_factory.mktemp("tiny") / "k3", "bf16")


@pytest.fixture(scope="session")
def host_platform():
    """Resolves vLLM's platform in this process, and registers the plugin."""
    from vllm.plugins import load_general_plugins

    from vllm_ascend_k3.platforms import host

    if not host.is_active():
        pytest.skip("vLLM has a device here; set VLLM_ASCEND_K3_PLATFORM=host")
    load_general_plugins()


def seconds_of_file(item):
    return SECONDS.get(item.nodeid.partition("::")[0], 0)


def pytest_itemcollected(item):
    if seconds_of_file(item) > SLOW_FILE_SECONDS:
        item.add_marker("slow")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """With several workers the longest files start first, so that the workers end together."""
    if hasattr(config, "workerinput"):
        items.sort(key=seconds_of_file, reverse=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Mooncake is only ever started in a network namespace, which a default container may not make."""
    if (
        call.excinfo is not None
        and call.excinfo.errisinstance(CommandError)
        and NO_NAMESPACE in str(call.excinfo.value)
    ):
        call.excinfo = pytest.ExceptionInfo.from_exception(_skipped(NO_NAMESPACE))
    return (yield)


def _skipped(reason):
    try:
        pytest.skip(reason)
    except pytest.skip.Exception as skipped:
        return skipped
