"""The reference that the serving tests trust, against Moonshot AI's modeling code."""

import pytest
import torch

from tests.support.k3_reference import ReferenceK3
from tests.support.published import PUBLISHED
from vllm_ascend_k3.fixtures import MODEL


@pytest.mark.parametrize("checkpoint", ["plain", "packed"])
def test_the_reference_gives_the_published_log_probabilities(tiny_k3, checkpoint):
    reference = ReferenceK3(MODEL if checkpoint == "packed" else tiny_k3)
    for case in PUBLISHED:
        tokens = [*case["prompt"].encode(), *case["greedy"]]
        found = reference.logprobs(tokens[:-1])[range(len(tokens) - 1), tokens[1:]]
        expected = torch.tensor(case["prompt_logprobs"] + case["greedy_logprobs"])
        assert (found - expected).abs().mean() < 1e-4
