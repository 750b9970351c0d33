"""A kernel's syntax tree, as clang reads it with the qualifiers of twin/qualifiers.h."""

import ctypes
import functools
import re
import weakref
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

from clang import cindex
from clang.cindex import Cursor, CursorKind, Diagnostic, SourceLocation, Type, TypeKind

from vllm_ascend_k3.twin.compiler import cached, system_folders
from vllm_ascend_k3.twin.device_cpp import LIBCLANG
from vllm_ascend_k3.twin.installation import HEADERS

ADDRESS_SPACES = {1: "__gm__", 2: "__ubuf__"}
FUNCTIONS = {
    CursorKind.FUNCTION_DECL,
    CursorKind.CXX_METHOD,
    CursorKind.CONSTRUCTOR,
    CursorKind.DESTRUCTOR,
    CursorKind.CONVERSION_FUNCTION,
}
VARIABLES = {CursorKind.VAR_DECL, CursorKind.PARM_DECL}
REFERENCES = {CursorKind.DECL_REF_EXPR, CursorKind.MEMBER_REF_EXPR}
CASTS = {CursorKind.CSTYLE_CAST_EXPR, CursorKind.CXX_STATIC_CAST_EXPR, CursorKind.CXX_FUNCTIONAL_CAST_EXPR}
# libclang does not tell an implicit conversion from the other nodes that stand for no text.
IMPLICIT = CursorKind.UNEXPOSED_EXPR

SCOPES = {
    CursorKind.NAMESPACE,
    CursorKind.LINKAGE_SPEC,
    CursorKind.STRUCT_DECL,
    CursorKind.CLASS_DECL,
    CursorKind.UNION_DECL,
}
_UNEVALUATED = {CursorKind.CXX_UNARY_EXPR, CursorKind.CONCEPT_SPECIALIZATION_EXPR, CursorKind.REQUIRES_EXPR}
# The device's compiler is clang 15, which has none of the errors that later versions made of warnings.
_WARNINGS = ("-Wno-everything", "-Werror=c++11-narrowing", "-Wno-c++11-narrowing-const-reference")
_FLAGS = ("-std=c++20", "-DTWIN_DEVICE_CPP", *_WARNINGS)
# The twin's headers include these, which would take most of the time.
_STANDARD_HEADERS = "#include <map>\n#include <string>\n#include <vector>\n"


@functools.cache
def _library() -> ctypes.CDLL:
    """libclang, with the functions that its Python bindings leave out."""
    library = cindex.conf.lib
    for name, result, argument in (
        ("clang_Cursor_Evaluate", ctypes.c_void_p, Cursor),
        ("clang_EvalResult_getAsLongLong", ctypes.c_longlong, ctypes.c_void_p),
        ("clang_EvalResult_dispose", None, ctypes.c_void_p),
        ("clang_Cursor_getVarDeclInitializer", Cursor, Cursor),
        ("clang_Cursor_hasVarDeclGlobalStorage", ctypes.c_int, Cursor),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, [argument]
    return library


def _parse(text: str, flags: Sequence[str]) -> cindex.TranslationUnit:
    arguments = [*_FLAGS, *flags, "-nostdinc++"]
    for folder in system_folders():
        # clang's own headers must come before those of g++ that have their names.
        arguments += ["-isystem" if "/c++/" in folder else "-idirafter", folder]
    return cindex.Index.create(excludeDecls=True).parse("<kernel>", arguments, [("<kernel>", text)])


def _precompile(header: Path) -> list[str]:
    unit = _parse(_STANDARD_HEADERS, ["-xc++-header"])
    unit.save(header)
    return sorted({inclusion.include.name for inclusion in unit.get_includes()})


class Source:
    """One translation unit."""

    def __init__(self, text: str, flags: Sequence[str]) -> None:
        header = cached((version(LIBCLANG), _STANDARD_HEADERS, _FLAGS), ".pch", _precompile)
        # The cache has compared the headers' contents. clang would compare their times.
        self._unit = _parse(
            text, ["-xc++", *flags, "-include-pch", str(header), "-Xclang", "-fno-validate-pch"]
        )

    def files(self) -> list[str]:
        """Those that it includes, without the system's."""
        files = {inclusion.include.name: inclusion.include for inclusion in self._unit.get_includes()}
        start = functools.partial(SourceLocation.from_offset, self._unit, offset=0)
        return [name for name, file in files.items() if not start(file).is_in_system_header]

    def errors(self) -> list[str]:
        return [_describe(each) for each in self._unit.diagnostics if each.severity >= Diagnostic.Error]

    def declarations(self) -> Iterator[Cursor]:
        """Those at the outermost level."""
        return self._unit.cursor.get_children()

    def functions(self) -> Iterator[Cursor]:
        """The definitions in the user's files, without the templates."""
        pending = list(self._unit.cursor.get_children())[::-1]
        while pending:
            cursor = pending.pop()
            if not is_users(cursor.location):
                continue
            if cursor.kind in SCOPES:
                pending += list(cursor.get_children())[::-1]
            elif cursor.kind in FUNCTIONS and cursor.is_definition() and not _is_in_template(cursor):
                yield cursor


def _describe(error: Diagnostic) -> str:
    # An error in one of the twin's templates belongs to the line that instantiated it.
    notes = [note for note in error.children if not note.spelling.startswith("in file included from")]
    first = next((each for each in (error, *notes) if is_users(each.location)), error)
    lines = [error.spelling, *(f"  {place(note.location)}: {note.spelling}" for note in notes)]
    text = "\n".join(lines)
    for number, name in ADDRESS_SPACES.items():
        text = text.replace(f"__attribute__((address_space({number})))", name)
        text = text.replace(f"address space '{number}'", f"address space {name}")
    rule = "address space" if re.search("address space|__gm__|__ubuf__", text) else "C++"
    return f"{place(first.location)}: {'narrowing' if 'narrowing' in error.option else rule}: {text}"


def _is_in_template(function: Cursor) -> bool:
    """Such as a member of a class template that is defined outside of its class."""
    scope = function.semantic_parent
    while scope.kind in SCOPES:
        scope = scope.semantic_parent
    return scope.kind != CursorKind.TRANSLATION_UNIT


def place(location: SourceLocation) -> str:
    return f"{location.file or '<options>'}:{location.line}"


def is_twins(location: SourceLocation) -> bool:
    return location.file is not None and location.file.name.startswith(f"{HEADERS}/")


def is_users(location: SourceLocation) -> bool:
    return location.file is not None and not location.is_in_system_header and not is_twins(location)


def descendants(cursor: Cursor) -> Iterator[Cursor]:
    """With itself. Unlike `walk_preorder` it takes a tree of any depth."""
    pending = [cursor]
    while pending:
        yield (cursor := pending.pop())
        pending += cursor.get_children()


def qualifiers(function: Cursor) -> set[str]:
    return {child.spelling for child in function.get_children() if child.kind == CursorKind.ANNOTATE_ATTR}


def is_constexpr(declaration: Cursor) -> bool:
    # libclang has no query for it. The printed form has its macros expanded.
    policy = cindex.PrintingPolicy.create(declaration)
    for option in ("TerseOutput", "SuppressInitializers"):
        policy.set_property(cindex.PrintingPolicyProperty[option], True)
    return re.search(r"\b(constexpr|consteval)\b", declaration.pretty_printed(policy)) is not None


def is_const(variable: Cursor) -> bool:
    return variable.type.get_canonical().is_const_qualified()


def is_static(variable: Cursor) -> bool:
    return _library().clang_Cursor_hasVarDeclGlobalStorage(variable) == 1


def initializer(variable: Cursor) -> Cursor | None:
    return Cursor.from_result(_library().clang_Cursor_getVarDeclInitializer(variable), variable)


def kind_of(type_: Type) -> TypeKind:
    # libclang has a kind for __bf16, and does not use it.
    unnamed = type_.kind == TypeKind.UNEXPOSED and type_.spelling.endswith("__bf16")
    return TypeKind.BFLOAT16 if unnamed else type_.kind


def element(type_: Type) -> Type:
    """The type itself, or what an array holds."""
    type_ = type_.get_canonical()
    while type_.kind in (TypeKind.CONSTANTARRAY, TypeKind.INCOMPLETEARRAY):
        type_ = type_.element_type
    return type_


class Node:
    """A statement, an expression or a local variable. Unlike a cursor it knows its parent."""

    def __init__(self, cursor: Cursor, parent: "Node | None" = None) -> None:
        self.cursor, self.kind = cursor, cursor.kind
        # A cycle would keep clang's whole tree in memory.
        self._parent = parent and weakref.ref(parent)

    @property
    def parent(self) -> "Node | None":
        return self._parent() if self._parent else None

    @functools.cached_property
    def type(self) -> Type:
        return self.cursor.type.get_canonical()

    @functools.cached_property
    def referenced(self) -> Cursor | None:
        """What a name stands for, or the constructor that makes an object."""
        if self.kind in REFERENCES:
            return self.cursor.referenced
        if self.kind == CursorKind.CALL_EXPR and self.type.kind in (TypeKind.RECORD, TypeKind.CONSTANTARRAY):
            callee = self.cursor.referenced
            return callee if callee is not None and callee.kind == CursorKind.CONSTRUCTOR else None
        return None

    @functools.cached_property
    def children(self) -> list["Node"]:
        """Those that may run. A lambda's body runs where it is called."""
        if self.kind in _UNEVALUATED:
            return []
        if self.kind in VARIABLES:
            value = initializer(self.cursor)
            return [] if value is None else [Node(value, self)]
        nodes = [Node(cursor, self) for cursor in self.cursor.get_children()]
        if self.kind == CursorKind.LAMBDA_EXPR:
            return [node for node in nodes if _is_expression(node.kind)]
        return [node for node in nodes if _runs(node.kind)]

    @property
    def location(self) -> SourceLocation:
        """A call that is not written, such as a conversion's, takes the place of what holds it."""
        location = self.cursor.location
        return self.parent.location if location.file is None and self.parent else location

    @property
    def is_expression(self) -> bool:
        return _is_expression(self.kind)

    @property
    def written(self) -> "Node":
        """The expression without the conversions that the compiler put around it."""
        node = self
        while node.kind in (IMPLICIT, CursorKind.PAREN_EXPR) and len(node.children) == 1:
            node = node.children[0]
        return node

    @functools.cached_property
    def value(self) -> int | None:
        """None unless it is a number that the compiler knows. Only an integer's value is meaningful."""
        result = _library().clang_Cursor_Evaluate(self.cursor) if self.is_expression else None
        if not result:
            return None
        value = _library().clang_EvalResult_getAsLongLong(result)
        _library().clang_EvalResult_dispose(result)
        return value

    @functools.cached_property
    def is_constant(self) -> bool:
        # libclang evaluates only numbers. An object or an address is constant if all of its parts are.
        if self.value is not None:
            return True
        if self.kind == CursorKind.CXX_THIS_EXPR or _is_number(self):
            return False
        if (target := self.referenced) is not None:
            if target.kind in VARIABLES:
                return is_const(target) and has_constant_value(target)
            if target.kind in FUNCTIONS and not (target.is_default_method() or is_constexpr(target)):
                return False
            # libclang leaves out a `this` that is not written.
            if self.kind == CursorKind.MEMBER_REF_EXPR and not self.children:
                return False
        return all(child.is_constant for child in self.children)

    @property
    def is_folded(self) -> bool:
        """Whether the compiler computes it, alone or as a part of a larger expression."""
        node: Node | None = self
        while node is not None and node.is_expression:
            # A function's name is constant even if its call is not.
            if (node.kind == CursorKind.CALL_EXPR or _is_number(node)) and node.is_constant:
                return True
            node = node.parent
        return False


def has_constant_value(variable: Cursor) -> bool:
    """Whether its first value is known at compile time."""
    if variable.kind == CursorKind.PARM_DECL:
        return False
    if is_constexpr(variable):
        return True
    value = initializer(variable) or initializer(variable.get_definition() or variable)
    return value is not None and Node(value).is_constant


def _is_number(node: Node) -> bool:
    kind = kind_of(node.type)
    integer_or_float = TypeKind.BOOL.value <= kind.value <= TypeKind.LONGDOUBLE.value
    return integer_or_float or kind in (TypeKind.FLOAT16, TypeKind.BFLOAT16, TypeKind.ENUM)


@functools.cache
def _is_expression(kind: CursorKind) -> bool:
    return kind.is_expression() or kind == CursorKind.BUILTIN_BIT_CAST_EXPR


@functools.cache
def _runs(kind: CursorKind) -> bool:
    # A structured binding is an unexposed declaration.
    return kind.is_expression() or kind.is_statement() or kind in (*VARIABLES, CursorKind.UNEXPOSED_DECL)
