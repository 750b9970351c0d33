import re
import subprocess
import sys
from pathlib import Path

from docs import generate
from vllm_ascend_k3.cli import main
from vllm_ascend_k3.recipes import loading

SOURCE = Path(generate.__file__).with_name("source")


def test_sphinx_builds_them_without_a_warning(tmp_path):
    command = [sys.executable, "-m", "sphinx", "--fail-on-warning", "--quiet", SOURCE, tmp_path]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert len(list(tmp_path.rglob("*.html"))) >= len(generate.PAGES)


def test_their_commands_are_the_presets():
    pages = {path.name: text for path in generate.PAGES if generate.BLOCK.search(text := path.read_text())}
    assert pages and pages == {name: generate.regenerated(text) for name, text in pages.items()}, (
        "run `make docs`"
    )


def test_each_preset_has_a_tutorial():
    words = set(re.findall(r"[\w-]+", " ".join(path.read_text() for path in SOURCE.glob("tutorials/*.md"))))
    assert words >= set(loading.shipped())


def test_their_example_presets_render(tmp_path):
    pages = "".join(path.read_text() for path in generate.PAGES)
    examples = re.findall(r"```yaml\n(version: .*?)```", pages, re.DOTALL)
    assert examples
    for example in examples:
        (path := tmp_path / "example.yaml").write_text(example)
        for point in loading.read(str(path)).points or [None]:
            assert main(["recipe", "render", str(path), *([f"--point={point}"] if point else [])]) == 0
