"""Servers share states only if they would compute the same ones."""

import json
import math
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.disaggregation import wait_for
from vllm_ascend_k3.fixtures import MODEL
from vllm_ascend_k3.kv_transfer import fingerprint as digests
from vllm_ascend_k3.kv_transfer.model_id import keep_weights, model_id


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(MODEL, tmp_path / "renamed")


def fingerprint(folder):
    return digests.fingerprint(folder, cache=folder / "config.json" / "cannot be written")


def fingerprints_with_changes(folder, part):
    """One for each tensor, while `part` of its bytes have their lowest bit flipped."""
    with (folder / "model.safetensors").open("r+b", buffering=0) as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_bytes))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            span = part(name, range(*entry["data_offsets"]))
            file.seek(start := 8 + header_bytes + span.start)
            old = file.read(len(span))
            for data in (old.translate(bytes(x ^ 1 for x in range(256))), old):
                file.seek(start)
                file.write(data)
                if data is not old:
                    yield fingerprint(folder)


def test_one_bit_of_any_tensor_of_a_small_checkpoint_counts(copy):
    changed = list(fingerprints_with_changes(copy, lambda _, span: span[-1:]))
    assert len({fingerprint(copy), *changed}) == 1 + len(changed) > 200


def test_training_any_tensor_or_one_row_of_the_embedding_counts_in_a_large_one(copy, monkeypatch):
    monkeypatch.setattr(digests, "WHOLE_CHECKPOINT", 0)
    monkeypatch.setattr(digests, "WHOLE_TENSOR", digests.SAMPLE)
    changed = list(fingerprints_with_changes(copy, lambda name, span: span[:1] if "embed" in name else span))
    assert len({fingerprint(copy), *changed}) == 1 + len(changed) > 200


@pytest.mark.parametrize(
    ("name", "shape", "part"),
    [
        ("self_attn.o_proj.weight", (256, 12288), lambda head: np.s_[:, 128 * head]),
        ("block_sparse_moe.gate.weight", (96, 7168), lambda expert: np.s_[expert]),
        ("block_sparse_moe.experts.w1.weight", (96, 128, 4096), lambda expert: np.s_[expert]),
    ],
    ids=["a head's columns", "an expert's row of the router", "one of stacked experts"],
)
def test_training_one_head_or_one_expert_counts_at_k3_s_widths(tmp_path, monkeypatch, name, shape, part):
    monkeypatch.setattr(digests, "WHOLE_CHECKPOINT", 0)
    (tmp_path / "config.json").write_text("{}")
    save_file({f"model.layers.1.{name}": np.zeros(shape, np.int16)}, path := tmp_path / "model.safetensors")
    tensor = np.memmap(path, np.int16, "r+", path.stat().st_size - 2 * math.prod(shape), shape)
    seen = {fingerprint(tmp_path)}
    for index in range(96):
        tensor[part(index)] = 1
        seen.add(fingerprint(tmp_path))
    assert len(seen) == 97


def test_the_fingerprint_follows_the_content_and_not_the_folder(copy):
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config, indent=1), newline="\r\n")
    seen = {fingerprint(copy), fingerprint(MODEL)}
    assert len(seen) == 1
    (copy / "optional").mkdir()
    files = {"config.json": json.dumps(config | {"rms_norm_eps": 0.1}), "optional/quarot.safetensors": "R"}
    for name, text in (
        files | {"quant_model_description.json": "{}", "preprocessor_config.json": "{}"}
    ).items():
        (copy / name).write_text(text)
        seen.add(fingerprint(copy))
    assert len(seen) == 5


def test_a_large_one_is_read_ahead_and_once_until_a_file_changes(copy, tmp_path, monkeypatch):
    os.truncate(weights := copy / "model.safetensors", 2 * digests.WHOLE_CHECKPOINT)
    digests.start_ahead(copy, cache := tmp_path / "cache")
    wait_for(lambda: any(note.stat().st_size for note in cache.glob("*")), "the digest is there")
    first = fingerprint(copy)
    with monkeypatch.context() as patch:
        patch.delattr(os, "pread")
        assert digests.fingerprint(copy, cache) == first

    # As `cp -p` or rsync leaves a file: other content, with the same size and time.
    before = weights.stat()
    with weights.open("r+b") as file:
        file.seek(MODEL.joinpath(weights.name).stat().st_size // 2)
        file.write(bytes(1 << 20))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digests.fingerprint(copy, cache) == fingerprint(copy) != first


def configured(model=MODEL, settings=(), **options):
    from vllm import EngineArgs

    transfer = {"kv_connector": "K3MooncakeConnector", "kv_role": "kv_producer"}
    transfer["kv_connector_extra_config"] = dict(settings)
    return EngineArgs(
        str(model), max_model_len=64, kv_transfer_config=transfer, **options
    ).create_engine_config()


def id_of(*args, load_format="auto", **options):
    config = configured(*args, **options)
    config.load_config.load_format = load_format  # Afterwards, since the host refuses some of Ascend's.
    return model_id(config, config.model_config, config.load_config)


def test_each_setting_that_changes_a_state_changes_the_id(host_platform):
    changes = [
        {},
        {"load_format": "dummy"},
        {"load_format": "sharded_state"},
        {"dtype": "float32"},
        {"additional_config": {"mxfp8_activations": True}},
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"hf_overrides": lambda config: config.update({"rms_norm_eps": 0.2}) or config},
        {"settings": {"model_id": "mine"}},
        {"settings": {"model_id": "mine"}, "load_format": "dummy"},
    ]
    assert len({id_of(**change) for change in changes}) == len(changes)

    config = configured()
    before, config.model_config.quantization = id_of(), "fp8"
    assert model_id(config, config.model_config, config.load_config) != before


def test_the_folder_the_ranks_and_the_way_of_reading_do_not(host_platform, copy):
    assert id_of(copy, tensor_parallel_size=2, load_format="safetensors", seed=1) == id_of()


def test_a_model_on_the_hub_goes_by_its_commit(host_platform):
    from huggingface_hub import ResolvedRevision

    config, ids = configured(), set()
    config.model_config.model = "someone/k3"
    for commit in ("a" * 40, "b" * 40):
        config.model_config.revision = ResolvedRevision(commit)
        ids.add(model_id(config, config.model_config, config.load_config))
    assert len(ids) == 2


def test_weights_that_are_not_here_need_an_id(host_platform, copy):
    (copy / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"no local folder.*set model_id"):
        id_of(copy)


def test_a_running_server_takes_no_other_weights(host_platform, copy, monkeypatch):
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    reloads = []
    monkeypatch.setattr(GPUModelRunner, "reload_weights", lambda *args: reloads.append(args))
    keep_weights(config := configured(copy))
    GPUModelRunner.reload_weights(None, None, str(copy), True)
    assert len(reloads) == 1
    for others in ({"weights_path": str(MODEL)}, {"weights_iterator": iter(())}, {}):
        if not others:
            (copy / "model.safetensors").write_bytes(b"overwritten")
        with pytest.raises(ValueError, match="need a new server"):
            GPUModelRunner.reload_weights(None, **others)
    assert len(reloads) == 1

    for field, flag in (("weight_transfer_config", "weight-transfer-config"), ("lora_config", "enable-lora")):
        setattr(config, field, SimpleNamespace())
        with pytest.raises(ValueError, match=f"with --{flag}"):
            keep_weights(config)
