"""What the KDA layer launches inside vllm-ascend's runner, with the longest drafts that it takes."""

import os
from collections import Counter
from unittest.mock import patch

import pytest

from tests.support.ascend.engine import TEXT, Engine, errors, forked
from tests.support.ascend.npu import graph
from tests.support.k3_reference import ReferenceK3
from tests.support.published import MEAN_ERROR
from vllm_ascend_k3 import ops

pytestmark = [pytest.mark.usefixtures("worker_imports"), pytest.mark.chips("a3"), pytest.mark.long]


@forked
def test_fifteen_drafts_take_one_launch_a_layer_and_nothing_needs_triton(tiny_k3):
    from vllm_ascend_k3.platforms.ascend.kda import DeltaAttention

    os.environ["VLLM_ASCEND_K3_LAYERS"] = "kda,mla_prolog,state_copy"
    forward, captured = DeltaAttention._forward, []

    def watched(layer, *arguments, **options):
        """A graph's list of calls has all that a device would run, and the views."""
        calls = graph._recording
        start = len(calls or ())
        forward(layer, *arguments, **options)
        if calls is not None:
            captured.append(Counter(str(call[0]) for call in calls[start:] if not call[0].is_view))

    drafts = {"method": "ngram", "num_speculative_tokens": 15, "prompt_lookup_max": 3}
    graphs = {"cudagraph_capture_sizes": [32], "cudagraph_mode": "FULL_DECODE_ONLY"}
    with patch.object(DeltaAttention, "_forward", watched):
        engine = Engine(tiny_k3, speculative_config=drafts, compilation_config=graphs, max_num_seqs=2)
    results = engine.generate([TEXT + TEXT[:34], TEXT[:9]], [19, 3])
    assert max(errors(result, ReferenceK3(tiny_k3)).mean() for result in results) < MEAN_ERROR
    assert "kda of K3ForCausalLM: ours" in engine.log and graph.Graph.replays and engine.accepted_drafts() > 8
    assert captured and all(calls == {"vllm_ascend_k3.npu_kda_decode.default": 1} for calls in captured), (
        captured
    )
    assert {backend for _, backend in ops.launch_counts()} == {"ascendc"}
