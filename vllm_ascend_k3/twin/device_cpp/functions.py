"""What a function runs: its nodes, the functions that it calls, and the variables that it holds meanwhile."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from clang.cindex import Cursor, CursorKind, SourceLocation, Type, TypeKind

from vllm_ascend_k3.twin.device_cpp.syntax import (
    CASTS,
    FUNCTIONS,
    VARIABLES,
    Node,
    element,
    has_constant_value,
    is_const,
    is_constexpr,
    is_static,
    is_twins,
    qualifiers,
)

# Of a function's qualifiers, the first of these counts.
_QUALIFIERS = ("__global__", "__simd_vf__", "__simd_callee__", "__callee__", "__aicore__")


class Local(NamedTuple):
    """An object on the stack."""

    size: int
    name: str
    location: SourceLocation


class Step(NamedTuple):
    node: Node
    stack: tuple[Local, ...]
    # False under an `if` whose condition is known to fail. The compiler reads that code and then drops it.
    generated: bool


class Call(NamedTuple):
    """Also where only the function's address is taken. `node` is None for a call that is not written."""

    callee: Cursor
    location: SourceLocation
    stack: tuple[Local, ...] = ()
    generated: bool = True
    node: Node | None = None


class Function:
    """`caller` is the first function found to call it, at `called_at`."""

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self.caller: Function | None = None
        self.called_at: SourceLocation | None = None
        self.name: str = cursor.spelling
        self.is_twins = is_twins(cursor.location)
        # The vendor's pages ask for a qualifier on a lambda, but its own CATLASS has lambdas without one.
        self.is_lambda = cursor.semantic_parent.spelling.startswith("(lambda at ")

    @functools.cached_property
    def is_constexpr(self) -> bool:
        return is_constexpr(self.cursor)

    @functools.cached_property
    def qualifier(self) -> str | None:
        """None for a host function."""
        given = qualifiers(self.cursor)
        return next((name for name in _QUALIFIERS if name in given), None)

    @functools.cached_property
    def runs_with_caller(self) -> bool:
        """A lambda, or a member that the compiler writes, needs no qualifier."""
        return self.qualifier is None and (
            self.is_lambda or self._is_inherited or self.cursor.is_default_method()
        )

    @functools.cached_property
    def _is_inherited(self) -> bool:
        """A constructor from `using Base::Base`, which keeps the name of the base."""
        if self.cursor.kind != CursorKind.CONSTRUCTOR or self.cursor.is_default_method():
            return False
        return self.name.partition("<")[0] != self.cursor.semantic_parent.spelling

    @property
    def space(self) -> str | None:
        """Its qualifier, or the one that it takes from its caller."""
        return self.caller.space if self.runs_with_caller and self.caller else self.qualifier

    @functools.cached_property
    def steps(self) -> list[Step]:
        """Each node of its body, in the order of the source."""
        roots = Node(self.cursor).children + [Node(value) for value in self._member_defaults()]
        steps = []
        # The statements of a block share a list of its variables, which grows as they are declared.
        stack: list[Local] = []
        pending = [(node, stack, True) for node in reversed(roots)]
        while pending:
            node, stack, generated = pending.pop()
            if node.kind in VARIABLES:
                stack += self._local(node)
                if node.children and is_constexpr(node.cursor):
                    continue
            elif node.kind != CursorKind.DECL_STMT and not node.is_expression:
                stack = list(stack)
            elif node.kind == CursorKind.CALL_EXPR and (temporary := _temporary(node)):
                stack = [*stack, temporary]
            steps.append(Step(node, tuple(stack), generated))
            dropped = _dropped_branch(node)
            pending += [(child, stack, generated and child is not dropped) for child in node.children[::-1]]
        return steps

    @functools.cached_property
    def calls(self) -> list[Call]:
        calls = [Call(callee, self.cursor.location) for callee in self._member_calls()]
        for node, stack, generated in self.steps:
            if (target := node.referenced) is None and not makes_object(node):
                continue
            location = node.location
            if target is not None and target.kind in FUNCTIONS:
                calls.append(Call(target, location, stack, generated, node))
            if makes_object(node):
                destructors = _methods(element(node.type), _is_destructor)
                calls += [Call(each, location, stack, generated, node) for each in destructors]
            # libclang hides a range's begin(), but shows the variable that holds its result.
            if target is not None and target.kind == CursorKind.VAR_DECL and target.spelling[:7] == "__begin":
                begin = Node(target).children[0].written
                if begin.kind == CursorKind.CALL_EXPR and begin.cursor.referenced is not None:
                    calls.append(Call(begin.cursor.referenced, location, stack, generated))
        return calls

    def _local(self, variable: Node) -> list[Local]:
        cursor, type_ = variable.cursor, variable.type
        if type_.kind not in (TypeKind.RECORD, TypeKind.CONSTANTARRAY) or is_static(cursor):
            return []
        # The compiler puts a table among the constants, and builds a result in its caller's variable.
        is_table = is_const(cursor) and has_constant_value(cursor)
        if is_table or type_ == self.cursor.result_type.get_canonical():
            return []
        return [Local(type_.get_size(), cursor.spelling, cursor.location)]

    def _unwritten_members(self) -> Iterator[Cursor]:
        """The bases and fields of its class that its list of initializers does not name."""
        owner = self.cursor.semantic_parent
        if owner.kind == CursorKind.UNION_DECL:
            return
        children = list(self.cursor.get_children())
        fields = {child.spelling for child in children if child.kind == CursorKind.MEMBER_REF}
        built = [child.type.get_canonical() for child in children if child.kind.is_expression()]
        if owner.type.get_canonical() in built:  # it delegates to another constructor
            return
        yield from (base for base in owner.type.get_bases() if base.type.get_canonical() not in built)
        yield from (field for field in owner.type.get_fields() if field.spelling not in fields)

    def _member_defaults(self) -> Iterator[Cursor]:
        if self.cursor.kind == CursorKind.CONSTRUCTOR and not self._copies_members():
            yield from filter(None, map(_default_value, self._unwritten_members()))

    def _member_calls(self) -> Iterator[Cursor]:
        """The constructors, destructors and assignments of its class's members, which the compiler adds."""
        same_kind = self._copies_members()
        if self.cursor.kind == CursorKind.DESTRUCTOR:
            same_kind = _is_destructor
        elif self.cursor.kind != CursorKind.CONSTRUCTOR and not same_kind:
            return
        for member in self._unwritten_members():
            type_ = element(member.type)
            if self._is_inherited and member.kind != CursorKind.FIELD_DECL:
                yield from _methods(type_, lambda method: method.displayname == self.cursor.displayname)
            elif same_kind or _default_value(member) is None:
                yield from _methods(type_, same_kind or Cursor.is_default_constructor)

    def _copies_members(self) -> Callable[[Cursor], bool] | None:
        kinds = (
            Cursor.is_copy_constructor,
            Cursor.is_move_constructor,
            Cursor.is_copy_assignment_operator_method,
            Cursor.is_move_assignment_operator_method,
        )
        return next((kind for kind in kinds if self.cursor.is_default_method() and kind(self.cursor)), None)


def makes_object(node: Node) -> bool:
    if node.kind == CursorKind.INIT_LIST_EXPR:
        return element(node.type).kind == TypeKind.RECORD
    return node.kind == CursorKind.CALL_EXPR and node.referenced is not None


def _methods(type_: Type, wanted: Callable[[Cursor], bool]) -> list[Cursor]:
    if type_.kind != TypeKind.RECORD or is_twins(type_.get_declaration().location):
        return []
    return [method for method in type_.get_methods() if wanted(method) and not method.is_deleted_method()]


def _is_destructor(method: Cursor) -> bool:
    return method.kind == CursorKind.DESTRUCTOR


def _default_value(member: Cursor) -> Cursor | None:
    # A field's children are an array's bounds and a template's arguments, and then its default.
    values = [child for child in member.get_children() if child.kind.is_expression()]
    if member.kind == CursorKind.FIELD_DECL and values and values[-1].extent.end == member.extent.end:
        return values[-1]
    return None


def _temporary(call: Node) -> Local | None:
    """The object in `Kernel(...).Run()`."""
    if not call.children or call.children[0].kind != CursorKind.MEMBER_REF_EXPR:
        return None
    owner = call.children[0]
    while owner.children and (owner is call.children[0] or owner.kind in CASTS):
        owner = owner.children[-1].written
    if makes_object(owner):
        return Local(owner.type.get_size(), owner.type.spelling, owner.cursor.location)
    return None


def _dropped_branch(node: Node) -> Node | None:
    if node.kind != CursorKind.IF_STMT or not node.children or node.children[0].value is None:
        return None
    index = 2 if node.children[0].value else 1
    return node.children[index] if index < len(node.children) else None
