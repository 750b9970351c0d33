"""The operator package that build_aclnn.sh installs, and how CANN comes to know of it. Loads no torch.

CANN loads all packages on its search path together, so one bad file can break the others' operators too. Ours
is there only for a script that imports it, and for a K3 worker whose start-up trial has run it.
"""

import os
import re
import sys
from pathlib import Path

from vllm_ascend_k3 import envs

PATH_VARIABLE = "ASCEND_CUSTOM_OPP_PATH"
FOLDER = Path(__file__).parent / "_npu"
VENDOR_FOLDER = FOLDER / "vendors" / "vllm_ascend_k3"
LIBRARY = VENDOR_FOLDER / "op_api" / "lib" / "libcust_opapi.so"


def add_to_path() -> None:
    """Adds the package to CANN's search path, unless CANN may have read that already, which it does once."""
    if VENDOR_FOLDER.is_dir() and not _has_cann_started() and not is_on_path():
        os.environ[PATH_VARIABLE] = os.pathsep.join([*_search_path(), str(VENDOR_FOLDER)])


def add_to_path_unless_off() -> None:
    if envs.get(envs.LAYERS).strip() not in ("none", "stock"):
        add_to_path()


def remove_from_path() -> None:
    if is_on_path() and not _has_cann_started():
        if others := [entry for entry in _search_path() if not _is_ours(entry)]:
            os.environ[PATH_VARIABLE] = os.pathsep.join(others)
        else:
            del os.environ[PATH_VARIABLE]


def remove_from_path_unless_used() -> None:
    """For vLLM, which imports the plugin whatever the model. A script may also call the operators itself."""
    if "vllm_ascend_k3.ops" not in sys.modules:
        remove_from_path()


def is_on_path() -> bool:
    return any(map(_is_ours, _search_path()))


def cann_version() -> str | None:
    """Of the toolkit that the environment names."""
    return _version_in(Path(os.environ.get("ASCEND_HOME_PATH", "/usr/local/Ascend/cann"), "compiler"))


def driver_version() -> str | None:
    return _version_in(Path("/usr/local/Ascend/driver"))


def _version_in(folder: Path) -> str | None:
    try:
        text = (folder / "version.info").read_text(errors="replace")
    except OSError:
        return None
    match = re.search(r"^Version=(\S+)", text, re.MULTILINE)
    return match[1] if match else None


def _has_cann_started() -> bool:
    torch_npu: object = sys.modules.get("torch_npu")
    # The attribute is missing while torch_npu is still being imported.
    return hasattr(torch_npu, "npu") and torch_npu.npu.is_initialized()


def _is_ours(entry: str) -> bool:
    return Path(entry).resolve() == VENDOR_FOLDER.resolve()


def _search_path() -> list[str]:
    return [entry for entry in os.environ.get(PATH_VARIABLE, "").split(os.pathsep) if entry]
