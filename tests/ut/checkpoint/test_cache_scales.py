"""A checkpoint with scales for an int8 cache is a W4A8 checkpoint until a server asks for that cache."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.cache_scales import add_cache_scales
from vllm_ascend_k3.checkpoint.folder import Checkpoint
from vllm_ascend_k3.checkpoint.manifest import checked_against
from vllm_ascend_k3.cli import main

SHARD, SCALE = "quant_model_weights.safetensors", "model.layers.1.self_attn.fa_k.scale"


@pytest.fixture
def folder(stored, tmp_path):
    return add_cache_scales(shutil.copytree(stored("w4a8"), tmp_path / "w4a8c8"))


def test_it_has_the_sizes_of_w4a8(command, stored, folder, capsys):
    def reports(path):
        status, printed, _ = command("inspect", path, "--json")
        settings = [f"model.path={path}", "roles.both.tp=1", "options.max_model_len=1024"]
        arguments = ["a3-1node", "--json", *(f"--set={setting}" for setting in settings)]
        assert status == main(["recipe", "fit", *arguments]) == 0
        fitted = json.loads(capsys.readouterr().out)["roles"]
        assert main(["recipe", "render", *arguments]) == 0
        assert str(path) in capsys.readouterr().out
        return json.loads(printed), fitted

    (plain, plain_fit), (scaled, scaled_fit) = reports(stored("w4a8")), reports(folder)
    assert (scaled["cache_scales"], scaled["tensors"]) == (True, plain["tensors"] + 4)
    assert (scaled["bytes_per_rank"], scaled_fit) == (plain["bytes_per_rank"], plain_fit)


def test_a_model_with_a_float_cache_is_given_only_the_weights(stored, folder):
    passed = checked_against(Checkpoint(folder).manifest, load_file(folder / SHARD).items())
    assert dict(passed).keys() == load_file(stored("w4a8") / SHARD).keys()


@pytest.mark.parametrize(("scale", "fault"), [(None, "is missing"), (torch.ones(4, 1), "has shape [4, 1]")])
def test_a_damaged_scale_is_a_fault(command, folder, scale, fault):
    tensors = {name: t.clone() for name, t in load_file(folder / SHARD).items() if name != SCALE}
    save_file(tensors if scale is None else tensors | {SCALE: scale}, folder / SHARD)
    status, report, _ = command("inspect", folder)
    assert status == 1 and f"{SCALE} {fault}" in report


def test_shrink_keeps_the_scales_and_quantize_drops_them(command, folder, tmp_path):
    assert command("shrink", folder, tmp_path / "small", "--layers=2")[0] == 0
    assert torch.equal(load_file(tmp_path / "small" / SHARD)[SCALE], load_file(folder / SHARD)[SCALE])
    assert command("quantize", folder, tmp_path / "w8a8", "--format=w8a8")[0] == 0
    assert SCALE not in load_file(tmp_path / "w8a8" / SHARD)
