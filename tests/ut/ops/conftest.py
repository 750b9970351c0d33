import pytest
import torch

from tests.support.ops import triton_backend
from tests.support.ops.backends import select

# An NPU's tile sizes, in the interpreter.
NPU_TILES = pytest.param(
    "triton-npu",
    marks=[pytest.mark.long, pytest.mark.skipif(triton_backend.ON_GPU, reason="needs TRITON_INTERPRET=1")],
)


def pytest_collection_modifyitems(items):
    def on_triton(item):
        return hasattr(item, "callspec") and item.callspec.params.get("backend", "").startswith("triton")

    items[:] = [item for item in items if not on_triton(item) or triton_backend.runs(item)]


@pytest.fixture(params=["ascendc-a3", "ascendc-a5", "triton", NPU_TILES, *triton_backend.PREFILLS, "torch"])
def backend(request, monkeypatch):
    return select(monkeypatch, request.param)


@pytest.fixture(params=["ascendc-a3", "ascendc-a5"])
def twin_backend(request, monkeypatch):
    return select(monkeypatch, request.param)


@pytest.fixture(params=["triton", NPU_TILES, "torch"])
def portable_backend(request, monkeypatch):
    """For the operators without an AscendC kernel. The interpreter runs all their tests."""
    return select(monkeypatch, request.param)


@pytest.fixture
def seeded():
    torch.manual_seed(0)
