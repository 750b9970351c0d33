"""Rewrites the parts of the docs that come from the code.

These are the `text` blocks that start with a `recipe` command, and the table of environment variables.
"""

import io
import re
import shlex
from contextlib import redirect_stdout
from pathlib import Path

from vllm_ascend_k3 import envs
from vllm_ascend_k3.cli import main

PAGES = sorted(Path(__file__).with_name("source").rglob("*.md"))
BLOCK = re.compile(
    r"^(```text\n\$ vllm-ascend-k3 (recipe (?:list|render|fit).*)\n)(?s:.*?)^```$", re.MULTILINE
)
VARIABLES = re.compile(
    r"^(<!-- generated from vllm_ascend_k3/envs.py.*\n)(?s:.*?)^(?=<!-- end -->)", re.MULTILINE
)


def regenerated(page: str) -> str:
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


if __name__ == "__main__":
    for path in PAGES:
        if (new := regenerated(old := path.read_text())) != old:
            path.write_text(new)
