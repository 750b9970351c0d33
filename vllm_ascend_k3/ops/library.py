"""Registration with torch's dispatcher."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from vllm_ascend_k3 import npu_package

# vLLM may have imported the plugin first, which took the package off CANN's path.
npu_package.announce_unless_off()

_LIBRARY = torch.library.Library("vllm_ascend_k3", "DEF")


def define(schema: str, body: Callable[..., Any]) -> Callable[..., Any]:
    """Defines an operator from `body(run, *arguments)`, which checks, allocates and, if `run`, computes.

    The fake kernel is the same body, so it refuses the same arguments and gives the same shapes.
    """
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, partial(body, True), "CompositeExplicitAutograd")
    torch.library.register_fake(f"vllm_ascend_k3::{name}", partial(body, False), lib=_LIBRARY)
    return getattr(torch.ops.vllm_ascend_k3, name).default
