"""The `vllm-ascend-k3` command. Each subcommand is a module with `add_arguments` and `run`.

`run` may return an exit status.
"""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, TextIO

from vllm_ascend_k3 import __version__
from vllm_ascend_k3.cli import bench, checkpoint, compare, demo, doctor, recipe, selftest, twin
from vllm_ascend_k3.errors import CommandError

PROGRAM = "vllm-ascend-k3"
SUBCOMMANDS = {
    "demo": demo,
    "doctor": doctor,
    "selftest": selftest,
    "compare": compare,
    "bench": bench,
    "checkpoint": checkpoint,
    "recipe": recipe,
    "twin": twin,
}
_COME_WITH_VLLM = ("vllm", "torch", "numpy", "safetensors", "msgspec", "transformers", "tqdm", "filelock")


class _Output(io.FileIO):
    """Ends the command if its output cannot be written, with an exception that no handler of errors takes.

    SIGPIPE's default action would leave servers running, and would also fire on a socket.
    """

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.fileno())
            if self.fileno() == 2:  # Without stderr the work goes on.
                return len(data)
            if isinstance(error, BrokenPipeError):
                raise SystemExit(128 + signal.SIGPIPE) from None
            raise SystemExit(f"{PROGRAM}: cannot write the output: {error.strerror}") from None


def _reopened(stream: TextIO, errors: str) -> TextIO:
    stream.flush()
    file = io.BufferedWriter(_Output(stream.fileno(), "w", closefd=False))
    by_line = bool(stream.line_buffering or getattr(stream, "write_through", False))
    return io.TextIOWrapper(file, "utf-8", errors, line_buffering=by_line)


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None and sys.getfilesystemencoding() != "utf-8":
        # Only at its start can Python be told that arguments and file names are UTF-8.
        command = [sys.executable, "-X", "utf8", *sys.orig_argv[1:]]
        os.execve(sys.executable, command, os.environ | {"PYTHONUTF8": "1"})
    if sys.stdout is sys.__stdout__ and sys.stdout:
        sys.stdout = _reopened(sys.stdout, "surrogateescape")
    if sys.stderr is sys.__stderr__ and sys.stderr:
        sys.stderr = _reopened(sys.stderr, "backslashreplace")
    try:
        return _run(argv)
    finally:
        print(end="", flush=True)


def _run(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog=PROGRAM, description="Kimi K3 on Ascend NPUs, with vLLM.")
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in SUBCOMMANDS.items():
        module.add_arguments(subparsers.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)

    # Unwind as on Ctrl-C, so that no server outlives the command.
    for signum in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, signal.default_int_handler)
    try:
        return SUBCOMMANDS[args.command].run(args) or 0
    except CommandError as error:
        print(f"\n{PROGRAM}: {error}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        if error.name not in _COME_WITH_VLLM:
            raise
        remedy = "install vLLM, or this package with its [cpu] extra"
        command = getattr(args, "action", None) or args.command
        print(f"\n{PROGRAM}: `{command}` needs {error.name}: {remedy}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nStopped.", file=sys.stderr)
        return 128 + signal.SIGINT
