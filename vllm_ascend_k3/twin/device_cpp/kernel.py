"""Follows the calls from each device function, and applies the rules that concern a whole kernel."""

import graphlib
from collections.abc import Iterator, Sequence

from clang.cindex import Cursor, CursorKind

from vllm_ascend_k3.twin.device_cpp import rules
from vllm_ascend_k3.twin.device_cpp.functions import Call, Function, Local
from vllm_ascend_k3.twin.device_cpp.rules import Error
from vllm_ascend_k3.twin.device_cpp.syntax import Source, descendants, place, qualifiers

# -cce-aicore-stack-size, as CANN sets it for both chips.
STACK_BYTES = 32 * 1024
# For these CANN defines __MIX_CORE_MACRO__.
_MIXED = {"KERNEL_TYPE_MIX_AIC_1_1", "KERNEL_TYPE_MIX_AIC_1_2"}
_MATMUL_HEADER = "lib/matmul_intf.h"

# For each device function, its calls that become code.
CallGraph = dict[Function, list[tuple[Call, Function]]]


def errors_in(
    text: str, flags: Sequence[str], architecture: int, wrapped: bool
) -> tuple[list[str], list[str]]:
    """The errors of a translation unit, and the files that it includes."""
    source = Source(text, flags)
    return source.errors() or _broken_rules(source, architecture, wrapped), source.files()


def _broken_rules(source: Source, architecture: int, wrapped: bool) -> list[str]:
    """Each rule once for each line. The lines that called the function follow it."""
    roots = [function for function in map(Function, source.functions()) if function.qualifier]
    kernels = [function for function in roots if function.qualifier == "__global__"]
    graph: CallGraph = {}
    known = {function.cursor: function for function in roots}
    found = list(_follow(kernels, known, graph, architecture, wrapped))
    # One that no kernel calls may be meant for constant expressions, or for the host.
    others = [each for each in roots if not each.is_constexpr and "__host__" not in qualifiers(each.cursor)]
    found += _follow(others, known, graph, architecture, wrapped)
    has_header = any(file.endswith(f"/{_MATMUL_HEADER}") for file in source.files())
    for kernel in kernels:
        found += _kernel_errors(kernel, graph)
        if architecture == rules.A3 and not has_header:
            found += [(kernel, error) for error in _wrapper_errors(kernel)]
    lines: dict[str, str] = {}
    for function, error in found:
        start = f"{place(error.location)}: {error.rule}"
        lines.setdefault(start, f"{start}: {error.text}{''.join(_callers(function))}")
    return list(lines.values())


def _follow(
    roots: list[Function], known: dict[Cursor, Function], graph: CallGraph, architecture: int, wrapped: bool
) -> Iterator[tuple[Function, Error]]:
    pending = roots[::-1]
    while pending:
        if (function := pending.pop()) in graph:
            continue
        graph[function] = []
        errors = [*rules.signature_errors(function, wrapped), *rules.body_errors(function, architecture)]
        for call in function.calls:
            cursor = call.callee.get_definition() or call.callee
            if (callee := known.get(cursor)) is None:
                callee = known[cursor] = Function(cursor)
            if callee.is_twins or _is_folded(call, callee):
                continue
            if callee.caller is None and callee not in graph and callee.qualifier != "__global__":
                callee.caller, callee.called_at = function, call.location
            if error := rules.call_error(function, call, callee, architecture):
                errors.append(error)
            elif callee.qualifier or callee.runs_with_caller:
                pending.append(callee)
                if call.generated:
                    graph[function].append((call, callee))
        yield from ((function, error) for error in errors)


def _is_folded(call: Call, callee: Function) -> bool:
    # A constructor that the compiler writes is constexpr, whatever the defaults of its members are.
    if call.node is None or callee.cursor.is_default_method():
        return False
    return callee.is_constexpr and call.node.is_folded


def _kernel_errors(kernel: Function, graph: CallGraph) -> Iterator[tuple[Function, Error]]:
    callees: dict[Function, list[Function]] = {}
    pending = [kernel]
    while pending:
        if (function := pending.pop()) not in callees:
            callees[function] = [callee for _, callee in graph[function]]
            pending += callees[function]
            yield from ((function, error) for error in rules.generated_code_errors(function))
    try:
        innermost_first = list(graphlib.TopologicalSorter(callees).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        call = next(call for call, callee in graph[cycle[-2]] if callee is cycle[-1])
        text = " calls ".join(function.name for function in cycle)
        yield cycle[-2], Error(call.location, "recursion", text)
        return
    deepest: dict[Function, tuple[Local, ...]] = {}
    for function in innermost_first:
        stacks = [step.stack for step in function.steps if step.generated]
        stacks += [call.stack + deepest[callee] for call, callee in graph[function]]
        # A vector function keeps its variables in registers, and spills them to the UB.
        deepest[function] = (
            () if function.space in rules.VECTOR_SPACES else max(stacks, key=_size, default=())
        )
    if _size(stack := deepest[kernel]) > STACK_BYTES:
        largest = max(stack, key=lambda local: local.size)
        text = f"{kernel.name} needs {_size(stack)} bytes of {STACK_BYTES}, {largest.size} for {largest.name}"
        yield kernel, Error(largest.location, "stack", text)


def _wrapper_errors(kernel: Function) -> Iterator[Error]:
    # The twin's KERNEL_TASK_TYPE puts the type into a constant, which is not among the function's steps.
    for cursor in descendants(kernel.cursor):
        if cursor.kind == CursorKind.DECL_REF_EXPR and cursor.spelling in _MIXED:
            text = f'on A3 CANN\'s wrapper calls matmul::clearWorkspace; include "{_MATMUL_HEADER}"'
            yield Error(cursor.location, "mixed kernel", text)


def _size(stack: tuple[Local, ...]) -> int:
    return sum(local.size for local in stack)


def _callers(function: Function) -> Iterator[str]:
    while function.caller is not None and function.called_at is not None:
        yield f"\n  from {place(function.called_at)}"
        function = function.caller
