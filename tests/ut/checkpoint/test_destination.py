"""No spelling of a path overwrites a file, and a killed command can be run again."""

import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pytest

from vllm_ascend_k3.checkpoint.destination import staged
from vllm_ascend_k3.checkpoint.errors import CheckpointError
from vllm_ascend_k3.checkpoint.headers import Stored
from vllm_ascend_k3.fixtures import MODEL
from vllm_ascend_k3.fixtures.drafts import with_mtp
from vllm_ascend_k3.fixtures.multimodal import write_multimodal_checkpoint


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("action", [["shrink"], ["quantize", "--format=bf16"]])
@pytest.mark.parametrize(
    "spelling",
    ["missing/../{}", "missing/more/../../{}/.", "link-to-{}", "missing/../link-to-{}/", "deep/../{}"],
)
@pytest.mark.parametrize("victim", ["precious", "source", "file"])
def test_no_spelling_overwrites(command, stored, tmp_path, monkeypatch, action, spelling, victim):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(stored(), "source")
    Path("precious").mkdir()
    Path("precious/config.json").write_text("mine")
    Path("file").write_text("mine")
    Path(f"link-to-{victim}").symlink_to(victim)
    Path("deep").symlink_to("precious")
    before = contents(tmp_path)
    status, _, message = command(action[0], "source", spelling.format(victim), *action[1:])
    assert status == 1 and "never overwritten" in message
    assert contents(tmp_path) == before


@pytest.mark.parametrize("exists", [False, True])
def test_files_that_appear_meanwhile_are_kept_and_a_second_writer_is_refused(tmp_path, exists):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    with pytest.raises(CheckpointError, match="never overwritten"), staged(out) as folder:
        (folder / "config.json").write_text("ours")
        with pytest.raises(CheckpointError, match="another command is writing"), staged(out):
            pass
        out.mkdir(exist_ok=True)
        (out / "config.json").write_text("mine")
    assert contents(tmp_path) == {out: False, out / "config.json": b"mine"}


def killed(command, owner, method, calls, *arguments):
    def run():
        real, seen = getattr(owner, method), []

        def dying(*args):
            seen.append(args)
            if len(seen) > calls:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*args)

        setattr(owner, method, dying)
        command(*arguments)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.parametrize(
    ("exists", "where"),
    [(False, (Stored, "chunks", 20)), (True, (Stored, "chunks", 20)), (True, (Path, "rename", 5))],
)
def test_a_retry_after_a_kill_works_and_leaves_nothing_else(command, stored, tmp_path, exists, where):
    source, out = stored("w4a8", rotate=True), tmp_path / "out"
    if exists:
        out.mkdir()
    killed(command, *where, "shrink", source, out)
    assert not (out / "config.json").exists()
    assert command("shrink", source, out)[0] == command("inspect", out, "--checksums")[0] == 0
    assert not list(tmp_path.rglob(".*"))


def test_a_retry_keeps_a_file_that_was_changed_after_the_kill(command, stored, tmp_path):
    killed(command, Path, "rename", 1, "shrink", stored(), tmp_path)
    [moved] = (path for path in tmp_path.iterdir() if path.is_file())
    moved.write_text("mine")
    assert command("shrink", stored(), tmp_path)[0] == 1 and moved.read_text() == "mine"


@pytest.mark.parametrize("write", [lambda folder: with_mtp(MODEL, folder), write_multimodal_checkpoint])
@pytest.mark.parametrize("spelling", [".", "missing/.."])
def test_a_fixture_replaces_no_file(write, spelling, tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError):
        write(tmp_path / spelling)
    assert contents(tmp_path) == before


def test_the_mtp_fixture_can_be_written_twice(tmp_path):
    assert contents(with_mtp(MODEL, tmp_path)) == contents(with_mtp(MODEL, tmp_path))
