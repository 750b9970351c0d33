"""A damaged folder gets one message with its file and its tensor, from each command and from the server."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.formats import quantized
from vllm_ascend_k3.checkpoint import writer

INDEX, DESCRIPTION = "quant_model_weights.safetensors.index.json", "quant_model_description.json"
MATRIX = "model.layers.2.block_sparse_moe.experts.4.w3"
SCALE = f"{MATRIX}.weight_scale"


@pytest.fixture(scope="module")
def sharded(stored, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "SHARD_BYTES", 300_000)
        return quantized(stored(), tmp_path_factory.mktemp("sharded"), "w4a8", rotate=True)


@pytest.fixture
def folder(sharded, tmp_path):
    return shutil.copytree(sharded, tmp_path / "damaged")


def edit_json(path, edit):
    edit(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))


def shard_of(folder, tensor):
    return folder / json.loads((folder / INDEX).read_text())["weight_map"][tensor]


def edit_shard(folder, edit):
    path = shard_of(folder, SCALE)
    edit(tensors := {name: tensor.clone() for name, tensor in load_file(path).items()})
    save_file(tensors, path)
    return path.name


def truncated(folder):
    path = shard_of(folder, SCALE)
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    path.write_bytes(data[: 8 + length + json.loads(data[8 : 8 + length])[SCALE]["data_offsets"][1] - 1])
    return path.name, SCALE, "truncated"


def cut_in_the_header(folder):
    (path := shard_of(folder, SCALE)).write_bytes(path.read_bytes()[:100])
    return path.name, "truncated"


def lfs_pointer(folder):
    (path := shard_of(folder, SCALE)).write_text("version 1\noid sha256:0\nsize 1\n")
    return path.name, "LFS"


def absent_shard(folder):
    (path := shard_of(folder, "lm_head.weight")).unlink()
    return path.name, "lm_head.weight", "missing"


def missing_scale(folder):
    return edit_shard(folder, lambda tensors: tensors.pop(SCALE)), SCALE, "missing"


def misshapen_scale(folder):
    return edit_shard(folder, lambda tensors: tensors.update({SCALE: torch.ones(64, 5)})), SCALE, "[64, 5]"


def extra_tensor(folder):
    return edit_shard(
        folder, lambda tensors: tensors.update({f"{MATRIX}.bias": torch.ones(1)})
    ), f"{MATRIX}.bias"


def tensor_in_two_shards(folder):
    name = edit_shard(folder, lambda tensors: tensors.update({"model.norm.weight": torch.ones(96)}))
    return name, "model.norm.weight", "also in"


def leftover_file(folder):
    save_file({"model.norm.weight": torch.ones(96)}, folder / "unlisted.safetensors")
    return "unlisted.safetensors", "model.norm.weight", "also in"


def unknown_scheme(folder):
    edit_json(folder / DESCRIPTION, lambda description: description.update({f"{MATRIX}.weight": "W3A3"}))
    return DESCRIPTION, f"{MATRIX}.weight", "W3A3"


def index_that_climbs_out(folder):
    shutil.copy(shard_of(folder, SCALE), folder.parent / "other.safetensors")
    edit_json(folder / INDEX, lambda index: index["weight_map"].update({SCALE: "../other.safetensors"}))
    return INDEX, SCALE, "outside"


def index_with_an_absolute_path(folder):
    elsewhere = str(folder.parent / "other.safetensors")
    edit_json(folder / INDEX, lambda index: index["weight_map"].update({SCALE: elsewhere}))
    return INDEX, SCALE, "outside"


def absent_rotation(folder):
    shutil.rmtree(folder / "optional")
    return "quarot.safetensors", "global_rotation"


def manifest_of_a_later_release(folder):
    edit_json(folder / "k3_manifest.json", lambda record: record.update(version=2))
    return "k3_manifest.json", "version 2"


DAMAGES = [
    truncated, cut_in_the_header, lfs_pointer, absent_shard, missing_scale, misshapen_scale, extra_tensor,
    tensor_in_two_shards, unknown_scheme, index_that_climbs_out, index_with_an_absolute_path, absent_rotation,
    leftover_file, manifest_of_a_later_release,
]  # fmt: skip


@pytest.mark.parametrize("damage", DAMAGES)
def test_each_command_names_the_fault_and_writes_nothing(command, folder, damage):
    words, out = damage(folder), folder.with_name("out")
    for arguments in (
        ["inspect", folder],
        ["shrink", folder, out],
        ["quantize", folder, out, "--format=bf16"],
    ):
        status, _, message = command(*arguments)
        assert status == 1
        assert len(message.strip().splitlines()) == 1
        assert all(word in message for word in words), message
        assert "more;" not in message
    assert not out.exists()


@pytest.mark.parametrize("damage", [truncated, missing_scale, unknown_scheme, index_that_climbs_out])
def test_the_server_refuses_before_it_builds_a_model(host_platform, folder, damage):
    from vllm.engine.arg_utils import EngineArgs

    words = damage(folder)
    with pytest.raises(ValueError) as error:
        EngineArgs(str(folder)).create_engine_config()
    assert all(word in str(error.value) for word in words)


def test_inspect_lists_every_fault(command, folder):
    def three_faults(tensors):
        del tensors[SCALE]
        tensors["stray"], tensors[f"{MATRIX}.weight_offset"] = torch.ones(1), torch.ones(2)

    edit_shard(folder, three_faults)
    status, report, _ = command("inspect", folder)
    faults = report.partition("Faults")[2].splitlines()
    assert (status, faults[0].strip(), len(faults)) == (1, "3", 4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(
    "name", ["config.json", DESCRIPTION, "tokenizer_config.json", "generation_config.json"]
)
def test_json_that_vllm_cannot_decode_is_a_fault(command, folder, name, encoding):
    text = path.read_text() if (path := folder / name).exists() else "{}"
    path.write_text(text, newline="\r\n")
    assert command("inspect", folder)[0] == 0
    path.write_text(text, encoding)
    status, _, message = command("inspect", folder)
    assert status == 1 and f"{name} is not JSON" in message and "UTF-8 without a byte order mark" in message


@pytest.mark.parametrize(
    ("entries", "complaint"),
    [
        ({"group_size": 64}, "group_size"),
        ({"kv_cache_type": "C8"}, "kv_cache_type 'C8'"),
        ({"fa_quant_type": "FAQuant"}, "fa_quant_type 'FAQuant'"),
        (
            {
                f"{MATRIX}.{x}": "W8A8_DYNAMIC"
                for x in ("weight", "weight_scale", "weight_offset", "scale_bias")
            },
            "first expert",
        ),
    ],
)
def test_inspect_refuses_a_description_that_cannot_be_served(command, folder, entries, complaint):
    edit_json(folder / DESCRIPTION, lambda description: description.update(entries))
    status, report, message = command("inspect", folder)
    assert status == 1 and complaint in report + message


def test_an_empty_folder_is_filled_and_not_replaced(command, folder, tmp_path):
    (out := tmp_path / "out").mkdir(mode=0o700)
    before = out.stat()
    assert command("shrink", folder, out, "--layers=2")[0] == command("inspect", out)[0] == 0
    assert (out.stat().st_ino, out.stat().st_mode) == (before.st_ino, before.st_mode)
    assert not list(out.glob(".*"))


def test_a_scale_that_is_not_finite_is_refused(command, stored, tmp_path):
    folder = shutil.copytree(stored("w4a8"), tmp_path / "damaged")
    (shard,) = folder.glob("*.safetensors")
    tensors = load_file(shard)
    save_file(tensors | {SCALE: torch.nan * tensors[SCALE]}, shard)
    status, _, message = command("quantize", folder, tmp_path / "out", "--format=bf16")
    assert status == 1 and MATRIX in message and not (tmp_path / "out").exists()


@pytest.mark.parametrize("value", [None, "96", -1, 1.5])
def test_a_config_without_a_usable_size_is_refused(command, folder, value):
    edit_json(folder / "config.json", lambda config: config.update(num_experts=value))
    status, _, message = command("inspect", folder)
    assert status == 1
    assert "config.json: num_experts" in message
