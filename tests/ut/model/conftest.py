import functools
import struct
from pathlib import Path

import pytest
import torch

from vllm_ascend_k3 import twin
from vllm_ascend_k3.bench.model import modelled


@pytest.fixture(scope="session")
def model():
    """Models a kernel of microbenchmarks.cpp, in a dry run that touches none of its memory."""
    size = 320 << 20
    x, y = torch.empty(size, dtype=torch.uint8), torch.empty(size, dtype=torch.uint8)

    @functools.cache
    def kernels(soc):
        return twin.Kernels(Path(__file__).with_name("microbenchmarks.cpp"), soc=soc, checks=False)

    def launch(name, *parameters, soc="a3", blocks=1, **options):
        tiling = struct.pack(f"{len(parameters)}I", *parameters)
        with modelled(**options) as timing:
            kernels(soc).launch(name, {"x": x}, {"y": y}, blocks=blocks, workspace=size, tiling=tiling)
        (only,) = timing.launches
        return only

    return launch
