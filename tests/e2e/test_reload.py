"""`reload_weights` on the host. Each server starts on weights in which every tensor is wrong."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from tests.support.chatting import chat
from tests.support.formats import SERVED, quantized
from tests.support.k3_reference import ReferenceK3
from tests.support.reloading import scrambled
from tests.support.serving import complete, running
from vllm_ascend_k3.cli.demo import PROMPT
from vllm_ascend_k3.errors import CommandError
from vllm_ascend_k3.fixtures import MODEL, drafts
from vllm_ascend_k3.fixtures.multimodal import SERVE_ARGUMENTS, random_image, write_multimodal_checkpoint

DRAFTS = {
    "mtp": {"method": "mtp", "num_speculative_tokens": 2},
    "gqa": {"method": "dspark", "num_speculative_tokens": 7, "model": str(drafts.DSPARK_GQA)},
    "mla": {"method": "dspark", "num_speculative_tokens": 5, "model": str(drafts.DSPARK_MLA)},
}
SMALL = ["--kv-cache-memory-bytes=100000000", "--max-model-len=1024", "--enable-prompt-tokens-details"]
DEVELOPMENT = {"VLLM_SERVER_DEV_MODE": "1"}


def reload(server, folder=None):
    options = {"weights_path": str(folder)} if folder else {}
    server.call("/collective_rpc", {"method": "reload_weights", "kwargs": options})


def assert_refused(server, folder, reason):
    with pytest.raises(CommandError, match="answered 500"):
        reload(server, folder)
    assert reason in server.log()


def test_the_weights_now_on_disk_serve_and_a_faulty_checkpoint_changes_nothing(tmp_path):
    model = quantized(drafts.with_mtp(MODEL, tmp_path / "mtp"), tmp_path / "w4a8", "w4a8", rotate=True)
    served = scrambled(model, tmp_path / "served")
    arguments = [*SMALL, f"--speculative-config={json.dumps(DRAFTS['mtp'])}", "--load-format=fastsafetensors"]
    with running(served, *arguments, **DEVELOPMENT) as server:
        assert complete(server, PROMPT, 2).text != " c"
        shutil.copytree(model, served, dirs_exist_ok=True)
        reload(server)
        completion = complete(server, PROMPT, 16)
        assert completion.text == " conditional exe" and completion.errors(ReferenceK3(model)).mean() < 0.03
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0

        # Only the draft, which loads last, misses this tensor.
        faulty = scrambled(model, tmp_path / "faulty")
        [file] = faulty.glob("*.safetensors")
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items() if ".enorm." not in name}
        save_file(tensors, file)
        assert_refused(server, faulty, "enorm.weight")
        assert_refused(server, tmp_path / "absent", "absent is not a folder")
        config = json.loads((served / "config.json").read_text())
        (served / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
        assert_refused(server, None, "differs from the served model in rms_norm_eps of config.json")
        assert complete(server, PROMPT, 4).logprobs == pytest.approx(completion.logprobs[:4], abs=0.01)


@pytest.mark.long
@pytest.mark.parametrize(
    ("format", "draft", "images", "parallel"),
    [
        ("quarot", "mla", True, ["-tp=2"]),
        ("mxfp4", "mtp", True, ["-tp=2", "--enable-expert-parallel", "--enable-ep-weight-filter"]),
        ("w4a8-quarot", "mtp", False, []),
        ("w4a8-mxfp-quarot", "gqa", False, []),
        ("w8a8", "mtp", False, ["-dp=2", "--api-server-count=1"]),
        ("w4a16", "mla", False, []),
        ("fp8", "mtp", False, []),
        ("fp8-at-load", "gqa", False, []),
    ],
)
def test_a_reloaded_server_and_its_draft_equal_new_ones(tmp_path, format, draft, images, parallel):
    source = drafts.with_mtp(MODEL, tmp_path / "mtp")
    if images:
        source = write_multimodal_checkpoint(tmp_path / "multimodal", source)
    model, record = SERVED[format].write(source, tmp_path / "model"), tmp_path / "logits"
    arguments = [*SMALL, *SERVE_ARGUMENTS, *SERVED[format].arguments, *parallel]
    arguments += [f"--speculative-config={json.dumps(DRAFTS[draft])}"]
    arguments += ["--worker-cls=tests.support.recording_worker.RecordingWorker"]
    environment = DEVELOPMENT | {"PYTHONPATH": str(Path(__file__).parents[2]), "DRAFT_LOGITS": str(record)}

    def outputs(server):
        record.unlink(missing_ok=True)
        replies = [complete(server, PROMPT, 8), complete(server, PROMPT * 20, 2)]
        assert replies[1].cached_tokens == 0
        if images:
            replies.append(chat(server, random_image(0), "The while"))
        # With data parallelism, an idle rank records its padding.
        logits = [] if "-dp=2" in parallel else np.fromfile(record, np.float32)
        return np.concatenate([*(reply.logprobs for reply in replies), logits])

    with running(model, *arguments, **environment) as server:
        expected = outputs(server)
    with running(scrambled(model, tmp_path / "served"), *arguments, **environment) as server:
        outputs(server)  # Fills the prefix cache, and that of images.
        assert_refused(server, tmp_path / "absent", "absent is not a folder")
        reload(server, model)
        np.testing.assert_array_equal(outputs(server), expected)
