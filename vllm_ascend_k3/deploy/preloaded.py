"""What the parent of forked servers imports once, for all of them."""

import gc
from importlib import import_module

from vllm.plugins import load_general_plugins

gc.disable()  # Imports leave little garbage, and looking for it takes a fifth of their time.
for _module in (
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.openai",
    "vllm.entrypoints.cli.run_batch",
    "vllm_ascend_k3.platforms.host.worker",
):
    import_module(_module)
load_general_plugins()
gc.freeze()  # A collection in a child would copy every page that holds an object.
gc.enable()
