"""Rewrites the parts of the docs that come from the code.

These are the `text` blocks that start with a `recipe` command, the table of environment variables, and the
outputs in the tutorial on kernels.
"""

import io
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

from docs import twin_calls
from vllm_ascend_k3 import envs
from vllm_ascend_k3.cli import main

PAGES = sorted(Path(__file__).with_name("source").rglob("*.md"))
BLOCK = re.compile(
    r"^(```text\n\$ vllm-ascend-k3 (recipe (?:list|render|fit).*)\n)(?s:.*?)^```$", re.MULTILINE
)
VARIABLES = re.compile(
    r"^(<!-- generated from vllm_ascend_k3/envs.py.*\n)(?s:.*?)^(?=<!-- end -->)", re.MULTILINE
)
KERNEL_TUTORIAL = Path(__file__).with_name("source") / "tutorials" / "your-kernel.md"
STEP = re.compile(r"^```(cpp|python|diff|text)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
CALLS = re.compile(r"^(<!-- generated from csrc/twin/include.*\n)(?s:.*?)^(?=<!-- end -->)", re.MULTILINE)


def regenerated(page: str) -> str:
    page = CALLS.sub(lambda table: table[1] + twin_calls.table(), page)
    page = BLOCK.sub(lambda block: f"{block[1]}{_output(block[2])}```", page)
    return VARIABLES.sub(lambda table: table[1] + _variables(), page)


def _output(command: str) -> str:
    with redirect_stdout(io.StringIO()) as output:
        if main(shlex.split(command)):
            raise RuntimeError(f"`{command}` failed")
    return output.getvalue()


def _variables() -> str:
    rows = (f"| `{name}` | {x.default} | {x.description} |\n" for name, x in envs.VARIABLES.items())
    return "| Variable | Default | Meaning |\n|---|---|---|\n" + "".join(rows)


def follow(tutorial: str, folder: Path) -> Iterator[re.Match[str]]:
    """Writes and edits the files as a reader would, and stops at each `text` block, which has a command."""
    for step in STEP.finditer(tutorial):
        kind, lines = step[1], step[2].splitlines(keepends=True)
        if kind == "text":
            yield step
        elif kind == "diff":
            path = folder / lines[0].split()[1]
            old, new = ("".join(line[1:] for line in lines[1:] if line[0] != sign) for sign in "+-")
            if path.read_text().count(old) != 1:
                raise ValueError(f"{path.name} does not have these lines once:\n{old}")
            path.write_text(path.read_text().replace(old, new))
        else:
            (folder / lines[0].split()[1].rstrip(":")).write_text(step[2])


def replayed(tutorial: str) -> str:
    """The tutorial, with what its commands print now."""
    page, end = "", 0
    with tempfile.TemporaryDirectory() as folder:
        for step in follow(tutorial, Path(folder)):
            prompt = step[2].partition("\n")[0]
            command = [sys.executable, "-m", "vllm_ascend_k3", *shlex.split(prompt)[2:]]
            run = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            # The status cannot tell, since the first command is meant to find a fault.
            if b"Traceback" in run.stdout or not re.search(rb" (passed|FAILED)$", run.stdout, re.MULTILINE):
                raise RuntimeError(f"`{prompt}` failed:\n{run.stdout.decode()}")
            page += f"{tutorial[end : step.start(2)]}{prompt}\n{run.stdout.decode().rstrip()}\n"
            end = step.end(2)
    return page + tutorial[end:]


if __name__ == "__main__":
    for path in PAGES:
        if (new := regenerated(old := path.read_text())) != old:
            path.write_text(new)
    KERNEL_TUTORIAL.write_text(replayed(KERNEL_TUTORIAL.read_text()))
