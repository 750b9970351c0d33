"""Takes each synchronisation call out of compiled kernels in turn, to see whether the twin notices.

A mutant is one call in the source. A helper that only synchronises counts once for each line that calls it.
Every call is removed. A lone wait is always missed by its set, so each wait is also made idle, which is as
if the pair were gone. This needs binutils' objdump and addr2line.
"""

import ctypes
import functools
import logging
import re
import subprocess
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm_ascend_k3.twin.installation import RUNTIME

# The functions of units.h that a kernel calls, as objdump names them.
_CALL = re.compile(r"^ *([0-9a-f]+):\s+(?:call|bl)\s.*<twin::(\w+)\(", re.MULTILINE)
_WAITS = {"WaitEvent", "WaitCrossCore"}
_SYNCHRONISING = {*_WAITS, "SetEvent", "SetCrossCore", "Barrier", "SyncAllCores", "RefreshScalarCache"}
_WORKING = re.compile(r"Copy|Elementwise|Convert|Broadcast|Reduce|Load|Store|Multiply|Drain")

logger = logging.getLogger(__name__)


@functools.cache
def library() -> ctypes.CDLL:
    """For the functions of csrc/twin/src/mutation.cpp."""
    twin = ctypes.CDLL(str(RUNTIME))
    twin.twinRecordedSites.restype = ctypes.c_char_p
    twin.twinMutate.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool
    return twin


class _Frame(NamedTuple):
    function: str
    file: str
    line: str


@dataclass
class Mutant:
    # The call's line, and then those of the helpers' callers.
    source: tuple[str, ...]
    idle: bool
    # By case, the addresses of its inlined copies that ran.
    sites: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    # The case that showed it, and the kind of report.
    caught: tuple[str, str] | None = None


def mutate(cases: Mapping[str, Callable[[], object]]) -> list[Mutant]:
    """Each case launches kernels with the checks on, and must pass. Give the quick ones first."""
    mutants: dict[tuple[tuple[str, ...], bool], Mutant] = {}
    programs: dict[str, _Program] = {}
    for name, case in cases.items():
        for path, sites in _record(case).items():
            if path not in programs:
                programs[path] = _Program(path)
                for key in programs[path].mutants:
                    mutants.setdefault(key, Mutant(*key))
            for address, source in zip(sites.values(), programs[path].sources(list(sites)), strict=True):
                for key in mutants.keys() & {(source, False), (source, True)}:
                    mutants[key].sites[name].append(address)

        left = [mutant for mutant in mutants.values() if name in mutant.sites and not mutant.caught]
        logger.info("%s: %d mutants to try", name, len(left))
        # Most new mutants fail, and most that have passed once pass again, so those are tried together.
        for mutant in left:
            if len(mutant.sites) == 1:
                _try([mutant], name, case)
        for idle in (False, True):
            _try([mutant for mutant in left if len(mutant.sites) > 1 and mutant.idle == idle], name, case)
    return sorted(mutants.values(), key=lambda mutant: mutant.source)


def _try(group: list[Mutant], name: str, case: Callable[[], object]) -> None:
    if not group:
        return
    sites = [site for mutant in group for site in mutant.sites[name]]
    library().twinMutate((ctypes.c_void_p * len(sites))(*sites), len(sites), group[0].idle)
    try:
        case()
        return
    except RuntimeError as error:
        kind = re.split(r"[:\n]", str(error).split("failed:\n")[-1])[0]
    finally:
        library().twinMutate(None, 0, False)
    if len(group) == 1:
        group[0].caught = name, kind
    else:
        _try(group[: len(group) // 2], name, case)
        _try(group[len(group) // 2 :], name, case)


def _record(case: Callable[[], object]) -> dict[str, dict[int, int]]:
    """By library and offset, the address of each synchronisation call that ran."""
    library().twinRecordSites()
    try:
        case()
    finally:
        text = library().twinRecordedSites().decode()
    sites: dict[str, dict[int, int]] = defaultdict(dict)
    for address, path, offset in re.findall(r"^(\w+) <(.*)>\+(\w+)$", text, re.MULTILINE):
        sites[path][int(offset, 16)] = int(address, 16)
    return sites


class _Program:
    """A library's calls as its code has them, whether or not they ever run."""

    def __init__(self, path: str) -> None:
        self._path = path
        calls = _CALL.findall(_output("objdump", "--disassemble", "--demangle", "--no-show-raw-insn", path))
        working = [int(offset, 16) for offset, unit in calls if _WORKING.search(unit)]
        self._working = {frame[:2] for stack in self._stacks(working) for frame in stack}
        units = {int(offset, 16): unit for offset, unit in calls if unit in _SYNCHRONISING}
        self.mutants = {
            (source, idle)
            for source, unit in zip(self.sources(list(units)), units.values(), strict=True)
            for idle in {False, unit in _WAITS}
        }

    def sources(self, offsets: Sequence[int]) -> list[tuple[str, ...]]:
        sources = []
        for stack in self._stacks(offsets):
            helpers = next((i for i, frame in enumerate(stack) if frame[:2] in self._working), len(stack))
            sources.append(tuple(f"{frame.file}:{frame.line}" for frame in stack[: helpers + 1]))
        return sources

    def _stacks(self, offsets: Sequence[int]) -> list[list[_Frame]]:
        options = "--addresses", "--functions", "--inlines", "--exe", self._path
        text = _output("addr2line", *options, text="".join(f"{offset:#x}\n" for offset in offsets))
        return [
            [
                _Frame(*frame)
                for frame in re.findall(r"(.*)\n(.*):([\d?]+).*\n", stack)
                if "twin/include/" not in frame[1]
            ]
            for stack in re.split(r"^0x[0-9a-f]+\n", text, flags=re.MULTILINE)[1:]
        ]


def _output(*command: str, text: str = "") -> str:
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
