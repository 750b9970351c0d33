"""`inspect` on a download that is not whole, and on sizes far above any model's."""

import json
import shutil

import pytest

from tests.support.formats import quantized
from vllm_ascend_k3.fixtures.multimodal import write_multimodal_checkpoint


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    source = write_multimodal_checkpoint(tmp_path_factory.mktemp("source"))
    return quantized(source, tmp_path_factory.mktemp("whole"), "mxfp4")


@pytest.fixture
def folder(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "download")


@pytest.mark.parametrize(
    ("name", "content", "fault"),
    [
        ("tokenizer.json", None, "the tokenizer is missing"),
        ("tokenizer.json", '{"version": "1.', "tokenizer.json is not JSON"),
        ("tokenizer_config.json", None, "tokenizer_config.json is missing"),
        ("tiktoken.model", "version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ("chat_tokenizer.py", None, "chat_tokenizer.py is missing"),
        ("chat_tokenizer.py", "from .encoding_k3 import encode\n", "encoding_k3.py is missing"),
        ("preprocessor_config.json", None, "preprocessor_config.json is missing"),
        ("preprocessor_config.json", "", "preprocessor_config.json is empty"),
    ],
)
def test_a_missing_companion_is_a_fault(command, folder, name, content, fault):
    assert command("inspect", folder)[0] == 0
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    status, report, _ = command("inspect", folder)
    assert status == 1 and fault in report


def test_checksums_find_one_changed_bit(command, folder):
    status, report, _ = command("inspect", folder, "--checksums")
    assert status == 0 and "all match" in report
    data = bytearray((folder / "model.safetensors").read_bytes())
    data[-1000] ^= 1
    (folder / "model.safetensors").write_bytes(data)
    assert command("inspect", folder)[0] == 0
    status, report, _ = command("inspect", folder, "--checksums")
    assert status == 1 and "model.safetensors does not have the SHA-256" in report
    (folder / "k3_manifest.json").unlink()
    assert "has no k3_manifest.json" in command("inspect", folder, "--checksums")[2]


def test_a_shape_of_very_many_axes_is_refused(command, folder):
    entry = {"dtype": "F32", "shape": [2**62] * 300_000, "data_offsets": [0, 0]}
    header = json.dumps({"x": entry}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    status, report, _ = command("inspect", folder)
    assert status == 1 and "x has 300,000 axes, and the limit is 16" in report


def integers(config, path=()):
    for key, value in config.items() if isinstance(config, dict) else enumerate(config):
        if isinstance(value, dict | list):
            yield from integers(value, (*path, key))
        elif type(value) is int:
            yield config, key, (*path, key)


@pytest.mark.parametrize("digits", [400, 5000])
def test_no_huge_number_in_the_config_gives_a_traceback(command, folder, digits):
    config, messages = json.loads((folder / "config.json").read_text()), {}
    for holder, key, path in list(integers(config)):
        holder[key], value = "huge", holder[key]
        (folder / "config.json").write_text(json.dumps(config).replace('"huge"', "9" * digits))
        holder[key] = value
        messages[path] = command("inspect", folder)[2]
    assert ("limit of 2,147,483,647" if digits == 400 else "limit") in messages["text_config", "hidden_size"]
