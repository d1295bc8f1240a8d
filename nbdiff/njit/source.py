"""What we read from a user's function: its syntax tree, its globals and its declared types."""

from __future__ import annotations

import ast
import dis
import inspect
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from nbdiff.njit.values import unsupported
from nbdiff.njit.vocabulary import REFUSED
from nbdiff.runtime.abi import declared_signatures

# The instructions whose arguments are the same whether a definition is compiled alone or in its module.
_TELLING = {
    "BINARY_OP", "COMPARE_OP", "UNARY_NEGATIVE", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_GLOBAL", "LOAD_DEREF",
    "LOAD_FAST", "STORE_FAST", "LOAD_ATTR", "LOAD_METHOD",
}  # fmt: skip


class Source:
    """A function as it was when we first met it."""

    def __init__(self, function: FunctionType, signatures: list[Any]) -> None:
        self.function, self.signatures = function, signatures
        self.code = code = function.__code__
        self.place = f"{code.co_filename}:{code.co_firstlineno}"
        self.parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        self.defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self.definition = self._parse()
        closure = {name: cell.cell_contents for name, cell in zip(code.co_freevars, function.__closure__ or ())}
        used = {"__name__", *(node.id for node in ast.walk(self.definition) if isinstance(node, ast.Name))}
        self.globals = {name: thing for name, thing in (function.__globals__ | closure).items() if name in used}
        self.copies: dict[Any, Any] = {}

    def _parse(self) -> ast.FunctionDef:
        name = self.code.co_name
        try:
            lines, first_line = inspect.getsourcelines(self.code)
            block: Any = ast.parse("if True:\n" + "".join(" " + line for line in lines))  # whatever its indentation
            definition = ast.increment_lineno(block, first_line - 2).body[0].body[0]
        except (OSError, SyntaxError):
            definition = None
        if not isinstance(definition, ast.FunctionDef):
            raise unsupported(f"{name}, which must be a `def` with its source in a file or a notebook cell", self.place)
        if definition.args.vararg or definition.args.kwarg:
            raise unsupported("a function with `*args` or `**kwargs`", self.place)
        definition.args = ast.arguments([], list(map(ast.arg, self.parameters)), None, [], [], None, [])
        definition.decorator_list, definition.returns = [], None
        for node in ast.walk(definition):
            if type(node) in REFUSED and node is not definition:
                raise unsupported(REFUSED[type(node)], self.place_of(node))
        if _outline(self.compile(definition)) != _outline(self.code):
            raise unsupported(f"{name}, whose file has changed since it was defined (define it again)", self.place)
        return definition

    def place_of(self, node: Any) -> str:
        return f"{self.code.co_filename}:{node.lineno}"

    def compile(self, definition: ast.FunctionDef) -> CodeType:
        module = compile(ast.fix_missing_locations(ast.Module([definition], [])), self.code.co_filename, "exec")
        return next(constant for constant in module.co_consts if inspect.iscode(constant))


def _outline(code: CodeType) -> list[str]:
    """The names, numbers and operators that a function uses, in order."""
    return [
        repr(step.argval)
        for step in dis.get_instructions(code)
        if step.opname in _TELLING and not (step.opname == "LOAD_CONST" and isinstance(step.argval, str | CodeType))
    ]


_known: WeakKeyDictionary[Any, Source] = WeakKeyDictionary()


def source_of(function: Any) -> Source:
    """For an `@njit` function, or a plain one of our library."""
    if function not in _known:
        _known[function] = Source(
            getattr(function, "py_func", function),
            declared_signatures(function) if hasattr(function, "py_func") else [],
        )
    return _known[function]
