"""Breaks operators in each Python that has this folder on its path, as a device might.

OPERATOR_FAULTS is a list of `operator=fault`, and a fault is the name of a function below.
"""

import importlib.machinery
import json
import os
import signal
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path
from unittest.mock import patch

FAULTS = dict(entry.split("=") for entry in os.environ.get("OPERATOR_FAULTS", "").split(",") if entry)


def wrong(operator, launch, *operands):
    """One token of one result."""
    launch(*operands)
    result = getattr(operands[-1], "query", operands[-1])
    result[len(result) // 2].neg_()


def crash(operator, launch, *operands):
    os.kill(os.getpid(), signal.SIGSEGV)


def hang(operator, launch, *operands):
    threading.Event().wait()


def unbuilt(operator, launch, *operands):
    """The tensors lie on the CPU, so the call goes to the twin. This binds it as on an NPU."""
    from vllm_ascend_k3 import npu_package
    from vllm_ascend_k3.ops.ascendc import npu

    failures = {chip: {operator: "kernel.cpp:1:1: error: planted"} for chip in ("a3", "a5")}
    with tempfile.TemporaryDirectory() as folder, patch.object(npu_package, "FOLDER", Path(folder)):
        Path(folder, "build.json").write_text(json.dumps({"version": 1, "failures": failures}))
        npu.bind(operator.title().replace("_", "") + "K3")


def plant():
    from vllm_ascend_k3.ops import policy

    for operator, fault in FAULTS.items():
        backend = policy.backend_module(operator, policy.ranking(operator, "cpu").backends[0])
        setattr(backend, operator, partial(globals()[fault], operator, getattr(backend, operator)))


class AfterImport:
    def find_spec(self, name, path=None, target=None):
        if name != "vllm_ascend_k3.ops":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), plant())
        return spec


sys.meta_path.insert(0, AfterImport())
