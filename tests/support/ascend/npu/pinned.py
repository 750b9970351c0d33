"""What it takes to run on the torch that vllm-ascend pins, beside packages that were built for another."""

import sys

import torch


def install():
    # They would not load, and K3 needs neither.
    sys.modules.update(dict.fromkeys(("torchaudio", "torchcodec")))
    if torch.version.cuda is None:
        # PyPI's torchvision is built for CUDA. Without its library it imports only if these exist.
        for name in ("nms", "qnms"):
            torch.library.define(
                f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
            )
