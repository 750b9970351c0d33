"""Every Python block of the README and the manual, as it is printed."""

import os
import re
import textwrap
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from docs.generate import KERNEL_TUTORIAL
from tests.support.ops.kda_case import Case, assert_close
from tests.support.serving import user_environment

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
# The examples name files by their place in a checkout.
CHECKOUT = ("benchmarks", "csrc", "tests", "vllm_ascend_k3")


def pages():
    for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/source/**/*.md"))]:
        code = "".join(block[2] for block in BLOCK.finditer(path.read_text()))
        if code and path != KERNEL_TUTORIAL:  # test_docs_kernel_tutorial.py follows that one.
            marks = [pytest.mark.long] * ("deployed(" in code)  # It starts several servers.
            marks += [pytest.mark.slow] * ("import twin" in code)  # It compiles kernels.
            yield pytest.param(path, id=path.relative_to(ROOT).as_posix(), marks=marks)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a page's blocks in order, as one script in a stand-in for the checkout, and returns its names."""
    for name in CHECKOUT:
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)

    def run(page):
        text, names = page.read_text(), {"__name__": "__main__"}
        for block in BLOCK.finditer(text):
            # With the page's own line numbers, for tracebacks.
            code = "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
            exec(compile(code, page, "exec"), names)
        return names

    return run


@pytest.mark.parametrize("page", list(pages()))
def test_a_page_runs(run, page):
    with patch.dict(os.environ, user_environment(), clear=True):
        run(page)


@pytest.mark.parametrize("backend", ["ascendc", "torch"])
def test_prefill_then_decode_matches_the_definition(run, backend, monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_K3_BACKEND", backend)
    names = run(ROOT / "docs/source/operators.md")
    case = Case(*names["inputs"], names["A_log"], names["dt_bias"])
    want, want_state = case.definition()

    assert_close(torch.cat([names["first"], names["second"]]), want[:100])
    assert_close(names["decoded"], want[100:])
    assert_close(names["pool"][5], want_state)
    assert_close(names["decoded_again"], want[100:])
    assert_close(names["state"][0], want_state)
