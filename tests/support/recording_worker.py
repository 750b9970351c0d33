"""A worker that appends its draft's logits to the file named by DRAFT_LOGITS."""

import os

from vllm.model_executor.layers.logits_processor import LogitsProcessor

from vllm_ascend_k3.platforms.host.worker import HostWorker


class RecordingWorker(HostWorker):
    def compile_or_warm_up_model(self):
        result = super().compile_or_warm_up_model()
        for module in self.get_draft_model().modules():
            if isinstance(module, LogitsProcessor) and self.rank == 0:
                module.register_forward_hook(record)
        return result


def record(module, inputs, logits):
    with open(os.environ["DRAFT_LOGITS"], "ab") as file:
        file.write(logits.float().contiguous().numpy().tobytes())
