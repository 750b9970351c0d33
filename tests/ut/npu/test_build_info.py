import json
import os
import subprocess
import sys

import pytest

from vllm_ascend_k3 import build_info, npu_package


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(npu_package, "FOLDER", tmp_path / "_npu")
    npu_package.FOLDER.mkdir()
    return npu_package.FOLDER


def test_it_loads_no_torch():
    script = "import sys, vllm_ascend_k3.build_info; exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_without_a_package(folder):
    folder.rmdir()
    assert build_info.build_id() == "none"
    assert build_info.failures("a3") == {}


def test_failures_are_by_chip(folder):
    record = {"version": 1, "failures": {"a3": {"chunk_kda_fwd": "error: no"}}}
    (folder / "build.json").write_text(json.dumps(record))
    assert build_info.failures("a3") == {"chunk_kda_fwd": "error: no"}
    assert build_info.failures("a5") == {}
    with pytest.raises(ValueError, match="got 'a2'"):
        build_info.failures("a2")


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1}', '{"version": 2, "failures": {}}'])
def test_a_damaged_or_newer_record_is_named(folder, text):
    (folder / "build.json").write_text(text)
    with pytest.raises(ValueError, match=r"build\.json cannot be read"):
        build_info.failures("a3")


def test_the_id_follows_each_file(folder):
    ids = []
    for name, text, time in [
        ("_launcher.abi3.so", "a", 1),
        ("_launcher.abi3.so", "b", 2),
        ("vendors/kernel.o", "a", 1),
        ("vendors/kernel.o", "ab", 1),
        ("build.json", "1", 1),
        ("build.json", "2", 1),
    ]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
        os.utime(folder / name, (time, time))
        ids.append(build_info.build_id())
    assert len(set(ids)) == len(ids)
    assert build_info.build_id() == ids[-1]


def test_the_commit_is_that_of_the_wheel_or_of_its_own_checkout(tmp_path, monkeypatch):
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    subprocess.run([*git, "commit", "--quiet", "--allow-empty", "--message", "Start"], check=True)
    monkeypatch.setattr(build_info, "PACKAGE", tmp_path / "vllm_ascend_k3")
    assert build_info.commit() == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()

    monkeypatch.setattr(build_info, "PACKAGE", tmp_path / "site-packages" / "vllm_ascend_k3")
    build_info.PACKAGE.mkdir(parents=True)
    assert build_info.commit() is None
    (build_info.PACKAGE / "_commit.txt").write_text("abc\n")
    assert build_info.commit() == "abc"
