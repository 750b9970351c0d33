"""Host-platform servers forked from one process that has imported vLLM.

Importing vLLM is most of a small model's start, so every server after the first is up in seconds.
Settings that vLLM reads while it is imported, such as its log level, stay those of the first.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType

from vllm_ascend_k3.deploy.network import Network, enter
from vllm_ascend_k3.patching import patched

_CONTEXT = multiprocessing.get_context("forkserver")
# A Unix socket's path has at most 107 bytes. vLLM names its own by a UUID, and multiprocessing more briefly.
_LONGEST_SOCKET_FOLDER = 107 - len("/") - 36


def socket_folder() -> str:
    """The temporary folder, unless its name leaves no room for a socket's."""
    folder = tempfile.gettempdir()
    return folder if len(os.fsencode(folder)) <= _LONGEST_SOCKET_FOLDER else "/tmp"


class ForkedCommand:
    """`vllm ARGUMENTS` in a process group of its own, with the part of `Popen` that servers need."""

    def __init__(
        self,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        log: Path,
        network: Network | None = None,
    ) -> None:
        _CONTEXT.set_forkserver_preload([f"{__package__}.preloaded"])
        holder = network.pid if network else None
        self._process = _CONTEXT.Process(target=_run, args=(list(arguments), dict(environment), log, holder))
        own_environment, main = dict(os.environ), sys.modules["__main__"]
        try:
            _set_environment(environment)
            sys.modules["__main__"] = ModuleType("__main__")  # Or the child would run the caller's script.
            with patched(tempfile, tempdir=socket_folder()):
                self._process.start()
        finally:
            _set_environment(own_environment)
            sys.modules["__main__"] = main
        assert self._process.pid is not None
        self.pid = self._process.pid

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self, timeout: float | None = None) -> int:
        self._process.join(timeout)
        if self._process.exitcode is None:
            raise subprocess.TimeoutExpired("vllm", timeout or 0)
        return self._process.exitcode

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        self._process.kill()


def _set_environment(environment: Mapping[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)


def _run(arguments: list[str], environment: dict[str, str], log: Path, network_holder: int | None) -> None:
    os.setsid()
    if network_holder:
        enter(network_holder)
    threading.Thread(target=_end_with_caller, daemon=True).start()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    _set_environment(environment)
    sys.argv = ["vllm", *arguments]

    from vllm.entrypoints.cli.main import main

    from vllm_ascend_k3.platforms import host

    host.activate()
    main()


def _end_with_caller() -> None:
    """A caller that is killed cannot stop its servers, which are out of reach of its terminal."""
    caller = multiprocessing.parent_process()
    assert caller is not None
    caller.join()
    os.killpg(0, signal.SIGKILL)
