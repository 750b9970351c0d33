"""Other weights for a running model."""

import shutil

from safetensors.torch import load_file, save_file


def scrambled(model, folder):
    """A valid checkpoint of the same format, in which the halves of every tensor have changed places."""
    shutil.copytree(model, folder)
    for file in folder.glob("*.safetensors"):
        tensors = {name: _other(name, tensor) for name, tensor in load_file(model / file.name).items()}
        save_file(tensors, file, {"format": "pt"})
    return folder


def _other(name, tensor):
    if name.endswith("A_log"):  # Its heads are followed by padding.
        return tensor + 1
    if name.endswith("weight_shape"):
        return tensor
    axis = 0 if len(tensor) > 1 else -1
    return tensor.roll(tensor.shape[axis] // 2, axis)
