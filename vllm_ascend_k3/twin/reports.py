"""Makes the twin's reports readable."""

import re
import shutil
import subprocess

_SITE = re.compile(r"<([^\n]+)>\+(0x[0-9a-f]+)")


def with_source_lines(report: str) -> str:
    """Turns each code address into the kernel's lines that led there, the innermost first."""
    if shutil.which("addr2line") is None:
        return report

    def lines(site: re.Match[str]) -> str:
        command = ["addr2line", "--inlines", "--exe", site[1], site[2]]
        frames = subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()
        ours = [
            frame.split(" (")[0] for frame in frames if "twin/include/" not in frame and "??" not in frame
        ]
        return "\n      from ".join(re.sub(r".*?(?=csrc/)", "", frame, count=1) for frame in ours) or site[0]

    return _SITE.sub(lines, report)
