"""What stands between this installation and serving K3. Only its subprocesses load torch."""

import importlib
import os
import platform
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any, NamedTuple

from vllm_ascend_k3 import build_info, envs, npu_package
from vllm_ascend_k3.isolated import Isolated, IsolatedError
from vllm_ascend_k3.platforms.ascend import support
from vllm_ascend_k3.platforms.ascend.trial.plan import Deployment, plan_for
from vllm_ascend_k3.platforms.host import PLUGIN_NAME

REPORT_VERSION = 1
CHECK_SECONDS = 120
_REINSTALL = "source CANN's set_env.sh, then run `pip install -v .` in the checkout again"
_REPORT = (
    "report this with the output of `vllm-ascend-k3 doctor --json`. vllm-ascend serves that work meanwhile"
)
# The tensor parallelism of the presets.
_RANKS = {"a3": 16, "a5": 8}
_OTHER_VARIABLES = (
    "ASCEND_HOME_PATH",
    "ASCEND_RT_VISIBLE_DEVICES",
    npu_package.PATH_VARIABLE,
    "VLLM_PLUGINS",
)


class Finding(NamedTuple):
    topic: str
    found: str
    fix: str = ""  # Only a problem has one.


def examine(require_npu: bool = False) -> Iterator[Finding]:
    on_ascend = support.installed_version("vllm-ascend") is not None
    if on_ascend:
        yield Finding("platform", "Ascend, through vllm-ascend")
    else:
        fix = "run this on an Ascend host that has vllm-ascend" if require_npu else ""
        yield Finding("platform", "no vllm-ascend, so no NPU", fix)
    yield from _versions(on_ascend)
    yield _plugin()
    layers: tuple[str, ...] = ()
    if on_ascend:
        yield _cann()
        layers, finding = _layers(require_npu)
        yield finding
    with Isolated(CHECK_SECONDS) as isolated:

        def check(topic: str, function: Callable[[bool], list[Finding]], fix: str) -> list[Finding]:
            try:
                return isolated.call(function, on_ascend)
            except IsolatedError as error:
                return [Finding(topic, str(error), fix)]

        chip = []
        if on_ascend:
            chip = check("chip", _chip, "check the driver with `npu-smi info`, and source CANN's set_env.sh")
            yield from chip
        if find_spec("torch"):
            yield from check("operators", _operators, "correct what that message names")
        yield from check("Mooncake", _mooncake, "install libibverbs1, libnuma1 and libcurl4, or their like")
        soc = isolated.call(_soc) if chip and not chip[0].fix else None
    if soc:
        yield from _build(soc)
        yield from _trial(layers, soc)


def report(findings: Iterable[Finding]) -> dict[str, Any]:
    """All that a bug report needs."""
    others = {name: os.environ[name] for name in _OTHER_VARIABLES if name in os.environ}
    return {
        "version": REPORT_VERSION,
        "commit": build_info.commit(),
        "build": build_info.build_id(),
        "system": platform.platform(),
        "python": platform.python_version(),
        "versions": support.installed_versions(),
        "environment": envs.given() | others,
        "findings": [finding._asdict() for finding in findings],
    }


def _versions(on_ascend: bool) -> Iterator[Finding]:
    for package in support.VERSIONS if on_ascend else ["vllm"]:
        problem, fix = support.version_problem(package), "pip install 'vllm-ascend-k3[cpu]'"
        if on_ascend:
            fix = f"install {package}=={support.VERSIONS[package]}"
            if support.installed_version(package):
                is_skipped = envs.get(envs.SKIP_VERSION_CHECK) == "1"
                fix = "" if is_skipped else f"{fix}, or try our layers with {envs.SKIP_VERSION_CHECK}=1"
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
    version = npu_package.cann_version()
    fix = (
        "" if version and version.startswith("9.") else "install CANN 9's toolkit, and source its set_env.sh"
    )
    return Finding("CANN", f"{version or 'no toolkit'} in {home}", fix)


def _layers(required: bool) -> tuple[tuple[str, ...], Finding]:
    try:
        layers = support.wanted_layers()
    except ValueError as error:
        return (), Finding("layers", str(error), f"correct or unset {envs.LAYERS}")
    if layers:
        return layers, Finding("layers", ", ".join(layers))
    found = "none: the extension is off" if support.is_off() else "vllm-ascend's"
    return (), Finding("layers", found, f"unset {envs.LAYERS}" if required else "")


def _chip(on_ascend: bool) -> list[Finding]:
    npu_package.add_to_path()  # Even with the layers off, to say whether they could be on.
    npu = importlib.import_module("torch_npu").npu
    if not npu.is_available():
        raise RuntimeError("torch_npu finds no NPU")
    found = f"{npu.device_count()} x {npu.get_device_name()}"
    try:
        importlib.import_module("vllm_ascend.device.device_config").check_ascend_device_type()
    except RuntimeError as error:
        return [Finding("chip", f"{found}. {error}", "install the build of vllm-ascend for this chip")]
    if problem := support.chip_problem(support.built_chip()):
        return [Finding("chip", f"{found}: {problem}", f"set {support.OFF_SWITCH}, or uninstall it")]
    return [Finding("chip", found)]


def _soc() -> str:
    return support.built_chip().lower()


def _build(soc: str) -> Iterator[Finding]:
    try:
        failures = build_info.failures(soc)
    except ValueError as error:
        yield Finding("build", str(error), _REINSTALL)
        return
    for operator, message in failures.items():
        yield Finding(f"build of {operator}", message, _REPORT)


def _trial(layers: Iterable[str], soc: str) -> Iterator[Finding]:
    """The trial of a server's start, for one rank of the released model, and never from the cache."""
    from vllm_ascend_k3.ops.ascendc import socs_of
    from vllm_ascend_k3.platforms.ascend.trial import run
    from vllm_ascend_k3.recipes import released

    model = released.target()["text_config"]
    plan = plan_for(layers, Deployment(model, _RANKS[soc], num_speculative_tokens=7, is_quantized=True))
    # An operator with no AscendC kernel runs on both chips.
    plan = {name: sizes for name, sizes in plan.items() if soc in (socs_of(name) or (soc,))}
    try:
        for operator, result in run.try_all(plan, "npu:0"):
            topic = f"trial of {operator}"
            if result.status == "failed":
                yield Finding(topic, result.reason, _REPORT)
            elif result.status != "passed":
                yield Finding(topic, f"{result.backend} cannot serve it: {result.reason}", _REPORT)
            elif result.backend == "torch":
                yield Finding(topic, "it would run on the slow torch backend", "allow one of its kernels")
            else:
                yield Finding(topic, f"passed on {result.backend}")
    except ValueError as error:
        yield Finding("trial", str(error), "correct what that message names")
    for file, reason in run.cached_failures().items():
        yield Finding("an earlier start", reason, f"delete {file}, and the next start tries it again")


def _operators(on_ascend: bool) -> list[Finding]:
    from vllm_ascend_k3.bench.ops.measure import accelerator
    from vllm_ascend_k3.ops import ascendc, dispatch, policy
    from vllm_ascend_k3.ops.ascendc import npu

    device = accelerator() or "cpu"
    findings = []
    if device in ascendc.DEVICES:
        reason = ascendc.unavailable_reason(device) or ""
        fix = _REINSTALL if device == "npu" else "run `pip install .` in the checkout again"
        findings.append(Finding("operator package", reason or ascendc.describe(device), reason and fix))
    for operator in policy.operators():
        # K3's widths fit every kernel, so only the chip can be in the way.
        choice = dispatch.choose(operator, device, None)
        found = choice.backend + (choice.fallback and f" ({choice.fallback})")
        # Dispatch learns of that only at the first launch.
        is_unbuilt = (choice.backend, device) == ("ascendc", "npu") and npu.not_built_reason(operator)
        findings.append(Finding(operator, "not built" if is_unbuilt else found))
    return findings


def _mooncake(on_ascend: bool) -> list[Finding]:
    package = f"mooncake-transfer-engine-{'npu' if on_ascend else 'non-cuda'}"
    if find_spec("mooncake") is None:
        return [Finding("Mooncake", f"not installed. Only prefill/decode and the store need {package}")]
    importlib.import_module("mooncake.engine")
    return [Finding("Mooncake", support.installed_version(package) or f"loads, but is not {package}")]
