import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from vllm_ascend_k3 import __version__
from vllm_ascend_k3.cli import main

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "required"),
        (["dance"], "choose from"),
        (["demo", "--max-tokens", "0"], "at least 1"),
        (["demo", "--max-tokens", "many"], "'many'"),
        (["demo", "--prompt", ""], "--prompt: must not be empty"),
        (["compare", "a.json"], "one of the arguments B --save is required"),
        (["compare", "a.json", "b.json", "--save", "c.json"], "not allowed with"),
        (["compare", "a.json", "b.json", "--prefix-tokens", "-1"], "expected 0 to"),
    ],
)
def test_bad_arguments_are_named(capsys, arguments, complaint):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "status", "remedy"), [(["demo"], 1, "[cpu]"), (["compare", "a", "b"], 2, "come with vLLM")]
)
def test_without_vllm_a_command_names_what_it_lacks(arguments, status, remedy):
    script = f"from vllm_ascend_k3.cli import main; raise SystemExit(main({arguments}))"
    # -S leaves site-packages out.
    result = subprocess.run([sys.executable, "-S", "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == status
    assert remedy in result.stderr and "Traceback" not in result.stderr


def test_the_version_is_the_installed_one(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"vllm-ascend-k3 {__version__}\n"
    assert __version__ == version("vllm-ascend-k3")


@pytest.mark.parametrize(("arguments", "status"), [(["--version"], 0), (["recipe", "fit", "absent"], 1)])
def test_the_package_runs_as_a_module(arguments, status):
    command = [sys.executable, "-m", "vllm_ascend_k3", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == status
    assert (result.stdout + result.stderr).strip().startswith("vllm-ascend-k3")
