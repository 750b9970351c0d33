"""What stands between this installation and serving K3. Only the probes, run apart, load torch."""

import importlib
import os
import re
from collections.abc import Callable, Iterator
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from vllm_ascend_k3.isolated import Isolated, IsolatedError
from vllm_ascend_k3.platforms.ascend import support
from vllm_ascend_k3.platforms.host import PLUGIN_NAME

PROBE_SECONDS = 120
_REINSTALL = "source CANN's set_env.sh, then run `pip install -v .` in the checkout again"


class Finding(NamedTuple):
    topic: str
    found: str
    fix: str = ""  # Only a problem has one.


def examine() -> Iterator[Finding]:
    on_ascend = support.installed_version("vllm-ascend") is not None
    yield Finding("platform", "Ascend, through vllm-ascend" if on_ascend else "no vllm-ascend, so no NPU")
    yield from _versions(on_ascend)
    yield _plugin()
    if on_ascend:
        yield _cann()
        yield _layers()
    with Isolated(PROBE_SECONDS) as apart:

        def probe(topic: str, function: Callable[[bool], list[Finding]], fix: str) -> list[Finding]:
            try:
                return apart.call(function, on_ascend)
            except IsolatedError as error:
                return [Finding(topic, str(error), fix)]

        if on_ascend:
            yield from probe(
                "chip", _chip, "check the driver with `npu-smi info`, and source CANN's set_env.sh"
            )
        if find_spec("torch"):
            yield from probe("operators", _operators, "correct what that message names")
        yield from probe("Mooncake", _mooncake, "install libibverbs1, libnuma1 and libcurl4, or their like")


def _versions(on_ascend: bool) -> Iterator[Finding]:
    for package in support.VERSIONS if on_ascend else ["vllm"]:
        wanted = f"{package}=={support.VERSIONS[package]}"
        fix = f"install {wanted}" if on_ascend else "pip install 'vllm-ascend-k3[cpu]'"
        problem = support.version_problem(package)
        yield Finding(package, problem or str(support.installed_version(package)), problem and fix)
    if on_ascend:
        torch, npu = (support.installed_version(name) for name in ("torch", "torch-npu"))
        fits = torch and npu and torch.split(".")[:2] == npu.split(".")[:2]
        fix = "" if fits else "install the torch and torch-npu that vllm-ascend pins"
        yield Finding("torch", f"{torch or 'none'}, with torch-npu {npu or 'none'}", fix)
        # vllm-ascend's K3 imports it even where our operators replace its kernels.
        fix = "" if find_spec("fla_npu") else "install flash-linear-attention-npu, as vllm-ascend's K3 needs"
        yield Finding("fla_npu", "missing" if fix else "installed", fix)


def _plugin() -> Finding:
    if PLUGIN_NAME not in entry_points(group="vllm.general_plugins").names:
        return Finding("plugin", "vLLM cannot see it", "run `pip install .` in the checkout")
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and PLUGIN_NAME not in allowed.split(","):
        return Finding(
            "plugin", "VLLM_PLUGINS leaves it out", f"add {PLUGIN_NAME} to VLLM_PLUGINS, or unset that"
        )
    return Finding("plugin", f"vllm-ascend-k3 {support.installed_version('vllm-ascend-k3')}")


def _cann() -> Finding:
    home = os.environ.get("ASCEND_HOME_PATH")
    if not home:
        return Finding("CANN", "ASCEND_HOME_PATH is not set", "source /usr/local/Ascend/cann/set_env.sh")
    record = Path(home) / "compiler" / "version.info"
    text = record.read_text(errors="replace") if record.is_file() else ""
    version = re.search(r"^Version=(\S+)", text, re.MULTILINE)
    fix = (
        ""
        if version and version[1].startswith("9.")
        else "install CANN 9's toolkit, and source its set_env.sh"
    )
    return Finding("CANN", f"{version[1] if version else 'no toolkit'} in {home}", fix)


def _layers() -> Finding:
    try:
        without = "none: the extension is off" if support.is_off() else "vllm-ascend's"
        return Finding("layers", ", ".join(support.wanted_layers()) or without)
    except ValueError as error:
        return Finding("layers", str(error), f"correct or unset {support.LAYERS_VARIABLE}")


def _chip(on_ascend: bool) -> list[Finding]:
    npu = importlib.import_module("torch_npu").npu
    if not npu.is_available():
        raise RuntimeError("torch_npu finds no NPU")
    found = f"{npu.device_count()} x {npu.get_device_name()}"
    try:
        importlib.import_module("vllm_ascend.device.device_config").check_ascend_device_type()
    except RuntimeError as error:
        return [Finding("chip", f"{found}. {error}", "install the build of vllm-ascend for this chip")]
    if problem := support.chip_problem(support.built_chip()):
        return [Finding("chip", f"{found}: {problem}", f"set {support.OFF_SWITCH}")]
    return [Finding("chip", found)]


def _operators(on_ascend: bool) -> list[Finding]:
    from vllm_ascend_k3.bench.measure import accelerator
    from vllm_ascend_k3.ops import dispatch, policy
    from vllm_ascend_k3.ops.operands import SituNeeds

    device = accelerator() or "cpu"
    ascendc = policy.backend_module("ascendc")
    findings = []
    if device in ascendc.DEVICES:
        reason = ascendc.refusal(device, None)
        fix = _REINSTALL if device == "npu" else "run `pip install .` in the checkout again"
        findings.append(Finding("operator package", reason or ascendc.describe(device), reason and fix))
    for operator in policy.operators():
        # K3's widths fit every kernel, so only the chip can be in the way.
        choice = dispatch.choose(operator, device, SituNeeds(4, 25, True) if "_mx_" in operator else None)
        findings.append(Finding(operator, choice.backend + (choice.fallback and f" ({choice.fallback})")))
    return findings


def _mooncake(on_ascend: bool) -> list[Finding]:
    package = f"mooncake-transfer-engine-{'npu' if on_ascend else 'non-cuda'}"
    if find_spec("mooncake") is None:
        return [Finding("Mooncake", f"not installed. Only prefill/decode and the store need {package}")]
    importlib.import_module("mooncake.engine")
    return [Finding("Mooncake", support.installed_version(package) or f"loads, but is not {package}")]
