"""`torch.npu`: one device whose memory is the CPU's, and whose streams have always finished."""

import contextlib
import functools
import sys
from types import SimpleNamespace

import torch
from torch.utils import _device

from tests.support.ascend.environment import mocked_chip
from tests.support.ascend.npu import graph
from tests.support.ascend.npu.libraries import StandIn

# The name, torch_npu's number for it, cube cores and GiB.
_CHIPS = {"a3": ("Ascend910_9382", 253, 24, 64), "a5": ("Ascend950DT_9582", 260, 32, 96)}
_FACTORIES = (
    "arange as_tensor empty empty_like empty_strided eye full full_like ones ones_like rand randint randn"
    " tensor zeros zeros_like"
)
_ATEN = torch.library.Library("aten", "IMPL")
_ACCELERATOR = (
    "current_stream empty_cache max_memory_allocated memory_allocated memory_reserved memory_stats"
    " reset_peak_memory_stats set_stream synchronize"
)


def _nothing(*args, **kwargs):
    pass


class Event:
    __init__ = record = wait = synchronize = _nothing

    def query(self):
        return True


class Stream(contextlib.nullcontext):
    npu_stream = 0
    wait_event = wait_stream = synchronize = _nothing

    def __init__(self, *args, **kwargs):
        super().__init__(self)

    def record_event(self, event=None):
        return event or Event()


def _module():
    name, number, cores, gibibytes = _CHIPS[mocked_chip()]
    memory = gibibytes << 30
    stream = Stream()
    npu = StandIn("torch_npu.npu")
    answers = {
        "is_available": True,
        "is_initialized": False,
        "_is_in_bad_fork": False,
        "device_count": 16,
        "current_device": 0,
        "get_device_name": name,
        "get_soc_version": number,
        "get_device_properties": SimpleNamespace(
            name=name, total_memory=memory, cube_core_num=cores, vector_core_num=2 * cores, uuid="mocked"
        ),
        "mem_get_info": (memory, memory),
        "memory_stats": {},
        **dict.fromkeys(("memory_allocated", "memory_reserved", "max_memory_allocated"), 0),
        **dict.fromkeys(("current_stream", "default_stream", "stream", "device"), stream),
        **dict.fromkeys(("set_device", "set_stream", "synchronize", "empty_cache", "manual_seed_all")),
        **dict.fromkeys(("reset_peak_memory_stats", "set_compile_mode", "set_op_timeout_ms")),
        **dict.fromkeys(("graph_pool_handle", "graph_task_group_begin", "graph_task_update_end")),
    }
    for function, answer in answers.items():
        setattr(npu, function, lambda *args, _answer=answer, **kwargs: _answer)
    npu.Event, npu.Stream = Event, Stream
    npu.NPUGraph, npu.ExternalEvent, npu.graph = graph.Graph, graph.ExternalEvent, graph.capturing
    npu.is_current_stream_capturing = graph.is_capturing
    npu.graph_task_group_end, npu.graph_task_update_begin = graph.end_task_group, graph.begin_task_update
    return npu


def _on_cpu(value):
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("npu") else value


def _placing_on_cpu(function):
    @functools.wraps(function)
    def placed(*args, pin_memory=None, **kwargs):
        if "device" in kwargs:
            kwargs["device"] = "cpu" if isinstance(kwargs["device"], int) else _on_cpu(kwargs["device"])
        return function(*map(_on_cpu, args), **kwargs)

    return placed


def _hccl_as_gloo(function):
    @functools.wraps(function)
    def create(*args, backend=None, pg_options=None, **kwargs):
        return function(*args, backend=backend and backend.replace("hccl", "gloo"), **kwargs)

    return create


def _with_fp8(all_gather):
    """HCCL moves FP8, and gloo only its bytes."""

    @functools.wraps(all_gather)
    def gather(output, given, *args, **kwargs):
        if given.dtype in (torch.float8_e4m3fn, torch.float8_e8m0fnu):
            output, given = output.view(torch.uint8), given.view(torch.uint8)
        return all_gather(output, given, *args, **kwargs)

    return gather


def _with_hccl_names(get_backend):
    """An operator that communicates takes its group by name. Here that is torch's own name for it."""

    def get(group, device):
        if device.type != "npu":
            return get_backend(group, device)
        return SimpleNamespace(get_hccl_comm_name=lambda rank: group.group_name)

    return get


def install():
    torch.utils.rename_privateuse1_backend("npu")
    npu = sys.modules["torch_npu"].npu = sys.modules["torch_npu.npu"] = _module()
    torch._register_device_module("npu", npu)
    for name in _ACCELERATOR.split():
        setattr(torch.accelerator, name, getattr(npu, name))
    torch.accelerator.get_memory_info = npu.mem_get_info
    torch._C._get_accelerator = lambda: torch.device("cpu")
    torch.Stream, torch.Event = Stream, Event
    torch.cuda._is_in_bad_fork = lambda: False  # Or vLLM would spawn each rank, which imports all again.

    torch.distributed.is_hccl_available = lambda: True
    torch.distributed.is_backend_available = lambda backend: backend in ("gloo", "hccl")
    for name in ("init_process_group", "new_group"):
        setattr(torch.distributed, name, _hccl_as_gloo(getattr(torch.distributed, name)))
    torch.distributed.all_gather_into_tensor = _with_fp8(torch.distributed.all_gather_into_tensor)
    groups = torch.distributed.ProcessGroup
    groups._get_backend = _with_hccl_names(groups._get_backend)

    # `with torch.device(...)` must know the real factories.
    _device._device_constructors()
    _device.DeviceContext.__init__ = _placing_on_cpu(_device.DeviceContext.__init__)
    for name in _FACTORIES.split():
        setattr(torch, name, _placing_on_cpu(getattr(torch, name)))
    for name in ("to", "new_empty"):
        setattr(torch.Tensor, name, _placing_on_cpu(getattr(torch.Tensor, name)))
    torch.Tensor.npu = torch.Tensor.pin_memory = lambda self, *args, **kwargs: self
    torch.Tensor.record_stream = _nothing
    torch.nn.Module.npu = lambda self, *args: self

    register = torch.library.Library.impl

    def register_for_cpu(self, name, function, dispatch_key="", **kwargs):
        if self.ns != "_C_ascend":  # Those operators are stand-ins.
            register(self, name, function, dispatch_key.replace("PrivateUse1", "CPU"), **kwargs)

    torch.library.Library.impl = register_for_cpu

    # torch_npu counts integers too.
    histc = torch.histc
    torch.histc = lambda x, **bins: histc(x.double(), **bins).to(x.dtype)
    # torch_npu has this overload, and the CPU does not.
    _ATEN.impl("mm.dtype", lambda a, b, out_dtype: a.to(out_dtype) @ b.to(out_dtype), "CPU")
