"""The reference that the serving tests trust, against Moonshot AI's modeling code."""

import json

import pytest
import torch

from tests.support.k3_reference import ReferenceK3


@pytest.mark.parametrize("checkpoint", ["tiny-k3", "tiny-k3-mxfp4"])
def test_the_reference_gives_the_published_log_probabilities(shared, checkpoint):
    reference = ReferenceK3(shared / "checkpoints" / checkpoint)
    for case in json.loads((shared / "checkpoints" / "tiny-k3.expected.json").read_text()):
        tokens = [*case["prompt"].encode(), *case["greedy"]]
        found = reference.logprobs(tokens[:-1])[range(len(tokens) - 1), tokens[1:]]
        expected = torch.tensor(case["prompt_logprobs"] + case["greedy_logprobs"])
        assert (found - expected).abs().mean() < 1e-4
