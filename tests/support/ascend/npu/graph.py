"""Graphs. A capture lists each operator with its very tensors and numbers, and a replay runs only that list.

So, as on a device, a count or a tensor that Python chose during the capture stays chosen.
"""

import contextlib
import functools
import sys
import traceback

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

_READS_BACK = ("aten.item", "aten._local_scalar_dense", "aten.nonzero", "aten.is_nonzero")
_recording = None  # The list that takes the calls.
_updating = None
_running = []  # Replays that wait for an event.


def is_capturing():
    return _recording is not None


def as_one_call(function):
    """For an operator that does not pass through torch's dispatcher."""

    @functools.wraps(function)
    def call(*args, **kwargs):
        global _recording, _updating
        if _updating:
            (calls, index), _updating = _updating, None
            calls[index] = (function, args, kwargs, calls[index][-1])
            return None
        if (calls := _recording) is None:
            return function(*args, **kwargs)
        _recording = None
        try:
            with _disable_current_modes():
                result = function(*args, **kwargs)
        finally:
            _recording = calls
        calls.append((function, args, kwargs, result))
        return result

    return call


def called_by_us():
    """Only our calls are refused: vLLM's may be on host tensors, which look the same here."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    between = ("torch.", __name__, f"{__package__}.indexing")
    return next(name for name in modules if not name.startswith(between)).startswith("vllm_ascend_k3.")


class _Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if str(function.overloadpacket) in _READS_BACK and called_by_us():
            raise RuntimeError(f"{function} reads a value back during a capture")
        if function.overloadpacket is torch.ops.aten.set_ and len(args) > 1 and not len(args[1]):
            return args[0]  # vllm-ascend frees a tensor in this way. A graph keeps using its memory.
        if function.namespace == "vllm":  # Python functions, which launch operators of their own.
            with self:
                return function.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs or {})
        if function.namespace == "c10d":
            function = _waiting(function)
        return as_one_call(function)(*args, **kwargs or {})


def _waiting(collective):
    """Its caller waits in Python, which a replay does not run. Gloo may copy the result only then."""

    def call(*args, **kwargs):
        result = collective(*args, **kwargs)
        *outputs, work = result if isinstance(result, tuple) else (result,)
        torch.distributed.Work.unbox(work).wait()
        (done := torch.futures.Future()).set_result(None)
        work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
        return (*outputs, work) if outputs else work

    return call


class Graph:
    replays = 0

    def capture_begin(self, **options):
        global _recording
        _recording = self.calls = []
        self.recorder = _Recorder().__enter__()

    def capture_end(self):
        global _recording
        self.recorder.__exit__(None, None, None)
        _recording = None

    def replay(self):
        Graph.replays += 1
        _running.append(self._run())
        _resume()

    def _run(self):
        for call in self.calls:
            if isinstance(call, ExternalEvent):
                while not call.is_set:
                    yield
                call.is_set = False
                continue
            function, args, kwargs, captured = call
            for old, new in zip(tree_leaves(captured), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@torch.inference_mode()
def _resume():
    _running[:] = [run for run in _running if next(run, "ended") != "ended"]


class ExternalEvent:
    """Holds a replay until the host has given the next operator its new lengths."""

    is_set = False

    def wait(self, stream=None):
        _recording.append(self)

    def reset(self, stream=None):
        pass

    def record(self, stream=None):
        self.is_set = True
        _resume()


@contextlib.contextmanager
def capturing(graph, *args, **options):
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


def end_task_group(stream):
    """A group is one operator here. Its handle is its place in the list."""
    return _recording, len(_recording) - 1


def begin_task_update(stream, handle):
    """The next operator does not run, but takes that place."""
    global _updating
    _updating = handle
