"""What containers need beyond a preset."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_ascend_k3.errors import CommandError

_LABEL = r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?"


@dataclass(frozen=True)
class Settings:
    """Each field is an option of `recipe render`."""

    name: str = "k3"
    image: str | None = None
    mount: Sequence[str] = ()
    npu_resource: str | None = None

    def __post_init__(self) -> None:
        # Kubernetes appends to a name, and allows 63 characters in all.
        _require(
            "--name", self.name, r"[a-z]([a-z0-9-]{0,28}[a-z0-9])?", "up to 30 of a-z, 0-9 and -, as in k3"
        )
        _require("--image", self.image, r"\w[\w./:@\[\]-]{0,500}", "an image's name, as in host/k3:a3")
        _require("--npu-resource", self.npu_resource, rf"{_LABEL}/\w[\w.-]{{0,62}}", "like huawei.com/npu")

    def image_for(self, chip: str) -> str:
        if chip == "host":
            raise CommandError("chip: the image is for NPUs; got host, which only --format shell renders")
        return self.image or f"vllm-ascend-k3:{chip}"


def _require(option: str, value: str | None, pattern: str, rule: str) -> None:
    if value is not None and not re.fullmatch(pattern, value, re.ASCII):
        raise CommandError(f"{option}: it must be {rule}; got {value!r}")
