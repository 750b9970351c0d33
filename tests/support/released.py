"""The released checkpoint, as far as `released_k3.json` describes it."""

import json
from pathlib import Path

RELEASED_K3 = json.loads(Path(__file__).with_name("released_k3.json").read_text())


def write_config(folder):
    (folder / "config.json").write_text(json.dumps(RELEASED_K3["config"]))
    return folder
