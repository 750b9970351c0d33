"""Builds the operator package, less the operators that do not compile. build_aclnn.sh runs this.

1. Build all the operators together. If that works, it is the package.
2. Otherwise build each alone, for one chip at a time, and keep the output of those that fail.
3. Build the others together.

CANN's own ASCEND_SKIP_FAILED_COMPUTE_UNIT would not do. It covers no host code, it ships an operator of which
only some dtypes compiled, it hides a failure to write the kernels' index, and CANN 9.0 does not have it.
"""

import argparse
import json
import logging
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

PROJECT = Path(__file__).resolve().parent
SOURCES = PROJECT.parents[1] / "csrc"
UNITS = {"a3": "ascend910_93", "a5": "ascend950"}
KERNELS = "packages/vendors/vllm_ascend_k3/op_impl/ai_core/tbe/kernel"
# That of vllm_ascend_k3/build_info.py, which describes the record.
RECORD_VERSION = 1
MESSAGE_LINES = 20
MESSAGE_CHARACTERS = 4000

logger = logging.getLogger("build_aclnn.sh")


class PackageBuild:
    """One configuration of the CMake project. `operators` names those to build for each chip."""

    def __init__(self, folder: Path, operators: Mapping[str, Sequence[str]]) -> None:
        self.folder = folder
        self.operators = operators
        self.log = folder.with_name(f"{folder.name}.log")
        self.installed = folder / "installed"

    def run(self, cmake: str, jobs: int) -> bool:
        # CANN's rules work only with make.
        settings = [
            *("-G", "Unix Makefiles", "-DCMAKE_BUILD_TYPE=Release"),
            f"-DASCEND_PYTHON_EXECUTABLE={sys.executable}",
            f"-DASCEND_COMPUTE_UNIT={';'.join(UNITS[chip] for chip in self.operators)}",
            *(f"-DOPERATORS_{UNITS[chip]}={';'.join(names)}" for chip, names in self.operators.items()),
        ]
        commands = (
            [cmake, "-S", str(PROJECT), "-B", str(self.folder), *settings],
            [cmake, "--build", str(self.folder), "-j", str(jobs), "--target", "binary"],
            [cmake, "--build", str(self.folder), "-j", str(jobs)],
            # CANN's installer would copy the same files, but it loads the libraries, and they need a driver.
            [cmake, "--install", str(self.folder), "--prefix", str(self.installed)],
        )
        # Compilers translate the word "error".
        environment = dict(os.environ, LANGUAGE="en")
        with self.log.open("wb") as log:
            return not any(
                subprocess.call(command, stdout=log, stderr=log, env=environment) for command in commands
            )

    def has_kernels(self) -> bool:
        return any((self.installed / KERNELS).rglob("*.o"))

    def message(self) -> str:
        """The output from the first compiler error on, or else its end."""
        lines = [line for line in self.log.read_text(errors="replace").splitlines() if line.strip()]
        for pattern in (r"\berror: ", r"\[ERROR\]|Error: |CMake Error"):
            if found := [index for index, line in enumerate(lines) if re.search(pattern, line)]:
                lines = lines[found[0] :][:MESSAGE_LINES]
                break
        text = "\n".join(lines[-MESSAGE_LINES:]).replace(f"{SOURCES.parent}/", "").strip()
        return text[:MESSAGE_CHARACTERS] or "the build failed, and printed nothing"


def build_each_alone(
    folder: Path, wanted: Mapping[str, Sequence[str]], cmake: str, jobs: int
) -> tuple[dict[str, list[str]], dict[tuple[str, str], PackageBuild]]:
    """The operators that compile for each chip, and by chip and operator the builds that fail."""
    builds = {
        (chip, name): PackageBuild(folder / f"{name}.{chip}", {chip: [name]})
        for chip, names in wanted.items()
        for name in names
    }
    with ThreadPoolExecutor(jobs) as pool:
        results = list(pool.map(lambda build: build.run(cmake, max(jobs // len(builds), 1)), builds.values()))
    compiled: dict[str, list[str]] = {}
    failed = {}
    for ((chip, name), build), succeeded in zip(builds.items(), results, strict=True):
        if not succeeded:
            failed[chip, name] = build
        elif build.has_kernels():
            compiled.setdefault(chip, []).append(name)
    return compiled, failed


def summary(failures: Mapping[str, Mapping[str, str]], compiled: Mapping[str, Sequence[str]]) -> str:
    lines = []
    for chip, messages in failures.items():
        if not messages:
            lines.append(f"Built every operator for {chip.upper()}.")
            continue
        total = len(messages) + len(compiled.get(chip, ()))
        lines.append(f"WARNING: {len(messages)} of {total} operators did not compile for {chip.upper()}:")
        lines += [f"  {name}: {message.splitlines()[0][:300]}" for name, message in messages.items()]
    if any(failures.values()):
        lines.append("The others are installed. `vllm-ascend-k3 doctor` gives the compiler's messages.")
    return "\n".join(lines) + "\n"


def build_package(folder: Path, staged: Path, chips: Sequence[str], cmake: str, jobs: int) -> None:
    names = sorted(path.parents[1].name for path in SOURCES.glob("*/op_kernel/*_k3.cpp"))
    package = PackageBuild(folder / "operators", dict.fromkeys(chips, names))
    failed: dict[tuple[str, str], PackageBuild] = {}
    logger.info("compiling the operators for %s. The output goes to %s", " and ".join(chips), package.log)
    if not package.run(cmake, jobs):
        logger.warning("that failed, so each operator is now compiled alone")
        compiled, failed = build_each_alone(folder, package.operators, cmake, jobs)
        if not compiled:
            sys.exit(f"{package.message()}\nNo operator compiles. The whole output is in {package.log}")
        package = PackageBuild(folder / "remaining", compiled)
        if not package.run(cmake, jobs):
            sys.exit(f"{package.message()}\nThe package does not build. The whole output is in {package.log}")
    (package.installed / "packages" / "vendors").rename(staged / "vendors")

    failures: dict[str, dict[str, str]] = {chip: {} for chip in chips}
    for (chip, name), build in failed.items():
        failures[chip][name] = build.message()
        # pip may build in a folder that it then deletes.
        (staged / "logs").mkdir(exist_ok=True)
        shutil.copy(build.log, staged / "logs")
    record = {"version": RECORD_VERSION, "built_at": datetime.now(UTC).isoformat(), "failures": failures}
    (staged / "build.json").write_text(json.dumps(record, indent=2) + "\n")
    (folder / "summary.txt").write_text(summary(failures, package.operators))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="where to build, and to put summary.txt")
    parser.add_argument("--staged", type=Path, required=True, help="where to put the package and its record")
    parser.add_argument("--cmake", required=True)
    parser.add_argument("--jobs", type=int, required=True)
    parser.add_argument("chips", nargs="+", choices=UNITS)
    logging.basicConfig(level=logging.INFO, format="%(name)s: %(message)s")
    build_package(**vars(parser.parse_args()))
