"""A rotated model against the plain one, where it meets what is not rotated: images and drafts.

A draft in the wrong basis changes no output, so the drafts' own logits are compared.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from tests.support.chatting import chat
from tests.support.formats import quantized
from tests.support.prompts import PROMPTS
from tests.support.serving import complete, complete_together, running
from vllm_ascend_k3.cli.demo import PROMPT
from vllm_ascend_k3.fixtures import MODEL, drafts
from vllm_ascend_k3.fixtures.multimodal import SERVE_ARGUMENTS, random_image, write_multimodal_checkpoint

DRAFTS = {
    "mtp": {"method": "mtp", "num_speculative_tokens": 2},
    "gqa": {"method": "dspark", "num_speculative_tokens": 7, "model": str(drafts.DSPARK_GQA)},
    "mla": {"method": "dspark", "num_speculative_tokens": 5, "model": str(drafts.DSPARK_MLA)},
}
SMALL = ["--kv-cache-memory-bytes=200000000", "--max-model-len=512"]


def speculating(draft):
    return [*SMALL, f"--speculative-config={json.dumps(DRAFTS[draft])}"]


@pytest.mark.parametrize(
    ("draft", "images", "ranks"),
    [
        ("gqa", True, 1),
        ("mtp", False, 1),
        pytest.param("mtp", True, 2, marks=pytest.mark.long),
        pytest.param("mla", False, 2, marks=pytest.mark.long),
    ],
)
def test_a_rotated_model_and_its_draft_match_the_plain_ones(tmp_path, draft, images, ranks):
    plain = drafts.with_mtp(MODEL, tmp_path / "mtp") if draft == "mtp" else MODEL
    if images:
        plain = write_multimodal_checkpoint(tmp_path / "multimodal", plain)
    arguments = [*speculating(draft), *SERVE_ARGUMENTS, f"-tp={ranks}", "--dtype=float32"]
    arguments.append("--worker-cls=tests.support.recording_worker.RecordingWorker")

    def serve(model):
        record = tmp_path / f"{model.name}.logits"
        environment = {"PYTHONPATH": str(Path(__file__).parents[2]), "DRAFT_LOGITS": str(record)}
        with running(model, *arguments, **environment) as server:
            replies = [complete(server, PROMPT, 16)]
            if images:
                replies.append(chat(server, random_image(0), "The while"))
        return np.concatenate([reply.logprobs for reply in replies]), np.fromfile(record, np.float32)

    found, expected = serve(quantized(plain, tmp_path / "rotated", "float32", rotate=True)), serve(plain)
    for ours, theirs in zip(found, expected, strict=True):
        assert len(theirs) >= 16
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("draft", DRAFTS)
def test_w4a8_as_modelslim_rotates_it_accepts_about_as_many_drafts(tmp_path, draft):
    source = drafts.with_mtp(MODEL, tmp_path / "mtp")
    unrotated, rotated = (
        quantized(source, tmp_path / str(rotate), "w4a8", rotate) for rotate in (False, True)
    )
    rotation = rotated / "optional" / "quarot.safetensors"
    save_file({"global_rotation": load_file(rotation)["global_rotation"].clone()}, rotation)

    def accepted(model):
        with running(model, *speculating(draft)) as server:
            completions = complete_together(server, [(prompt, 24) for prompt in PROMPTS])
            assert completions[0].text.startswith(" conditional exe")
            assert ("lacks the final norm's weight" in server.log()) == (model is rotated)
            return server.metric("vllm:spec_decode_num_accepted_tokens_total")

    assert accepted(rotated) > 0.7 * accepted(unrotated) > 0
