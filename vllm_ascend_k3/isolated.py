"""Calls in a process of their own, for work that may hang a device or crash its library."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

Result = TypeVar("Result")

_PR_SET_PDEATHSIG = 1
_KILL_SECONDS = 15


class IsolatedError(Exception):
    """The call raised, hung or ended its process."""


class Isolated:
    """Calls share a process until one fails, since a device that has faulted fails all that follows."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        process, pipe = self._running = self._running or _start()
        late = f"no answer in {self.timeout:g} s"
        try:
            pipe.send((function, arguments))
            failure, result = pipe.recv() if pipe.poll(self.timeout) else (late, None)
        except (EOFError, OSError):
            code = process.wait()
            failure = f"its process ended with {signal.Signals(-code).name if code < 0 else f'status {code}'}"
        if failure:
            self.close()
            raise IsolatedError(failure)
        return result  # type: ignore[return-value]

    def close(self) -> None:
        if self._running is not None:
            (process, pipe), self._running = self._running, None
            process.kill()
            # A driver that hangs may hold even a killed process.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_KILL_SECONDS)
            pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _start() -> tuple[subprocess.Popen[bytes], Connection]:
    """Not through multiprocessing, which allows vLLM's workers no children, and reruns a user's script."""
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=2,  # Libraries chatter, and the parent's output may be a table or JSON.
        )
    return process, ours


def end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    end_with_parent()  # A call that hangs must not keep the device.
    while True:
        try:
            function, arguments = pipe.recv()
            answer: tuple[str, Any] = "", function(*arguments)
        except EOFError:
            return
        except Exception as error:
            answer = f"{type(error).__name__}: {error}", None
        pipe.send(answer)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
