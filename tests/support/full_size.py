"""Folders that describe K3 and its drafts at their real widths, and hold no weights."""

import json
import shutil
from pathlib import Path

from vllm_ascend_k3.checkpoint.formats import DESCRIPTION
from vllm_ascend_k3.checkpoint.output_formats import describe
from vllm_ascend_k3.fixtures.multimodal import write_multimodal_checkpoint
from vllm_ascend_k3.recipes import loading, placement
from vllm_ascend_k3.recipes.sizes import sizes_of

SHIPPED = [(name, point) for name in loading.shipped() for point in loading.read(name).points or [None]]
DEPLOYMENTS = sorted(map(str, Path(__file__).parents[1].glob("e2e/deployments/*.yaml")))


def label(value):
    return Path(value).stem if value else "only"


def on_this_machine(name, point, folder, *overrides):
    """The recipe with its checkpoints' descriptions in `folder`, and loopback for every node."""
    preset = loading.read(name)
    recipe = preset.at(point, overrides)
    sizes, model = sizes_of(recipe), write_multimodal_checkpoint(folder / "model")
    (model / "model.safetensors").unlink()
    # The stand-in's tokenizer has other special tokens. Each layer's first expert names the scheme of all.
    tokens = {k: v for k, v in json.loads((model / "config.json").read_text()).items() if "placeholder" in k}
    config, description = describe(sizes.config | tokens, sizes.weights, recipe.model.format, False)
    (model / "config.json").write_text(json.dumps(config))
    if description:
        plain = dict.fromkeys(sizes.weights, "FLOAT")
        (model / DESCRIPTION).write_text(json.dumps(plain | description))

    nodes = [f"127.0.0.{1 + node}" for node in range(placement.node_count(recipe))]
    here = {"model": {"path": str(model)}, "cluster": {"addresses": nodes, "interface": "lo"}}
    if sizes.dspark:
        draft = Path(
            shutil.copytree(model, folder / "draft", ignore=shutil.ignore_patterns(DESCRIPTION, "prep*"))
        )
        (draft / "config.json").write_text(json.dumps(sizes.dspark))
        here["draft"] = {"path": str(draft)}
    return preset.at(point, [*overrides, here])
