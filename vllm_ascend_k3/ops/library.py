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
from vllm_ascend_k3.ops import checks, policy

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

    Its last parameter may be `out`, the caller's buffer for the first result. No result of torch's dispatcher
    may be an argument, so there `out` is only updated in place, and an empty tensor stands for that result.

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
        names = list(signature.parameters)
        takes_out = names[-1] == "out"

        def out_among(arguments: Sequence[Any]) -> Tensor | None:
            return arguments[-1] if takes_out and len(arguments) == len(names) else None

        @functools.wraps(function)
        def kernel(*arguments: Any) -> Any:
            out = out_among(arguments)
            if out is not None and has_values(out):
                checks.apart("out", out, zip(names, arguments[:-1], strict=False))
            result = positional(*arguments)
            if is_optional and result[1] is None:
                result = result[0], result[0].new_empty(0, dtype=torch.float32)
            return result if out is None else _with_first(result, out.new_empty(0))

        kernel.__signature__ = signature.replace(  # type: ignore[attr-defined]
            parameters=[_for_schema(parameter) for parameter in signature.parameters.values()],
            return_annotation=tuple[Tensor, Tensor] if is_optional else signature.return_annotation,
        )
        written = (*mutates, "out") if takes_out else mutates
        schema = torch.library.infer_schema(kernel, mutates_args=written, op_name=function.__name__)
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
            if (out := keywords.get("out", out_among(arguments))) is not None:
                result = _with_first(result, out)
            return (result[0], None) if is_optional and result[1].shape == (0,) else result

        return call

    return declare


def _with_first(result: Any, first: Tensor) -> Any:
    return (first, *result[1:]) if isinstance(result, tuple) else first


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
