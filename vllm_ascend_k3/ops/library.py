"""`@operator`, which turns one typed function into an operator of torch's dispatcher."""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from vllm_ascend_k3 import npu_package
from vllm_ascend_k3.ops import policy

# vLLM may have imported the plugin first, which took the package off CANN's path.
npu_package.add_to_path_unless_off()

_LIBRARY = torch.library.Library("vllm_ascend_k3", "DEF")
_P = ParamSpec("_P")
_R = TypeVar("_R")


def operator(
    *, backends: Sequence[str], mutates: Sequence[str] = (), convert: Callable[..., dict] | None = None
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Declares `ops.npu_<name>` and `torch.ops.vllm_ascend_k3.npu_<name>`.

    The function checks its arguments, allocates its results and, if `has_values`, calls `dispatch.launch`.
    It is its own fake kernel, which therefore refuses the same arguments and gives the same shapes.

    Args:
        backends: Those that it has besides `torch`. Each is a module of the function's family, such as
            `kda/ascendc.py`. It has the launch, `<name>`, and for any limits `<name>_unsupported_reason`.
        mutates: The arguments that it updates in place.
        convert: For a keyword that may be a list or a tensor, which no schema can say. It takes the
            caller's arguments, and returns the keywords to replace.
    """

    def declare(function: Callable[..., Any]) -> Any:
        signature, positional = inspect.signature(function), _without_keyword_only(function)
        # No inferred schema has an optional result, so inside the dispatcher an empty tensor stands for None.
        is_optional = signature.return_annotation == tuple[Tensor, Tensor | None]

        @functools.wraps(function)
        def kernel(*arguments: Any) -> Any:
            result = positional(*arguments)
            if is_optional and result[1] is None:
                return result[0], result[0].new_empty(0, dtype=torch.float32)
            return result

        kernel.__signature__ = signature.replace(  # type: ignore[attr-defined]
            parameters=[_for_schema(parameter) for parameter in signature.parameters.values()],
            return_annotation=tuple[Tensor, Tensor] if is_optional else signature.return_annotation,
        )
        schema = torch.library.infer_schema(kernel, mutates_args=mutates, op_name=function.__name__)
        # The integers are options and never sizes, and plain ones take less host time.
        name = _LIBRARY.define(schema.replace("SymInt", "int"))
        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"vllm_ascend_k3::{name}", kernel, lib=_LIBRARY)
        policy.register(name.removeprefix("npu_"), function.__module__.rpartition(".")[0], backends)
        overload = getattr(torch.ops.vllm_ascend_k3, name).default

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if convert:
                keywords.update(convert(*arguments, **keywords))
            result = overload(*arguments, **keywords)
            return (result[0], None) if is_optional and result[1].shape == (0,) else result

        return call

    return declare


def _without_keyword_only(function: Callable[..., Any]) -> Callable[..., Any]:
    """The dispatcher passes everything by position, and naming 30 arguments would cost each call 2 µs."""
    code = function.__code__
    code = code.replace(co_argcount=code.co_argcount + code.co_kwonlyargcount, co_kwonlyargcount=0)
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    return FunctionType(code, function.__globals__, argdefs=defaults)


def _for_schema(parameter: inspect.Parameter) -> inspect.Parameter:
    """`torch.ops` takes options by position too, and offsets only as a tensor."""
    if parameter.annotation == Sequence[int] | Tensor | None:
        parameter = parameter.replace(annotation=Tensor | None)
    return parameter.replace(kind=parameter.POSITIONAL_OR_KEYWORD)


def has_values(x: Tensor) -> bool:
    """Whether there is anything to compute. A fake tensor has a shape and nothing else."""
    return not (isinstance(x, FakeTensor) or x.is_meta) and x.numel() > 0
