"""The packaged GQA draft in the speculators format, which has sliding windows and eight draft tokens."""

import json
import shutil
from pathlib import Path

from vllm_ascend_k3.fixtures.drafts import DSPARK_GQA

CONFIG = Path(__file__).with_name("speculators-draft.config.json")
SLIDING, FULL = "sliding_attention", "full_attention"


def speculators_draft(folder, **layer_config):
    """Writes the draft to `folder`, with these changes to its `transformer_layer_config`."""
    config = json.loads(CONFIG.read_text())
    config["transformer_layer_config"] |= layer_config
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copyfile(DSPARK_GQA / "model.safetensors", folder / "model.safetensors")
    return folder
