import subprocess
import sys
from pathlib import Path

import pytest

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
