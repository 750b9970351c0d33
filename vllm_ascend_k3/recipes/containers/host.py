"""The devices and files that a server's container takes from its node, as vllm-ascend's manual lists them."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from vllm_ascend_k3.recipes.schema import Recipe, RecipeError

# A limit, of which only the part in use takes memory. Docker's 64 MiB is less than one of vLLM's queues.
SHARED_MEMORY_GIB = 16
# What the Ascend device plugin of MindCluster offers to Kubernetes.
NPU_RESOURCES = {"a3": "huawei.com/Ascend910", "a5": "huawei.com/npu"}


class Mount(NamedTuple):
    """It has the same path inside, so that the commands stay as they are."""

    path: str
    kind: Literal["File", "Directory", "DirectoryOrCreate", ""]  # The types of Kubernetes' hostPath.

    @property
    def is_cache(self) -> bool:
        """Nothing else is writable, or made where it is missing."""
        return self.kind == "DirectoryOrCreate"


_DEVICES = {"a3": ["devmm_svm"], "a5": ["ummu", "uburma"]}
_EVERYWHERE = [
    Mount("/usr/local/Ascend/driver", "Directory"),
    Mount("/usr/local/dcmi", "Directory"),
    Mount("/usr/local/bin/npu-smi", "File"),
    Mount("/etc/ascend_install.info", "File"),
    Mount("/root/.cache", "DirectoryOrCreate"),
]
# Mooncake's transport finds the NPUs' own network in these.
_FOR_MOONCAKE = {
    "a3": [Mount("/etc/hccn.conf", "File")],
    "a5": [
        Mount("/etc/hccn.conf", "File"),
        Mount("/etc/hccl_rootinfo.json", "File"),
        Mount("/etc/hixlep", "Directory"),
        Mount("/lib/route.conf", "File"),
        Mount("/usr/bin/urma_admin", "File"),
    ],
}


def devices(recipe: Recipe) -> list[str]:
    """All of the node's NPUs, so that ASCEND_RT_VISIBLE_DEVICES counts them as it does outside."""
    npus = [f"davinci{npu}" for npu in range(recipe.npus_per_node)]
    return [f"/dev/{name}" for name in (*npus, "davinci_manager", "hisi_hdc", *_DEVICES[recipe.chip])]


def mounts(recipe: Recipe, others: Sequence[str]) -> list[Mount]:
    wanted = [*_EVERYWHERE, *(_FOR_MOONCAKE[recipe.chip] if recipe.uses_mooncake else ())]
    wanted.append(Mount(_absolute("model.path", recipe.model.path), "Directory"))
    if recipe.draft and recipe.draft.path:
        wanted.append(Mount(_absolute("draft.path", recipe.draft.path), "Directory"))
    wanted += [Mount(_absolute("--mount", path), "") for path in others]
    by_path: dict[str, Mount] = {}
    for mount in wanted:
        by_path.setdefault(mount.path, mount)
    return list(by_path.values())


def _absolute(field: str, text: str) -> str:
    root, *parts = PurePosixPath(text).parts or [""]
    if not (root.startswith("/") and parts and ".." not in parts and min(text) >= " "):
        raise RecipeError(field, f"a container mounts an absolute path below /, without '..'; got {text!r}")
    return "/" + "/".join(parts)
