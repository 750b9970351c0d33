"""The demo model, as a draft sees it."""

import torch

from tests.support.k3_reference import ReferenceK3
from vllm_ascend_k3.fixtures import MODEL


class Teacher(ReferenceK3):
    """In float32, and noting the running sum behind each layer, and the mix that is made of it."""

    def __init__(self):
        super().__init__(MODEL)
        self.w = {name: weight.float() for name, weight in self.w.items()}

    def mix(self, name, bank, running):
        self.last = super().mix(name, bank, running)
        if not name.endswith("mlp_res"):
            self.sums.append(running)
            self.mixes.append(self.last)
        return self.last

    def read(self, tokens):
        self.sums, self.mixes = [], []
        return self.logprobs(tokens).argmax(-1), self.last, torch.stack(self.sums[1:], dim=1)
