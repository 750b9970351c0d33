"""Turns the twin's code addresses into source lines."""

import functools
import re
import shutil
import subprocess

_SITE = re.compile(r"<([^\n]+)>\+(0x[0-9a-f]+)")


def with_source_lines(report: str) -> str:
    """Turns each code address into the kernel's lines that led there, the innermost first."""

    def resolved(site: re.Match[str]) -> str:
        [lines] = source_lines(site[1], int(site[2], 16))
        return "\n      from ".join(re.sub(r".*?(?=csrc/)", "", line, count=1) for line in lines) or site[0]

    return _SITE.sub(resolved, report)


def source_lines(library: str, *offsets: int) -> list[tuple[str, ...]]:
    """For each offset, the inlined calls outside the twin's headers, or none if addr2line cannot tell."""
    stacks = _stacks(library, offsets) if shutil.which("addr2line") else []
    return [
        tuple(
            frame.split(" (discriminator")[0]
            for frame in stack.splitlines()
            if "twin/include/" not in frame and "??" not in frame
        )
        for stack in stacks or [""] * len(offsets)
    ]


# A loop of launches asks again and again.
@functools.lru_cache(maxsize=1024)
def _stacks(library: str, offsets: tuple[int, ...]) -> list[str]:
    command = ["addr2line", "--addresses", "--inlines", "--exe", library]
    addresses = "\n".join(map(hex, offsets))
    answer = subprocess.run(command, input=addresses, capture_output=True, text=True, check=False).stdout
    return re.split(r"^0x[0-9a-f]+\n", answer, flags=re.MULTILINE)[1:]
