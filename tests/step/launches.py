"""Notes every launch on the mocked NPU, and does none of the arithmetic.

Tensors have their real shapes and lie on the CPU, but nothing touches the large ones, so they take no memory.
Only small tensors are computed: the runner steers by those, and so do our kernels in the twin.
"""

import contextlib
import ctypes
import functools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map

INDEX_DTYPES = (torch.int32, torch.int64, torch.bool)
_MOST_INDICES, _MOST_NUMBERS = 1 << 20, 1 << 14
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_NO_KERNEL = {"_unsafe_view", "_local_scalar_dense", "lift_fresh", "resize_", "set_", "record_stream"}
_MATMULS = {"mm", "addmm", "bmm", "baddbmm"}
# These touch only the rows that their indices name.
_GATHERS = {"embedding", "index", "index_select", "gather"}
_SCATTERS = {"index_put_", "_index_put_impl_", "index_copy_", "index_fill_", "index_add_", "scatter_"}
# These do not read the tensor that they fill or imitate.
_FILLS = {
    "copy_",
    "fill_",
    "zero_",
    "zeros_like",
    "ones_like",
    "full_like",
    "new_zeros",
    "new_ones",
    "new_full",
}
_SHORT_DTYPES = {
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8",
    "float8_e8m0fnu": "e8m0",
    "float4_e2m1fn_x2": "fp4x2",
}


@dataclass
class Launch:
    operator: str
    operands: str
    # What its definition demands: each byte once, and 16-bit operations on the cube.
    bytes: int = 0
    operations: int = 0
    # What it hands to other ranks.
    sent: int = 0
    # Runs it in the twin, and gives its microseconds.
    model: Callable[[], float] | None = None
    is_ours: bool = False


@dataclass
class Device:
    """What a recording knows beyond the tensors' shapes."""

    # Takes each launch, while a step is recorded.
    listener: Callable[[Launch], None] | None = None
    in_model: bool = False
    is_decoding: bool = False
    # By the addresses of their storages, which `nz` keeps alive.
    nz: dict[int, object] = field(default_factory=dict)
    caches: set[int] = field(default_factory=set)
    # The rows that each of this rank's experts got in the last dispatch.
    expert_rows: list[int] = field(default_factory=list)


device = Device()
_shapes = {}


def note(launch):
    if device.listener:
        device.listener(launch)


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [x for item in value for x in tensors_in(item)] if isinstance(value, list | tuple) else []


def address(x):
    return x.untyped_storage().data_ptr()


def size_of(*values):
    """Without broadcast elements, and without the caches, of which a launch touches only a part."""
    return sum(
        x.itemsize * math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)
        for x in {(x.data_ptr(), x.shape): x for x in tensors_in(values)}.values()
        if address(x) not in device.caches
    )


def describe(*values):
    """Such as `int8[8,7168] int8[7168,3584]NZ`. Vectors and indices stand only for want of others."""
    tensors = [x for x in tensors_in(values) if address(x) not in device.caches]
    large = [x for x in tensors if x.ndim > 1 and (x.dtype not in INDEX_DTYPES or x.numel() > _MOST_NUMBERS)]
    words = []
    for x in (large or tensors)[:4]:
        dtype = str(x.dtype).removeprefix("torch.")
        shape = ",".join(map(str, x.shape))
        words.append(f"{_SHORT_DTYPES.get(dtype, dtype)}[{shape}]{'NZ' * (address(x) in device.nz)}")
    return " ".join(words)


def is_small(x):
    return x.numel() <= (_MOST_INDICES if x.dtype in INDEX_DTYPES else _MOST_NUMBERS)


def blank(x):
    """No step may depend on what memory held before."""
    if x.numel() and is_small(x) and not x.is_meta:
        ctypes.memset(address(x), 0, x.untyped_storage().nbytes())
    return x


def new(*shape, dtype=torch.bfloat16):
    return blank(torch.empty(shape, dtype=dtype))


def unseen(function):
    """For a stand-in of one launch: what it does in torch is no launch."""

    @functools.wraps(function)
    def call(*args, **kwargs):
        with _disable_current_modes():
            return function(*args, **kwargs)

    return call


@functools.cache
def _kind(function):
    name = function._schema.name.partition("::")[2]
    if function.namespace not in ("aten", "c10d"):
        return name, "python" if function.namespace.startswith("vllm") else "no kernel"
    if function.namespace == "c10d":
        return name, "collective"
    if name in _ALLOCATIONS:
        return name, "allocation"
    if torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), _COMPOSITE):
        return name, "composite"
    is_view = function.is_view or torch.Tag.inplace_view in function.tags
    return name, "no kernel" if is_view or name in _NO_KERNEL else "kernel"


class WithoutArithmetic(TorchDispatchMode):
    """Torch's own operators. As on a device, each is one kernel, unless it is a composite or a view."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        (name, kind), kwargs = _kind(function), kwargs or {}
        if kind == "no kernel":
            return function(*args, **kwargs)
        if name == "allclose":  # vllm-ascend compares two ways to compute the shared experts.
            return True
        if kind == "allocation":
            return blank(function(*args, **kwargs))
        if kind == "collective":
            return _collective(name, function, args, kwargs)
        if kind != "kernel":
            with self:
                if kind == "composite":
                    return function._op_dk(_COMPOSITE, *args, **kwargs)
                return function.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)

        inputs = tensors_in((args, kwargs))
        if inputs and all(map(is_small, inputs)):
            result = function(*args, **kwargs)
        elif function._schema.is_mutable:
            result = kwargs.get("out", args[0]) if function._schema.returns else None
        else:
            result = _shapes_only(function, args, kwargs)
            if not inputs and is_small(result):
                result = function(*args, **kwargs)
        if device.listener:
            _note_kernel(name, inputs, tensors_in(result))
        return result


def _shapes_only(function, args, kwargs):
    """Torch works out shapes in Python, and all layers ask for the same."""

    def layout(x):
        return (x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x

    def on(place, x):
        is_tensor = isinstance(x, Tensor)
        return (
            blank(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=place)) if is_tensor else x
        )

    if (key := (function, repr(tree_map(layout, (args, kwargs))))) not in _shapes:
        args, kwargs = tree_map(functools.partial(on, "meta"), (args, kwargs))
        if any(argument.name == "device" for argument in function._schema.arguments):
            kwargs["device"] = "meta"
        _shapes[key] = function(*args, **kwargs)
    return tree_map(functools.partial(on, "cpu"), _shapes[key])


def _caller():
    frame = sys._getframe()
    while frame.f_globals["__name__"].startswith(("torch.", "tests.")) and frame.f_back:
        frame = frame.f_back
    return frame.f_globals["__name__"]


def _note_kernel(name, inputs, outputs):
    if not any(x.numel() for x in outputs):
        return
    # Here the host's tensors look like the device's, and vLLM keeps its books on both.
    caller = _caller()
    keeps_books = (
        not (device.in_model or caller.startswith("vllm_ascend_k3.")) or caller == "vllm.forward_context"
    )
    if keeps_books and all(map(is_small, inputs + outputs)):
        return
    read, written, operations = inputs, outputs, 0
    if name in _MATMULS:
        operations = 2 * outputs[0].numel() * inputs[-1].shape[-2]
    elif name in _GATHERS:
        read = outputs
    elif name in _SCATTERS:
        read = written = inputs[1:]
    elif name in _FILLS:
        read = inputs[1:]
    note(Launch(f"aten.{name}", describe(inputs or outputs), size_of(read) + size_of(written), operations))


def _collective(name, function, args, kwargs):
    """The other ranks are pretended, and every one has the same step as this one."""
    tensors = tensors_in(args)
    sent = tensors[-1:]
    if name == "_allgather_base_" and sent[0].dtype in INDEX_DTYPES and sent[0].ndim == 1:
        # The rows for each expert. Each rank's are shifted, so that all ranks get as many as they send.
        rows = tensors[0].view(-1, len(sent[0]))
        for rank, row in enumerate(rows):
            row.copy_(sent[0].roll(-rank * (len(row) // len(rows))))
        device.expert_rows = rows[:, : rows.shape[1] // len(rows)].sum(0).tolist()
    if sent:
        note(Launch(f"hccl.{name.strip('_').removesuffix('_base')}", describe(sent), sent=size_of(sent)))
    (done := torch.futures.Future()).set_result(None)
    work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
    returns = function._schema.returns
    return work if len(returns) == 1 else (args[0], work)


@contextlib.contextmanager
def listening(listener):
    device.listener = listener
    try:
        yield
    finally:
        device.listener = None
