"""Choosing the backend, and the twin's chip, for one test."""

from tests.support.ops import triton_backend
from vllm_ascend_k3.ops.triton import settings


def select(monkeypatch, name):
    backend, _, soc = name.partition("-")
    monkeypatch.setenv("VLLM_ASCEND_K3_BACKEND", backend)
    if name == "triton-npu":
        monkeypatch.setattr(settings, "INTERPRETER", settings.NPU)
    elif name in triton_backend.PREFILLS:
        monkeypatch.setattr(
            "vllm_ascend_k3.ops.kda.triton.recurrences._fuses", lambda *_: (soc == "fused",) * 2
        )
    else:
        monkeypatch.setenv("VLLM_ASCEND_K3_SOC", soc)
    if backend == "triton" and triton_backend.ON_GPU:
        triton_backend.launch_on_gpu(monkeypatch)
    return name
