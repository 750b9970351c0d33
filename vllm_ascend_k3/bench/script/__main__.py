"""The script's process. It runs the script as `python SCRIPT` would, once the recorder is in place."""

import atexit
import os
import select
import signal
import sys
import traceback
import types
from pathlib import Path

from vllm_ascend_k3.bench.script.recorder import Recorder
from vllm_ascend_k3.isolated import end_with_parent
from vllm_ascend_k3.twin import CompileError, TwinError, installation, runtime


def main(file: str, soc: str, part: str, trace: str, *command: str) -> None:
    end_with_parent()
    atexit.register(_drop_unread_output)
    script = Path(command[0]).absolute()
    runtime.observer = recorder = Recorder(int(file), str(script), soc or None, part or None, bool(trace))
    sys.argv = list(command)
    sys.path.insert(0, str(script.resolve().parent))
    # runpy would put its frames into tracebacks, and take the module away before threads and atexit end.
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = str(script)
    try:
        exec(compile(script.read_bytes(), script, "exec"), vars(module))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if isinstance(error, BrokenPipeError) and _has_reader_gone():
            sys.exit(128 + signal.SIGPIPE)
        if error is not recorder.last_fault:  # That one will stand below its row.
            _show(error)
        sys.exit(1)


def _show(error: Exception) -> None:
    frames = error.__traceback__ and error.__traceback__.tb_next
    error.with_traceback(frames)
    if isinstance(error, CompileError | TwinError):
        # The cause is in the user's C++, so the twin's Python would only be in the way.
        in_twin = [Path(x.filename).is_relative_to(installation.FOLDER) for x in traceback.extract_tb(frames)]
        traceback.print_exception(error, limit=in_twin.index(True) if any(in_twin) else None)
    else:
        sys.excepthook(type(error), error, frames)


def _has_reader_gone() -> bool:
    poll = select.poll()
    poll.register(1, select.POLLERR)
    return any(events & select.POLLERR for _, events in poll.poll(0))


def _drop_unread_output() -> None:
    """Python would complain of its last flush."""
    if _has_reader_gone():
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
