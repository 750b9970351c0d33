"""The command as a process: into a closed pipe, in an ASCII locale, and without torch and vLLM."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
TINY_K3 = str(ROOT / "vllm_ascend_k3" / "data" / "tiny-k3-mxfp4")
# Of all that is installed, only the package's own dependencies can be imported.
LIGHT = """
import sys
from importlib.machinery import PathFinder

LIGHT = {"vllm_ascend_k3", "yaml", "pydantic", "pydantic_core"}
LIGHT |= {"annotated_types", "typing_extensions", "typing_inspection"}

class OnlyLight(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        spec = super().find_spec(name, path, target)
        is_installed = spec and "site-packages" in str(spec.origin or spec.submodule_search_locations)
        return None if is_installed and name.partition(".")[0] not in LIGHT else spec

sys.meta_path[sys.meta_path.index(PathFinder)] = OnlyLight
"""
MAIN = "from vllm_ascend_k3.cli import main; raise SystemExit(main())"
PLANNING = [
    ["recipe", "list"],
    ["recipe", "render", "a3-xpyd", "--set=environment.VLLM_ASCEND_K3_DENY=triton"],
    ["recipe", "fit", "a5-4node", "--json"],
    ["checkpoint", "inspect", TINY_K3],
    ["recipe", "render", "a3-xpyd", "--format=kubernetes"],
]


def run(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **variables):
    command = [sys.executable, "-c", LIGHT + MAIN, *arguments]
    return subprocess.run(command, cwd=ROOT, stdout=stdout, stderr=stderr, env=os.environ | variables)


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize(
    ("arguments", "word"),
    list(zip(PLANNING, ["a3-1node", "nginx", "blocks", "KDA", "LeaderWorkerSet"], strict=True)),
)
def test_planning_needs_neither_torch_nor_vllm(arguments, word):
    result = run(*arguments)
    assert (result.returncode, result.stderr) == (0, b"") and word.encode() in result.stdout


def test_other_commands_name_what_they_lack(tmp_path):
    for arguments in (
        ["recipe", "rehearse", "a3-pd"],
        ["checkpoint", "quantize", TINY_K3, tmp_path, "--format=w4a8"],
    ):
        result = run(*arguments)
        assert result.returncode == 1 and b"[cpu]" in result.stderr and b"Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "unbuffered"), [(["--help"], ""), (PLANNING[0], ""), (PLANNING[1], "1"), (PLANNING[3], "1")]
)
def test_a_closed_pipe_ends_a_command_quietly(arguments, unbuffered, closed_pipe):
    result = run(*arguments, stdout=closed_pipe, PYTHONUNBUFFERED=unbuffered)
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, b"")


def test_a_closed_stderr_keeps_the_status(closed_pipe):
    assert run("recipe", "fit", "nothing", stderr=closed_pipe).returncode == 1


def test_a_full_disk_is_named():
    with open("/dev/full", "wb") as full:
        result = run("--help", stdout=full)
    assert result.returncode == 1
    assert result.stderr == b"vllm-ascend-k3: cannot write the output: No space left on device\n"


@pytest.mark.parametrize(
    "locale", [{"LC_ALL": "C", "PYTHONUTF8": "0"}, {"PYTHONIOENCODING": "ascii"}], ids=["locale", "streams"]
)
def test_accented_text_stays_as_it_is_in_an_ascii_locale(locale, tmp_path):
    (tmp_path / "père.yaml").write_text("version: 1\nextends: a3-1node\nsummary: Für 集群", "utf-8")
    (path := tmp_path / "fille é.yaml").write_text("version: 1\nextends: père.yaml", "utf-8")
    script = run("recipe", "render", path, "--set=model.path=/données", **locale).stdout.decode()
    assert "# Für 集群\n" in script and "serve '/données'" in script


def test_an_accented_folder_is_read_in_an_ascii_locale(tmp_path):
    (folder := tmp_path / "modèle").symlink_to(TINY_K3)
    settings = [f"model.path={folder}", "chip=host", "roles.both.tp=1", "options.max_model_len=512"]
    arguments = ["recipe", "fit", "a3-1node", "--json", *(f"--set={x}" for x in settings)]
    result = run(*arguments, LC_ALL="C", PYTHONUTF8="0")
    assert json.loads(result.stdout)["sizes"] == str(folder / "config.json")
