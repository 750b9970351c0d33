"""A worker whose cache starts as NaN, and which also counts launches in Triton's interpreter."""

from collections import Counter

import torch
from triton.runtime.interpreter import InterpretedFunction

from vllm_ascend_k3.platforms.host.worker import HostWorker

interpreted = Counter()
run = InterpretedFunction.run


def counted_run(kernel, *args, **kwargs):
    interpreted[kernel.fn.__name__] += 1
    return run(kernel, *args, **kwargs)


class HostileWorker(HostWorker):
    def initialize_from_config(self, kv_cache_config):
        super().initialize_from_config(kv_cache_config)
        InterpretedFunction.run = counted_run
        for cache in self.model_runner.kv_caches:
            torch.empty(0, dtype=torch.uint8).set_(cache.untyped_storage()).fill_(0xFF)
        # vLLM clears pages as it hands them out, which would hide a read past a sequence's end.
        self.model_runner.kv_block_zeroer.zero_block_ids = lambda block_ids: None

    def launch_counts(self):
        rows = [{"operator": name, "backend": "interpreter", "calls": n} for name, n in interpreted.items()]
        return super().launch_counts() + rows
