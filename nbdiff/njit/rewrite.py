"""Rewrites an `@njit` function into a copy that works on traced numbers and takes the trail as its first argument.

Control flow, indexing and assignment stay as they are. Arithmetic is cut out into expressions, new float arrays are
made able to hold traced numbers, and every call is either one that we know, or is refused traced arguments.
"""

from __future__ import annotations

import ast
import builtins
import copy
import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numba.extending import is_jitted

from nbdiff.njit import library, values
from nbdiff.njit.expressions import Apply, Leaf, Number, Term, expression
from nbdiff.njit.values import by_type, constant_only, define, is_traced, unsupported
from nbdiff.njit.vocabulary import (
    COPIES,
    FLOAT_TYPES,
    METHODS,
    OF_THE_VALUE,
    OPERATORS,
    REFUSED,
    STAND_INS,
    VIEWS,
    is_complex,
    scalar_op,
)

TRAIL, ITSELF = "nbdiff_trail_", "nbdiff_itself_"
_UNKNOWN = object()


class _Rewriter(ast.NodeTransformer):
    def __init__(self, function: FunctionType, order: int, namespace: dict[str, Any], callers: tuple[Any, ...]) -> None:
        self.function, self.order, self.namespace, self.callers = function, order, namespace, (*callers, function)
        self.locals = {*function.__code__.co_varnames, *function.__code__.co_cellvars}

    def _place(self, node: Any) -> str:
        return f"{self.function.__code__.co_filename}:{node.lineno}"

    def _call(self, function: Any, *args: ast.expr, keywords: Sequence[ast.keyword] = ()) -> ast.expr:
        self.namespace[name := f"nbdiff_{len(self.namespace)}_"] = function
        return ast.Call(ast.Name(name, ast.Load()), list(args), list(keywords))

    def _with_trail(self, function: Any, *args: ast.expr, keywords: Sequence[ast.keyword] = ()) -> ast.expr:
        return self._call(function, ast.Name(TRAIL, ast.Load()), *args, keywords=keywords)

    def _resolve(self, node: ast.expr) -> Any:
        """The object that a global name, or a module's attribute, stands for."""
        if isinstance(node, ast.Name) and node.id not in self.locals:
            return self.namespace.get(node.id, getattr(builtins, node.id, _UNKNOWN))
        if isinstance(node, ast.Attribute) and isinstance(owner := self._resolve(node.value), ModuleType):
            return getattr(owner, node.attr, _UNKNOWN)
        return _UNKNOWN

    def _constant(self, node: ast.expr, what: str) -> ast.expr:
        if isinstance(node, ast.Starred):
            return ast.Starred(self._constant(node.value, what), node.ctx)
        if isinstance(node, ast.Constant) or self._resolve(node) is not _UNKNOWN:
            return self.visit(node)
        return self._call(constant_only(what, self._place(node)), self.visit(node))

    def _value(self, node: ast.expr) -> ast.expr:
        """An expression of which only the value counts."""
        if isinstance(node, ast.BoolOp):
            return ast.copy_location(ast.BoolOp(node.op, list(map(self._value, node.values))), node)
        is_plain = isinstance(node, ast.Constant | ast.Compare) or getattr(node, "attr", "") == "ndim"
        return self.visit(node) if is_plain else self._call(values.value, self.visit(node))

    def _index(self, node: Any) -> Any:
        """An integer expression, whose arithmetic can stay as it is."""
        if isinstance(node, ast.BinOp | ast.UnaryOp | ast.Tuple | ast.Slice) and not isinstance(
            getattr(node, "op", None), ast.Not
        ):
            for name, part in ast.iter_fields(node):
                setattr(node, name, list(map(self._index, part)) if isinstance(part, list) else self._index(part))
            return node
        return self.visit(node) if isinstance(node, ast.expr) else node

    def visit(self, node: Any) -> Any:
        if type(node) in REFUSED:
            raise unsupported(REFUSED[type(node)], self._place(node))
        if isinstance(node, ast.Constant | ast.Name | ast.Attribute):
            found = node.value if isinstance(node, ast.Constant) else self._resolve(node)
            if is_complex(found):
                raise unsupported("complex numbers", self._place(node))
        result = super().visit(node)
        return ast.copy_location(result, node) if hasattr(node, "lineno") else result

    # Arithmetic

    def _term(self, node: ast.expr, leaves: dict[Any, ast.expr]) -> Term:
        negated = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub)
        number = node.operand if negated else node  # type: ignore[attr-defined]
        if isinstance(number, ast.Constant) and type(number.value) in (int, float) and abs(number.value) < math.inf:  # type: ignore[arg-type]
            return Number("-" * negated + repr(number.value))
        if isinstance(node, ast.BinOp | ast.UnaryOp) and type(node.op) in OPERATORS:
            args = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.operand]
            return Apply(*OPERATORS[type(node.op)], tuple(self._term(arg, leaves) for arg in args))
        if op := self._op_of(node):
            return Apply(op, self._resolve(node.func), tuple(self._term(arg, leaves) for arg in node.args))  # type: ignore[attr-defined]
        key = node if any(isinstance(part, ast.Call) for part in ast.walk(node)) else ast.dump(node)
        leaves.setdefault(key, node)
        return Leaf(list(leaves).index(key))

    def _op_of(self, node: ast.expr) -> str | None:
        if not isinstance(node, ast.Call) or node.keywords or any(isinstance(arg, ast.Starred) for arg in node.args):
            return None
        return scalar_op(self._resolve(node.func), len(node.args))

    def _expression(self, node: ast.expr) -> ast.expr:
        leaves: dict[Any, ast.expr] = {}
        term = self._term(node, leaves)
        return self._with_trail(expression(term, self.order), *map(self.visit, leaves.values())) if leaves else node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        if isinstance(node.op, ast.MatMult):
            return self._with_trail(_from_library(np.dot, 2, self.order), self.visit(node.left), self.visit(node.right))
        return self._expression(node) if type(node.op) in OPERATORS else self.generic_visit(node)  # type: ignore[return-value]

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        return self._expression(node) if type(node.op) in OPERATORS else ast.UnaryOp(node.op, self._value(node.operand))

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        if any(isinstance(part, ast.Call) and is_jitted(self._resolve(part.func)) for part in ast.walk(node.target)):
            raise unsupported(
                "a call in the target of an augmented assignment (give its result a name first)", self._place(node)
            )
        old = copy.deepcopy(node.target)
        old.ctx = ast.Load()
        new = self.visit(ast.copy_location(ast.BinOp(old, node.op, node.value), node))
        if isinstance(node.target, ast.Name):
            new = self._call(values.assigned, ast.Name(node.target.id, ast.Load()), new)
        return ast.Assign([self.visit(node.target)], new)

    # Places where only the value counts

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        if all(isinstance(op, ast.Is | ast.IsNot) for op in node.ops):
            return self.generic_visit(node)  # type: ignore[return-value]
        return ast.Compare(self._value(node.left), node.ops, list(map(self._value, node.comparators)))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return ast.BoolOp(node.op, [self._constant(x, "`and` or `or` that picks a number") for x in node.values])

    def visit_If(self, node: Any) -> Any:
        test, node.test = self._value(node.test), ast.Constant(True)
        self.generic_visit(node)
        node.test = test
        return node

    visit_While = visit_IfExp = visit_Assert = visit_If

    def visit_comprehension(self, node: ast.comprehension) -> ast.comprehension:
        self.locals.update(part.id for part in ast.walk(node.target) if isinstance(part, ast.Name))
        return ast.comprehension(node.target, self.visit(node.iter), list(map(self._value, node.ifs)), 0)

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        return ast.Subscript(self.visit(node.value), self._index(node.slice), node.ctx)

    def visit_Raise(self, node: ast.Raise) -> ast.stmt:
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        if node.attr in ("real", "imag", "ctypes", "strides", "itemsize", "nbytes") and self._resolve(node) is _UNKNOWN:
            return ast.Attribute(self._constant(node.value, f"`.{node.attr}`"), node.attr, node.ctx)
        return self.generic_visit(node)  # type: ignore[return-value]

    # Calls

    def _literal_rows(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.List | ast.Tuple):
            return type(node)([self._literal_rows(item) for item in node.elts], ast.Load())
        return self._call(values.as_traced, self.visit(node))

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if self._op_of(node):
            return self._expression(node)
        function, args, keywords = self._resolve(node.func), node.args, node.keywords
        if function is _UNKNOWN and isinstance(node.func, ast.Attribute):
            if node.func.attr not in METHODS:
                return self._method(node, node.func)
            function, args = METHODS[node.func.attr], [node.func.value, *args]
        function, own = STAND_INS.get(function, function), self.function.__module__ == library.__name__
        if function is range:
            return self._call(range, *map(self._index, args))
        if function in OF_THE_VALUE or (own and function is np.real):
            given = list(map(self._value, args))
            return (
                given[0]
                if function is np.real
                else self._call(values.writable, self._call(function, *given, keywords=self._keywords(keywords)))
            )
        if function in FLOAT_TYPES and len(args) == 1:
            return self._call(values.as_float, self.visit(args[0]))
        if is_jitted(function) or (own and getattr(function, "__module__", "") == library.__name__):
            given, callee = list(map(self.visit, args)), getattr(function, "py_func", function)
            if callee is self.function:
                return ast.Call(
                    ast.Name(ITSELF, ast.Load()), [ast.Name(TRAIL, ast.Load()), *given], self._keywords(keywords)
                )
            return self._with_trail(
                rewritten(callee, self.order, self.callers), *given, keywords=self._keywords(keywords)
            )
        if function in library.LOOPS and _fits(library.LOOPS[function], args, keywords):
            given = [*args, *(keyword.value for keyword in keywords)]
            return self._with_trail(_from_library(function, len(given), self.order), *map(self.visit, given))
        if function in VIEWS or (isinstance(function, type) and issubclass(function, tuple)):
            return self._call(
                function, *map(self.visit, self._without_float_type(args)), keywords=self._keywords(keywords, True)
            )
        if function in COPIES:
            return self._copy(function, node)
        what = (
            f"`{ast.unparse(node.func)}` of a value that depends on the arguments, or of an array made in the function"
        )
        constants = [ast.keyword(keyword.arg, self._constant(keyword.value, what)) for keyword in keywords]
        given, callee = (
            [self._constant(arg, what) for arg in args],
            self.visit(node.func) if args is node.args else None,
        )
        call = ast.Call(callee, given, constants) if callee else self._call(function, *given, keywords=constants)
        return self._call(values.writable, call)

    def _is_float_type(self, node: ast.expr) -> bool:
        return any(self._resolve(node) is kind for kind in FLOAT_TYPES)

    def _without_float_type(self, args: Sequence[ast.expr]) -> list[ast.expr]:
        return [arg for arg in args if not self._is_float_type(arg)]

    def _keywords(self, keywords: Sequence[ast.keyword], drop_float_type: bool = False) -> list[ast.keyword]:
        kept = [keyword for keyword in keywords if not (drop_float_type and self._is_float_type(keyword.value))]
        return [ast.keyword(keyword.arg, self.visit(keyword.value)) for keyword in kept]

    def _copy(self, function: Any, node: ast.Call) -> ast.expr:
        """A function that only moves elements into a new array."""
        self.namespace[traced_type := "nbdiff_traced_type_"] = np.complex128

        def argument(arg: ast.expr) -> ast.expr:
            if self._is_float_type(arg):
                return ast.Name(traced_type, ast.Load())
            return (
                self._literal_rows(arg)
                if function is np.array and isinstance(arg, ast.List | ast.Tuple)
                else self.visit(arg)
            )

        args, keywords = list(map(argument, node.args)), [ast.keyword(x.arg, argument(x.value)) for x in node.keywords]
        if function in (np.zeros, np.ones) and len(args) == 1 and not keywords:
            return self._call(function, *args, ast.Name(traced_type, ast.Load()))
        if function is np.full_like:
            args[0] = self._call(values.writable, args[0])
        return self._call(values.writable, self._call(function, *args, keywords=keywords))

    def _method(self, node: ast.Call, method: ast.Attribute) -> ast.expr:
        if method.attr == "astype" and len(node.args) == 1:
            if self._is_float_type(node.args[0]):
                return self._call(values.as_float, self.visit(method.value))
            if isinstance(kind := self._resolve(node.args[0]), type) and np.dtype(kind).kind in "biu":
                return ast.Call(ast.Attribute(self._value(method.value), "astype", ast.Load()), node.args, [])
        moves = method.attr in ("reshape", "ravel", "transpose", "copy", "flatten", "fill", "append", "pop", "item")
        visit = self.visit if moves else lambda part: self._constant(part, f"the method `{method.attr}`")
        call = ast.Call(
            ast.Attribute(visit(method.value), method.attr, ast.Load()),
            list(map(visit, node.args)),
            self._keywords(node.keywords),
        )
        return call if method.attr in ("reshape", "ravel", "transpose", "view") else self._call(values.writable, call)


def _fits(loop: Callable[..., Any], args: Sequence[Any], keywords: Sequence[ast.keyword]) -> bool:
    """Whether a call gives a library function just its leading arguments, in order."""
    names = list(inspect.signature(loop).parameters)
    required = len(names) - len(loop.__defaults__ or ())
    return required <= len(args) + len(keywords) <= len(names) and all(
        x.arg == name for x, name in zip(keywords, names[len(args) :])
    )


@cache
def _from_library(function: Any, count: int, order: int) -> Any:
    """`function(trail, *arguments)`: Numba's own for constants, and our loops otherwise."""
    arguments = ", ".join(f"x{i}" for i in range(count))
    head = f"def generated(trail, {arguments}):"
    plain = define([head, f"return writable(function({arguments}))"], function=function, writable=values.writable)

    @cache
    def looped() -> Any:
        return define([head, f"return loop(trail, {arguments})"], loop=rewritten(library.LOOPS[function], order))

    return by_type(
        define(
            [head, f"return looped() if any(map(is_traced, [{arguments}])) else plain"],
            looped=looped,
            plain=plain,
            is_traced=is_traced,
        )
    )


def _definition(function: Any) -> ast.FunctionDef:
    code = function.__code__
    place = f"{code.co_filename}:{code.co_firstlineno}"
    try:
        lines, first_line = inspect.getsourcelines(code)
        block = ast.parse("if True:\n" + "".join(" " + line for line in lines))  # whatever its indentation
        definition = ast.increment_lineno(block, first_line - 2).body[0].body[0]  # type: ignore[attr-defined]
    except (OSError, SyntaxError):
        definition = None
    if not isinstance(definition, ast.FunctionDef):
        raise unsupported(f"{code.co_name}, which must be a `def` with its source in a file or a notebook cell", place)
    if definition.args.vararg or definition.args.kwarg:
        raise unsupported("a function with `*args` or `**kwargs`", place)
    return definition


def rewritten(function: Any, order: int, callers: tuple[Any, ...] = ()) -> Any:
    """The copy of a Python function that records derivatives up to `order`. The function's module is left alone."""
    copies, code = _copies.setdefault(function, {}), function.__code__
    if order in copies:
        return copies[order]
    if function in callers:
        raise unsupported("functions that call each other in a circle", f"{code.co_filename}:{code.co_firstlineno}")
    namespace = function.__globals__ | {
        x: cell.cell_contents for x, cell in zip(code.co_freevars, function.__closure__ or ())
    }
    definition, rewriter = _definition(function), _Rewriter(function, order, namespace, callers)
    names = TRAIL, *code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    definition.args = ast.arguments([], list(map(ast.arg, names)), None, [], [], None, [])
    definition.body, definition.decorator_list = list(map(rewriter.visit, definition.body)), []
    module = compile(ast.fix_missing_locations(ast.Module([definition], [])), code.co_filename, "exec")
    body = next(constant for constant in module.co_consts if inspect.iscode(constant))
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    copies[order] = namespace[ITSELF] = values.native_only(FunctionType(body, namespace, argdefs=defaults))
    return copies[order]


_copies: WeakKeyDictionary[FunctionType, dict[int, Any]] = WeakKeyDictionary()
