"""The rules that one function can break. Each yields the place, the rule's name, and what is wrong."""

from collections.abc import Iterator
from typing import NamedTuple

from clang.cindex import Cursor, CursorKind, SourceLocation, TLSKind, Type, TypeKind

from vllm_ascend_k3.twin.device_cpp.functions import Call, Function, makes_object
from vllm_ascend_k3.twin.device_cpp.syntax import (
    ADDRESS_SPACES,
    CASTS,
    IMPLICIT,
    SCOPES,
    Node,
    descendants,
    element,
    has_constant_value,
    initializer,
    is_const,
    is_static,
    is_twins,
    is_users,
    kind_of,
)

A3, A5 = 2201, 3510
VECTOR_SPACES = {"__simd_vf__", "__simd_callee__"}

_DOUBLES = {TypeKind.DOUBLE, TypeKind.LONGDOUBLE}
_FLOATS = {TypeKind.FLOAT, TypeKind.FLOAT16, TypeKind.BFLOAT16}
_UNSIGNED = {TypeKind.UCHAR, TypeKind.USHORT, TypeKind.UINT, TypeKind.ULONG, TypeKind.ULONGLONG}
_POINTERS = {TypeKind.POINTER, TypeKind.LVALUEREFERENCE, TypeKind.RVALUEREFERENCE}
_OPERATORS = {CursorKind.BINARY_OPERATOR, CursorKind.COMPOUND_ASSIGNMENT_OPERATOR}
_GLOBAL_SCOPES = {CursorKind.TRANSLATION_UNIT, *SCOPES}
_DOUBLE = "double", "the device does not compute in double; use float, and write 0.5f for 0.5"
_FORBIDDEN = {
    CursorKind.CXX_NEW_EXPR: ("heap", "the device has no `new`"),
    CursorKind.CXX_DELETE_EXPR: ("heap", "the device has no `delete`"),
    CursorKind.CXX_THROW_EXPR: ("exception", "the device has no `throw`"),
    CursorKind.CXX_TRY_STMT: ("exception", "the device has no `try`"),
    CursorKind.CXX_TYPEID_EXPR: ("RTTI", "the device has no `typeid`"),
    CursorKind.CXX_DYNAMIC_CAST_EXPR: ("RTTI", "the device has no `dynamic_cast`"),
}
# The device has its own functions of these names, without `std::`. The last is what `assert` calls.
_BUILT_IN = {"abs", "max", "min", "sqrt", "printf", "__assert_fail"}


class Error(NamedTuple):
    location: SourceLocation
    rule: str
    text: str


def signature_errors(function: Function, wrapped: bool) -> Iterator[Error]:
    cursor, name = function.cursor, function.name
    result = cursor.result_type.get_canonical()
    if result.get_address_space():
        yield Error(cursor.location, "address space", f"{name} returns a value that has an address space")
    if function.qualifier not in ("__global__", "__simd_vf__"):
        return
    rule = "kernel" if function.qualifier == "__global__" else "vector function"
    if result.kind != TypeKind.VOID:
        yield Error(cursor.location, rule, f"{name} must return void")
    if cursor.kind == CursorKind.CXX_METHOD and (rule == "kernel" or not cursor.is_static_method()):
        yield Error(cursor.location, rule, f"{name} must not be a member function")
    for parameter in cursor.get_arguments():
        type_ = parameter.type.get_canonical()
        if type_.kind not in _POINTERS:
            continue
        if type_.kind != TypeKind.POINTER:
            yield Error(parameter.location, rule, f"{name} must not take a reference")
        elif rule == "vector function" and _address_space(type_) != "__ubuf__":
            yield Error(parameter.location, rule, f"each pointer that {name} takes must be __ubuf__")
        elif rule == "kernel" and _address_space(type_) not in ("__gm__", "__gm__" if wrapped else None):
            yield Error(parameter.location, "address space", f"each pointer that {name} takes must be __gm__")


def body_errors(function: Function, architecture: int) -> Iterator[Error]:
    for node, _, _ in function.steps:
        for rule, text in _node_errors(node, function, architecture):
            if rule == "virtual" or not node.is_folded:
                yield Error(node.location, rule, text)


def generated_code_errors(function: Function) -> Iterator[Error]:
    """These come from the compiler's back end, so only in code that a kernel can reach."""
    for node, _, generated in function.steps:
        if generated and function.space not in VECTOR_SPACES and (conversion := _conversion(node)):
            kinds = set(map(kind_of, conversion))
            if kinds == {TypeKind.BFLOAT16, TypeKind.FLOAT} and not node.is_folded:
                text = "the scalar unit does not convert it; use ToFloat or ToBfloat16"
                yield Error(node.location, "bfloat16", text)


def call_error(caller: Function, call: Call, callee: Function, architecture: int) -> Error | None:
    def error(rule: str, text: str) -> Error:
        return Error(call.location, rule, text)

    if callee.is_twins or callee.runs_with_caller or _is_built_in(call):
        return None
    if callee.qualifier == "__global__":
        return error("kernel", f"{callee.name} is a kernel, which only the host may launch")
    if callee.qualifier is None:
        why = "lacks __aicore__" if is_users(callee.cursor.location) else "belongs to the standard library"
        return error("host function", f"{callee.name} {why}")
    if _is_launched(call) and callee.qualifier != "__simd_vf__":
        return error("vector function", f"asc_vf_call needs {callee.name} to be __simd_vf__")
    if callee.qualifier == "__callee__" or (callee.is_constexpr and callee.qualifier == "__aicore__"):
        return None
    if caller.space == "__callee__" or (caller.space in VECTOR_SPACES) != (
        callee.qualifier == "__simd_callee__"
    ):
        text = f"{caller.name} is {caller.space}, and cannot call {callee.name}, which is {callee.qualifier}"
        return error("vector function", text)
    if architecture == A5 and caller.qualifier == "__aicore__" and caller.is_constexpr:
        return error("constexpr", f"{caller.name} is constexpr, so on A5 {callee.name} must be too")
    return None


def _node_errors(node: Node, function: Function, architecture: int) -> Iterator[tuple[str, str]]:
    if node.kind in _FORBIDDEN:
        yield _FORBIDDEN[node.kind]
    elif node.kind in _OPERATORS or node.kind == CursorKind.UNARY_OPERATOR:
        yield from _arithmetic_errors(node, architecture)
    elif conversion := _conversion(node):
        yield from _conversion_errors(node, *conversion, architecture)
    elif node.kind == CursorKind.VAR_DECL:
        yield from _declaration_errors(node, function)
    elif makes_object(node):
        yield from _class_errors(element(node.type))
    elif node.referenced is not None and node.referenced.kind == CursorKind.VAR_DECL:
        yield from _global_errors(node)


def _arithmetic_errors(node: Node, architecture: int) -> Iterator[tuple[str, str]]:
    if node.kind == CursorKind.UNARY_OPERATOR:
        # Not `*` or `&`, which only read or write.
        computes = node.children[0].type.kind == node.type.kind
    else:
        computes = node.cursor.binary_operator.name not in ("Assign", "Comma", "PtrMemD", "PtrMemI")
    kinds = {operand.type.kind for operand in node.children} if computes else set()
    if kinds & _DOUBLES:
        yield _DOUBLE
    elif architecture == A3 and kinds == {TypeKind.FLOAT16} and node.kind in _OPERATORS:
        yield "half", "A3's scalar unit does not compute in half; cast to float first"


def _conversion(node: Node) -> tuple[Type, Type] | None:
    """From which type to which, if the node is a cast."""
    if node.kind in CASTS and node.children:
        return node.children[-1].written.type, node.type
    if node.kind == IMPLICIT and len(node.children) == 1:
        return node.children[0].type, node.type
    return None


def _conversion_errors(
    node: Node, source: Type, target: Type, architecture: int
) -> Iterator[tuple[str, str]]:
    kinds = {kind_of(source), kind_of(target)}
    if len(kinds) == 2 and kinds & _DOUBLES and TypeKind.VOID not in kinds and not _needs_no_double(node):
        yield _DOUBLE
    if node.kind == IMPLICIT:
        return
    # The vendor's own code for A3 converts implicitly, as in `1.0f / count`.
    unsigned = kinds & _UNSIGNED or source.kind == TypeKind.BOOL
    if architecture == A3 and unsigned and kinds & _FLOATS:
        yield "unsigned cast", "A3 has no cast between unsigned and floating types; go through int32_t"
    # clang refuses the other ways to lose an address space.
    if source.kind == target.kind == TypeKind.POINTER:
        before, after = _address_space(source), _address_space(target)
        if before and before != after:
            yield "address space", f"the cast drops {before}"


def _declaration_errors(node: Node, function: Function) -> Iterator[tuple[str, str]]:
    variable = node.cursor
    if not is_static(variable):
        return
    if variable.tls_kind != TLSKind.NONE:
        yield "thread_local", "the device has no threads' storage"
    elif function.space in VECTOR_SPACES and not is_const(variable):
        yield "static", f"a vector function cannot have the static variable {variable.spelling}"
    elif node.children and not has_constant_value(variable):
        yield "static", f"the first value of {variable.spelling} must be a constant"


def _global_errors(node: Node) -> Iterator[tuple[str, str]]:
    variable = node.referenced
    assert variable is not None
    if not is_static(variable) or variable.semantic_parent.kind not in _GLOBAL_SCOPES:
        return
    type_ = variable.type.get_canonical()
    if is_twins(variable.location) or type_.get_address_space() or element(type_).get_address_space():
        return
    if variable.tls_kind != TLSKind.NONE:
        yield "thread_local", "the device has no threads' storage"
    elif not (node.is_constant or (is_const(variable) and _needs_no_call(variable))):
        yield "host variable", f"{variable.spelling} is neither __gm__ nor a constant that this file defines"


def _needs_no_call(variable: Cursor) -> bool:
    """The device also takes what is no constant expression, such as `*(float*)&kBits`."""
    value = initializer(variable)
    return value is not None and all(each.kind != CursorKind.CALL_EXPR for each in descendants(value))


def _class_errors(type_: Type) -> Iterator[tuple[str, str]]:
    if type_.kind != TypeKind.RECORD or not is_users(type_.get_declaration().location):
        return
    if any(method.is_virtual_method() for method in type_.get_methods()):
        yield "virtual", f"{type_.spelling} has a virtual function"
    for base in type_.get_bases():
        if base.is_virtual_base():
            yield "virtual", f"{type_.spelling} has a virtual base"
        yield from _class_errors(element(base.type))
    for field in type_.get_fields():
        yield from _class_errors(element(field.type))


def _address_space(pointer: Type) -> str | None:
    return ADDRESS_SPACES.get(pointer.get_pointee().get_address_space())


def _is_built_in(call: Call) -> bool:
    name = call.callee.spelling
    if name.startswith("__builtin_"):
        return True
    # These two are only casts, and the vendor's Matmul uses the second. The algorithm `move` takes more.
    if name in ("move", "forward") and not is_users(call.callee.location):
        return len(list(call.callee.get_arguments())) == 1
    if name not in _BUILT_IN or is_users(call.callee.location) or call.node is None:
        return False
    return call.node.kind == CursorKind.DECL_REF_EXPR and not any(
        child.kind in (CursorKind.NAMESPACE_REF, CursorKind.TYPE_REF, CursorKind.TEMPLATE_REF)
        for child in call.node.cursor.get_children()
    )


def _is_launched(call: Call) -> bool:
    """Whether the function is the template argument of asc_vf_call."""
    node = call.node.parent if call.node else None
    while node is not None and node.kind in (IMPLICIT, CursorKind.UNARY_OPERATOR):
        node = node.parent
    return (
        node is not None and node.kind == CursorKind.DECL_REF_EXPR and node.cursor.spelling == "asc_vf_call"
    )


def _needs_no_double(conversion: Node) -> bool:
    """As in `float x = flag ? 1.0 : 0.0`, and where C passes a float to printf."""
    value, call = conversion.children[-1].written, conversion.parent
    if value.kind == CursorKind.CONDITIONAL_OPERATOR and all(arm.is_constant for arm in value.children[1:]):
        return True
    return call is not None and call.kind == CursorKind.CALL_EXPR and call.cursor.spelling == "printf"
