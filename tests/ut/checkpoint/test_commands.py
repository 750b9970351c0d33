import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.formats import SHAPE
from tests.support.k3_reference import ReferenceK3
from tests.support.random_k3 import write_checkpoint
from vllm_ascend_k3.checkpoint.formats import RELEASED
from vllm_ascend_k3.checkpoint.headers import Header, Stored, create_file
from vllm_ascend_k3.checkpoint.manifest import tensor_manifest
from vllm_ascend_k3.checkpoint.output_formats import FORMATS
from vllm_ascend_k3.fixtures import MODEL
from vllm_ascend_k3.fixtures.drafts import with_mtp
from vllm_ascend_k3.fixtures.multimodal import write_multimodal_checkpoint

TOKENS = list(range(40, 60))


def tensors_of(folder):
    return {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}


def per_rank(report):
    return int(re.search(r"Per rank.*\(([\d,]+) bytes", report)[1].replace(",", ""))


@pytest.mark.parametrize(("format", "rotate"), [*((name, False) for name in FORMATS), ("w4a8", True)])
def test_shrink_keeps_the_bytes_of_the_first_layers_and_experts(command, stored, tmp_path, format, rotate):
    source, out = stored(format, rotate), tmp_path / "out"
    status, _, progress = command("shrink", source, out, "--layers=2", "--experts=2")
    assert status == 0
    assert "100%" in progress.splitlines()[-1]

    dropped = re.compile(r"layers\.2\.|experts\.[234]\.")
    expected = {name: t for name, t in tensors_of(source).items() if not dropped.search(name)}
    found = tensors_of(out)
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        kept = expected[name][:2] if "block_sparse_moe.gate." in name else expected[name]
        assert torch.equal(tensor.view(torch.uint8), kept.view(torch.uint8))
    assert not any(dropped.search(path.read_text()) for path in out.glob("*.json"))
    assert ReferenceK3(out).logprobs(TOKENS).isfinite().all()

    record = json.loads((out / "k3_manifest.json").read_text())
    files = {str(p.relative_to(out)): p for p in out.rglob("*") if p.is_file() and "manifest" not in p.name}
    assert (record["version"], record["layers"], record["experts"]) == (1, 2, 2)
    assert {name: entry["sha256"] for name, entry in record["files"].items()} == {
        name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files.items()
    }
    assert "tokenizer.json" in files
    assert ("optional/quarot.safetensors" in files) == rotate


@pytest.mark.long
def test_shrink_streams_four_gigabytes_in_less_than_one(tmp_path):
    """The source is a sparse file. Its embedding and its head are kept, and each is larger than the limit."""
    config = json.loads((MODEL / "config.json").read_text()) | {"vocab_size": 2_200_000, "num_experts": 64}
    config |= {"moe_intermediate_size": 49152, "num_shared_experts": 1}
    (source := tmp_path / "source").mkdir()
    (source / "config.json").write_text(json.dumps(config))
    fields = tensor_manifest(config, RELEASED).fields
    places = create_file(
        source / "model.safetensors", {n: Header(f.shape, f.dtypes[0]) for n, f in fields.items()}
    )
    size = max(place.offset + place.header.nbytes for place in places.values())
    os.truncate(source / "model.safetensors", size)
    assert size > 4e9

    # ru_maxrss would count this process's memory, which the child has until it starts Python.
    script = (
        "from vllm_ascend_k3.cli import main; assert main() == 0; print(open('/proc/self/status').read())"
    )
    arguments = ["checkpoint", "shrink", source, tmp_path / "out", "--layers=3", "--experts=4"]
    try:
        run = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        assert (tmp_path / "out" / "model.safetensors").stat().st_size > 2e9
    finally:
        shutil.rmtree(tmp_path)
    assert int(re.search(r"VmHWM:\s*(\d+) kB", run.stdout)[1]) * 1024 < 1e9


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_shrink_that_stops_leaves_nothing(command, stored, tmp_path, monkeypatch, failure):
    source, chunks, seen = stored("w4a16"), Stored.chunks, []

    def failing(tensor):
        seen.append(tensor)
        if len(seen) > 50:
            assert not (tmp_path / "out").exists()
            raise failure
        return chunks(tensor)

    monkeypatch.setattr(Stored, "chunks", failing)
    assert command("shrink", source, tmp_path / "out")[0] != 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("format", "arguments", "complaint"),
    [
        (None, ["shrink", "--layers=4"], "--layers must be from 1 to 3"),
        (None, ["shrink", "--experts=6"], "--experts must be from 1 to 5"),
        (None, ["quantize", "--format=mxfp4", "--quarot"], "QuaRot"),
        ("bf16", ["quantize", "--format=w4a8"], "rotated already"),
    ],
)
def test_what_cannot_be_made_is_refused(command, stored, tmp_path, format, arguments, complaint):
    status, _, message = command(arguments[0], stored(format, bool(format)), tmp_path / "out", *arguments[1:])
    assert status == 1
    assert complaint in message
    assert not list(tmp_path.iterdir())


def test_an_existing_folder_is_left_alone(command, stored, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    status, _, message = command("shrink", stored(), tmp_path)
    assert (status, [path.name for path in tmp_path.iterdir()]) == (1, ["notes.txt"])
    assert "never overwritten" in message


def test_a_width_that_a_format_cannot_pack_is_named(command, tmp_path):
    source = write_checkpoint(tmp_path, mxfp4=False, **SHAPE | {"moe_intermediate_size": 40})
    status, _, message = command("quantize", source, tmp_path / "out", "--format=mxfp4")
    assert status == 1
    assert "experts.0.w2 is [160, 40]" in message


@pytest.mark.parametrize("format", FORMATS)
def test_a_format_turns_back_into_the_values_that_it_defines(command, stored, tmp_path, format):
    assert command("quantize", stored(format), tmp_path / "out", "--format=float32")[0] == 0
    defined, plain = ReferenceK3(stored(format)).w, ReferenceK3(stored()).w
    for name, weight in tensors_of(tmp_path / "out").items():
        weight, close = weight.double().nan_to_num(), 0.07 if format == "fp8" else 1e-6  # FP8 is packed anew.
        assert (weight - defined[name].nan_to_num()).norm() <= close * weight.norm(), name
        assert (weight - plain[name].nan_to_num()).norm() <= 0.15 * weight.norm(), name


def test_a_rotated_model_is_the_same_function_of_other_weights(stored):
    plain, rotated = ReferenceK3(stored()), ReferenceK3(stored("float32", rotate=True))
    torch.testing.assert_close(rotated.logprobs(TOKENS), plain.logprobs(TOKENS), atol=1e-5, rtol=0)
    same = {name.split(".")[-2] for name, weight in plain.w.items() if torch.equal(weight, rotated.w[name])}
    assert same == {
        "self_attn",
        "f_b_proj",
        "q_conv1d",
        "k_conv1d",
        "v_conv1d",
        "o_norm",
        "gate",
    }  # Its bias.


def test_inspect_reports_the_format_and_the_layers(command, stored):
    status, report, _ = command("inspect", stored("w4a8", rotate=True))
    assert status == 0
    for fact in ("ModelSlim with QuaRot", "36 W4A8_DYNAMIC", "3: 2 KDA and 1 MLA", "5 in each of 2 layers"):
        assert fact in report


def test_inspect_prints_the_same_as_json(command, stored):
    arguments = "inspect", stored("w4a8", rotate=True), "--tp=2", "--checksums"
    status, printed, _ = command(*arguments, "--json")
    found, tensors = json.loads(printed), tensors_of(arguments[1])
    assert status == 0
    assert sum(found.pop("bytes_per_rank").values()) == per_rank(command(*arguments)[1])
    assert found.pop("weights")["W4A8_DYNAMIC"] == 36
    assert found == {
        "version": 1,
        "format": "ModelSlim with QuaRot",
        "kda_layers": 2,
        "mla_layers": 1,
        "moe_layers": 2,
        "mtp_layers": 0,
        "experts": 5,
        "vision_tower": False,
        "cache_scales": False,
        "tensors": len(tensors),
        "stored_bytes": sum(tensor.nbytes for tensor in tensors.values()),
        "tp": 2,
        "ep": 1,
        "checksum_mismatches": 0,
        "faults": [],
    }


def test_inspect_prints_json_for_a_folder_that_it_cannot_read(command, tmp_path):
    (tmp_path / "config.json").write_text("[]")
    status, printed, _ = command("inspect", tmp_path, "--json")
    assert (status, json.loads(printed)) == (
        1,
        {"version": 1, "faults": ["config.json holds no JSON object"]},
    )


def test_what_the_first_release_wrote_opens_whole(command, tmp_path):
    """Its `quantize --format w4a8 --quarot` made this folder. Never write it anew."""
    folder = Path(__file__).parents[2] / "support/stored/k3_manifest_v1"
    status, printed, _ = command("inspect", folder, "--checksums", "--json")
    found = json.loads(printed)
    assert (status, found["faults"], found["checksum_mismatches"]) == (0, [], 0)
    assert found["format"] == json.loads((folder / "k3_manifest.json").read_text())["format"]

    assert command("shrink", folder, tmp_path / "copy")[0] == 0
    before, after = tensors_of(folder), tensors_of(tmp_path / "copy")
    assert before.keys() == after.keys()
    assert all(torch.equal(after[name].view(torch.uint8), t.view(torch.uint8)) for name, t in before.items())

    damaged = shutil.copytree(folder, tmp_path / "damaged")
    rotation = damaged / "optional" / "quarot.safetensors"
    rotation.write_bytes(rotation.read_bytes()[:-4] + bytes(4))
    assert "optional/quarot.safetensors does not have" in command("inspect", damaged, "--checksums")[1]


def test_inspect_counts_a_rank_s_bytes(command, stored):
    folder = stored("mxfp4")
    tensors = {name: t.nbytes for name, t in tensors_of(folder).items()}
    tensors |= {name: 2 * 4 for name in tensors if name.endswith("A_log")}  # Less its padding.
    copied = re.compile(r"norm\.|_res_proj|_a_proj|moe\.gate\.|routed_expert_")
    whole = sum(size for name, size in tensors.items() if copied.search(name))
    experts = sum(size for name, size in tensors.items() if ".experts." in name)
    sharded = sum(tensors.values()) - whole - experts
    for arguments, expected in (
        ([], whole + sharded + experts),
        (["--tp=2"], whole + (sharded + experts) // 2),
        (["--tp=2", "--ep=2"], whole + sharded // 2 + experts * 3 // 5),
        (["--ep=4"], whole + sharded + experts * 2 // 5),
    ):
        assert per_rank(command("inspect", folder, *arguments)[1]) == expected
    assert "does not divide" in command("inspect", folder, "--tp=3")[2]


@pytest.mark.parametrize("arguments", [["--format=w4a8", "--quarot"], ["--format=fp8"]])
def test_a_vision_tower_and_an_mtp_layer_survive_both_commands(command, tmp_path, arguments):
    whole = write_multimodal_checkpoint(tmp_path / "whole", with_mtp(MODEL, tmp_path / "mtp"))
    assert command("quantize", whole, tmp_path / "packed", *arguments)[0] == 0
    assert command("shrink", tmp_path / "packed", tmp_path / "small", "--layers=3", "--experts=2")[0] == 0
    status, report, _ = command("inspect", tmp_path / "small")
    assert status == 0
    assert re.search(r"MTP layers +1\nVision tower +yes", report)

    before, after = tensors_of(whole), tensors_of(tmp_path / "small")
    layer = "language_model.model.layers.{}.eh_proj.weight"
    assert torch.equal(after[layer.format(3)], before[layer.format(4)].bfloat16())
    assert all(torch.equal(after[name], t) for name, t in before.items() if not name.startswith("language"))
